//! Runs the nodes of a graph in order, keeping each value only until its last use.

use std::sync::{Arc, OnceLock};

use sardonyx_ir::index::Affine;
use sardonyx_ir::{Dim, Error, Graph, Node, Op, Projection, Result, Tensor, bail, ensure};

use crate::buffer::{GRAIN, LeftOver};
use crate::cell::run_cell;
use crate::movement::{self, Indexing};
use crate::source::Source;
use crate::{bytes, matmul, rows};

/// A graph that is ready to run on the CPU, for any values of its symbols that its guards allow.
pub struct Plan {
    graph: Graph,
    /// How many times each value is an operand or an output.
    uses: Vec<usize>,
    /// From its first large run on.
    left_over: OnceLock<Arc<LeftOver>>,
}

impl Plan {
    /// Prepares `graph`. This may add guards to its sizes.
    pub fn new(graph: &Graph) -> Result<Self> {
        let _collecting = graph.sizes.formulas.collect();
        let lacks_kernel = |graph: &Graph, node: &Node| match node.op {
            Op::MatMul => false,
            Op::Conv(ref conv) => !bytes::suits(conv, [0, 1].map(|number| &graph[node.inputs[number]])),
            Op::Projection(Projection::PLAIN) => node.inputs.len() < 4,
            _ => node.op.is_structured(),
        };
        let mut graph = graph.clone();
        while let Some(first) = graph.nodes.iter().find(|node| lacks_kernel(&graph, node)).cloned() {
            graph = graph.decompose(|node| lacks_kernel(&graph, node))?;
            let remains = graph.nodes.iter().any(|node| node.op == first.op && node.shape == first.shape);
            ensure!(!remains, Internal, "{}: {:?} has no decomposition", first.origin, first.op);
        }
        let mut uses = vec![0; graph.nodes.len()];
        for value in graph.nodes.iter().flat_map(|node| &node.inputs).chain(&graph.outputs) {
            uses[value.0] += 1;
        }
        Ok(Self { graph, uses, left_over: OnceLock::new() })
    }

    /// Computes the outputs. `inputs` are in the order of their [`Op::Input`] numbers.
    pub fn run(&self, symbols: &[i64], inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let is_large =
            |node: &Node| node.shape.iter().map(|size| size.eval(symbols) as f64).product::<f64>() > GRAIN as f64;
        if self.graph.nodes.iter().any(is_large) {
            self.left_over.get_or_init(LeftOver::shared).recycling(|| self.run_here(symbols, inputs))
        } else {
            self.run_here(symbols, inputs)
        }
    }

    fn run_here(&self, symbols: &[i64], inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let mut run = Run { symbols, inputs, uses: self.uses.clone(), values: Vec::new(), shapes: Vec::new() };
        for (node, &uses) in self.graph.nodes.iter().zip(&self.uses) {
            let shape = run.sizes(&node.shape);
            Tensor::checked_count(&shape).map_err(|error| error.at(&node.origin))?;
            let source = run.compute(node, &shape)?.held_as(node.dtype)?;
            run.values.push(Some(if uses > 1 { source.stored()? } else { source }));
            run.shapes.push(shape);
        }
        let outputs = self.graph.outputs.iter();
        outputs
            .map(|&value| run.take(value.0)?.to_tensor()?.reinterpret(self.graph[value].dtype, &run.shapes[value.0]))
            .collect()
    }
}

struct Run<'a> {
    symbols: &'a [i64],
    inputs: &'a [Tensor],
    uses: Vec<usize>,
    values: Vec<Option<Source>>,
    shapes: Vec<Vec<usize>>,
}

impl Run<'_> {
    fn sizes(&self, shape: &[Dim]) -> Vec<usize> {
        shape.iter().map(|size| size.eval(self.symbols) as usize).collect()
    }

    fn take(&mut self, value: usize) -> Result<Source> {
        self.uses[value] -= 1;
        let source = if self.uses[value] == 0 { self.values[value].take() } else { self.values[value].clone() };
        source.ok_or_else(|| Error::Internal(format!("value {value} is read after its last use")))
    }

    fn compute(&mut self, node: &Node, shape: &[usize]) -> Result<Source> {
        let operands = node.inputs.iter().map(|input| self.take(input.0)).collect::<Result<Vec<_>>>()?;
        let (dtype, count) = (node.dtype, shape.iter().product());
        let operand = |number: usize| operands[number].clone();
        let shape_of = |number: usize| &self.shapes[node.inputs[number].0][..];
        let columns = || shape_of(0).last().copied().unwrap_or(1);
        let indexing = |axis: usize| Indexing {
            data_shape: shape_of(0),
            indices: operand(1),
            indices_shape: shape_of(1),
            axis,
            origin: &node.origin,
        };
        Ok(match &node.op {
            _ if count == 0 => Tensor::from_storage(dtype, shape, [])?.into(),
            Op::Input(number) => match self.inputs.get(*number) {
                Some(input) if input.dtype() == dtype && input.count() == count => input.clone().into(),
                other => bail!(Internal, "input {number} should be {dtype}{shape:?}, but is {other:?}"),
            },
            Op::Constant(tensor) => tensor.0.clone().into(),
            Op::Sizes(values) => {
                let values: Vec<i64> = values.iter().map(|value| value.eval(self.symbols)).collect();
                Tensor::from_integers(dtype, shape, &values)?.into()
            }
            Op::Iota => Source::iota(count),
            Op::Unary(_) | Op::Binary(_) | Op::Select | Op::Cast => {
                Source::elementwise(node.op.clone(), operands, dtype)?
            }
            Op::Bitcast => operand(0).to_tensor()?.reinterpret(dtype, shape)?.into(),
            Op::Reshape => operand(0),
            Op::Reindex(map) => self.reindex(operand(0), shape_of(0), map, shape)?,
            Op::Concat { axis } => movement::concat(operands, shape[..*axis].iter().product())?,
            Op::Gather { axis } => movement::gather(operand(0), indexing(*axis))?,
            Op::Scatter { axis, combine } => movement::scatter(operand(0), indexing(*axis), &operands[2], *combine)?,
            Op::Compact { shape: mask } => {
                movement::compact(&operands[0].to_tensor()?, &self.sizes(mask), shape[1])?.into()
            }
            Op::Reduce(op) => rows::reduce(*op, operand(0), columns())?,
            Op::Scan(scan) => rows::scan(*scan, operand(0), &shape[scan.axis..])?,
            Op::Sort { descending } => {
                rows::sort(operand(0).rounded(), columns(), shape[shape.len() - 1], *descending)?
            }
            Op::Suppress => crate::suppression::suppress(&operands, shape)?.into(),
            Op::Cell(cell) => run_cell(cell, operands, shape)?,
            Op::MatMul => matmul::matmul(operand(0), shape_of(0), operand(1), shape_of(1))?,
            Op::Conv(_) => bytes::product(operand(0), operand(1), columns())?,
            Op::Projection(_) => crate::projection::project([0, 1, 2, 3].map(operand), [shape[0], columns()])?,
            Op::Recurrence(op) => crate::recurrence::recur(*op, operands.clone(), shape_of(5), dtype)?,
            op => bail!(Internal, "{}: the CPU has no kernel for {op:?}", node.origin),
        })
    }

    fn reindex(&self, source: Source, source_shape: &[usize], map: &[Affine], shape: &[usize]) -> Result<Source> {
        let (array, source_strides) = source.into_strided(source_shape)?;
        let distance = |part: &dyn Fn(&Affine) -> i64| -> isize {
            map.iter().zip(&source_strides).map(|(axis, stride)| part(axis) as isize * stride).sum()
        };
        let offset = array.layout.offset + distance(&|axis| axis.offset.eval(self.symbols));
        let strides: Vec<isize> = (0..shape.len()).map(|i| distance(&|axis| axis.steps[i])).collect();
        Ok(Source::view(&array.data, offset, shape, &strides))
    }
}
