//! Builds a graph, checking and simplifying each node as it is added.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use half::{bf16, f16};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::index::Affine;
use crate::{Binary, Constant, DType, Dim, Error, Expr, Graph, Node, Op, Origin, Result, Sizes, Tensor, Value};

/// A graph under construction.
///
/// So that operators read like formulas, nothing here returns an error. The first one is kept for [`Self::check`], and
/// a node that is wrong stands in as zeros of the shape that was asked for.
pub struct Builder {
    sizes: Arc<Sizes>,
    state: RefCell<State>,
}

#[derive(Default)]
struct State {
    nodes: Vec<Rc<Node>>,
    known: FxHashMap<(Op, Vec<Value>, DType, Vec<Dim>), Value>,
    origin: Origin,
    error: Option<Error>,
}

impl Builder {
    /// An empty graph over these symbols.
    pub fn new(sizes: Arc<Sizes>) -> Self {
        Self { sizes, state: RefCell::default() }
    }

    /// Answers questions about sizes.
    pub fn sizes(&self) -> &Sizes {
        &self.sizes
    }

    /// Names the part of the model that the next nodes come from.
    pub fn set_origin(&self, origin: Origin) {
        self.state.borrow_mut().origin = origin;
    }

    /// Takes the first error since the last check.
    pub fn check(&self) -> Result<()> {
        self.state.borrow_mut().error.take().map_or(Ok(()), Err)
    }

    pub(crate) fn fail(&self, error: Error) {
        self.state.borrow_mut().error.get_or_insert(error);
    }

    /// The handle of a value of this builder.
    pub fn expr(&self, value: Value) -> Expr<'_> {
        Expr { builder: self, value }
    }

    pub(crate) fn node(&self, value: Value) -> Rc<Node> {
        self.state.borrow().nodes[value.0].clone()
    }

    /// The graph that computes `outputs`.
    pub fn graph(&self, outputs: &[Expr]) -> Graph {
        let outputs: Vec<Value> = outputs.iter().map(|output| output.value).collect();
        Graph::extract(&self.state.borrow().nodes, &outputs, self.sizes.clone())
    }

    /// Copies a value of another graph over the same symbols, with all that it is made from.
    pub fn import(&self, graph: &Graph, value: Value) -> Expr<'_> {
        let part = Graph::extract(&graph.nodes, &[value], self.sizes.clone());
        let mut new: Vec<Expr> = Vec::with_capacity(part.nodes.len());
        for node in part.nodes {
            let inputs = node.operands(&new);
            new.push(self.add(node.op, &inputs, node.dtype, &node.shape));
        }
        new[part.outputs[0].0]
    }

    /// Every shape so far that has a symbol in it, those of nodes that were simplified away too.
    pub fn varying_shapes(&self) -> Vec<Vec<Dim>> {
        let state = self.state.borrow();
        let shapes: FxHashSet<&Vec<Dim>> = state.known.keys().map(|key| &key.3).collect();
        shapes.into_iter().filter(|shape| shape.iter().any(|size| size.as_constant().is_none())).cloned().collect()
    }

    /// The graph's input with this number.
    pub fn input(&self, number: usize, dtype: DType, shape: &[Dim]) -> Expr<'_> {
        self.add(Op::Input(number), &[], dtype, shape)
    }

    /// A value that is known while tracing.
    pub fn constant(&self, tensor: Tensor) -> Expr<'_> {
        let (dtype, shape) = (tensor.dtype(), tensor.shape().iter().map(|&size| size.into()).collect::<Vec<_>>());
        self.add(Op::Constant(Constant(tensor)), &[], dtype, &shape)
    }

    /// The value of `dtype` nearest to `value`, with no axes.
    pub fn scalar(&self, dtype: DType, value: f64) -> Expr<'_> {
        let tensor = match (dtype, dtype.integer_range()) {
            (_, Some((least, most))) => return self.integer(dtype, (value as i128).clamp(least, most) as i64),
            _ if dtype.is_coded() && value == 0.0 => return self.integer(dtype, 0),
            (DType::F16, _) => Tensor::scalar(f16::from_f64(value)),
            (DType::BF16, _) => Tensor::scalar(bf16::from_f64(value)),
            (DType::F64, _) => Tensor::scalar(value),
            _ => Tensor::scalar(value as f32),
        };
        self.constant(tensor).cast(dtype)
    }

    /// A number of a half type that keeps all of float32's digits, for use only as an operand of arithmetic.
    pub fn factor(&self, dtype: DType, value: f32) -> Expr<'_> {
        self.add(Op::Constant(Constant(Tensor::scalar(value))), &[], dtype, &[])
    }

    /// An exact integer or a size as a `dtype` with no axes.
    pub fn integer(&self, dtype: DType, value: impl Into<Dim>) -> Expr<'_> {
        let value = value.into();
        match value.as_constant() {
            Some(value) if dtype.is_float() => self.scalar(dtype, value as f64),
            Some(_) => self.add(Op::Sizes(vec![value]), &[], dtype, &[]),
            None => self.add(Op::Sizes(vec![value]), &[], DType::I64, &[]).cast(dtype),
        }
    }

    /// An int64 vector of sizes.
    pub fn vector(&self, values: &[Dim]) -> Expr<'_> {
        self.add(Op::Sizes(values.to_vec()), &[], DType::I64, &[values.len().into()])
    }

    /// A tensor with `value` everywhere.
    pub fn full(&self, dtype: DType, shape: &[Dim], value: f64) -> Expr<'_> {
        self.scalar(dtype, value).reindex(shape, Vec::new())
    }

    /// The int64 vector `0..count`.
    pub fn iota(&self, count: impl Into<Dim>) -> Expr<'_> {
        self.add(Op::Iota, &[], DType::I64, &[count.into()])
    }

    /// Each position's int64 coordinate on `axis` of `shape`.
    pub fn coordinate(&self, shape: &[Dim], axis: usize) -> Expr<'_> {
        self.iota(shape[axis]).reindex(shape, vec![Affine::along(axis, shape.len())])
    }

    /// Adds a node, or finds a simpler or an existing one with the same result.
    pub fn add<'g>(&'g self, mut op: Op, inputs: &[Expr<'g>], dtype: DType, shape: &[Dim]) -> Expr<'g> {
        let shape = self.sizes.classify(shape);
        if let Op::Reindex(map) = &mut op {
            for (step, size) in map.iter_mut().flat_map(|axis| axis.steps.iter_mut().zip(&shape)) {
                *step *= i64::from(*size != Dim::ONE);
            }
        }
        let key = (op, inputs.iter().map(|input| input.value).collect::<Vec<_>>(), dtype, shape);
        if let Some(&value) = self.state.borrow().known.get(&key) {
            return self.expr(value);
        }
        let origin = self.state.borrow().origin.clone();
        let node = Node { op: key.0.clone(), inputs: key.1.clone(), dtype, shape: key.3.clone(), origin };
        let operands: Vec<Rc<Node>> = inputs.iter().map(|input| input.node()).collect();
        if let Err(error) =
            crate::verify::verify(&node, &operands.iter().map(Rc::as_ref).collect::<Vec<_>>(), &self.sizes)
        {
            self.fail(error);
            let inputs = vec![self.scalar(dtype, 0.0).value];
            // The operator goes on with this stand-in, and may loop over its sizes.
            let is_possible = crate::verify::verify_shape(&node.shape, &self.sizes).is_ok();
            let shape = if is_possible { node.shape } else { vec![Dim::ONE; node.shape.len()] };
            return self.expr(self.push(Node { op: Op::Reindex(Vec::new()), inputs, shape, ..node }));
        }
        let value = self.simplify(&node, inputs).map_or_else(|| self.push(node), |simpler| simpler.value);
        self.state.borrow_mut().known.insert(key, value);
        self.expr(value)
    }

    /// Adds a node of another graph, which is known to be right and simplified for operands like these.
    pub(crate) fn keep(&self, node: &Node, inputs: &[Expr]) -> Expr<'_> {
        let inputs: Vec<_> = inputs.iter().map(|input| input.value).collect();
        let key = (node.op.clone(), inputs.clone(), node.dtype, node.shape.clone());
        let known = self.state.borrow().known.get(&key).copied();
        let value = known.unwrap_or_else(|| self.push(Node { inputs, ..node.clone() }));
        self.state.borrow_mut().known.insert(key, value);
        self.expr(value)
    }

    fn push(&self, node: Node) -> Value {
        let nodes = &mut self.state.borrow_mut().nodes;
        nodes.push(Rc::new(node));
        Value(nodes.len() - 1)
    }

    fn simplify<'g>(&'g self, node: &Node, inputs: &[Expr<'g>]) -> Option<Expr<'g>> {
        let (dtype, shape) = (node.dtype, &node.shape[..]);
        if node.is_empty() {
            let is_canonical =
                matches!(&node.op, Op::Reindex(map) if map.is_empty() && inputs[0].node().inputs.is_empty());
            return (!is_canonical).then(|| self.full(dtype, shape, 0.0));
        }
        if let Some(known) = crate::size_values::fold(self, node, inputs) {
            return Some(known);
        }
        match (&node.op, inputs) {
            (Op::Cast | Op::Bitcast, &[x]) if x.dtype() == dtype => Some(x),
            (Op::Reshape, &[x]) => simplify_reshape(x, shape),
            (Op::Reindex(map), &[x]) => simplify_reindex(x, map, shape),
            (Op::Concat { .. }, &[x]) => Some(x),
            (Op::Concat { .. }, _) if inputs.iter().any(|part| part.node().is_empty()) => {
                let parts: Vec<Expr> = inputs.iter().copied().filter(|part| !part.node().is_empty()).collect();
                Some(self.add(node.op.clone(), &parts, dtype, shape))
            }
            (Op::Scatter { .. }, &[data, indices, _]) if indices.node().is_empty() => Some(data),
            (Op::Reduce(op), &[x]) if x.node().is_empty() => Some(self.full(dtype, shape, op.identity())),
            (Op::Reduce(_), &[x]) if x.node().columns() == Dim::ONE => Some(x),
            (Op::Scan(scan), &[x]) if shape[scan.axis] == Dim::ONE && !scan.is_exclusive => Some(x),
            (Op::Conv(_) | Op::Extreme(_), &[x, ..]) if x.node().is_empty() => Some(self.full(dtype, shape, 0.0)),
            (Op::MatMul, &[a, _]) if a.node().is_empty() => Some(self.full(dtype, shape, 0.0)),
            (Op::Attention(attention), _) if inputs.iter().any(|x| x.node().is_empty()) => {
                Some(attention.decompose(inputs))
            }
            (Op::Append { .. } | Op::Step(_) | Op::Blend(_), _) if inputs.iter().any(|x| x.node().is_empty()) => {
                self.decompose(&node.op, inputs)
            }
            (Op::Select, &[condition, yes, no]) if condition.as_scalar().is_some() => {
                Some(if condition.as_scalar() == Some(0.0) { no } else { yes })
            }
            (Op::Binary(op), &[a, b]) => simplify_binary(*op, a, b).or_else(|| self.narrow(node, inputs)),
            (op, _) if op.is_elementwise() => self.narrow(node, inputs),
            _ => None,
        }
    }

    /// Computes an elementwise node before the broadcast that all its operands share.
    fn narrow<'g>(&'g self, node: &Node, inputs: &[Expr<'g>]) -> Option<Expr<'g>> {
        let repeats = |axis: usize| node.shape[axis] != Dim::ONE && inputs.iter().all(|x| x.repeats_along(axis));
        let axes: Vec<usize> = (0..node.shape.len()).filter(|&axis| repeats(axis)).collect();
        if axes.is_empty() {
            return None;
        }
        let first = |x: &Expr<'g>| axes.iter().fold(*x, |x, &axis| x.slice(axis, 0, 1));
        let inputs: Vec<Expr> = inputs.iter().map(first).collect();
        Some(self.add(node.op.clone(), &inputs, node.dtype, &inputs[0].shape()).broadcast_to(&node.shape))
    }

    /// A structured operation spelled out in simpler ones: its definition, and its fallback on any back end.
    pub fn decompose<'g>(&'g self, op: &Op, inputs: &[Expr<'g>]) -> Option<Expr<'g>> {
        Some(match (op, inputs) {
            (Op::Softmax, &[x]) => x.spelled_softmax(x.rank() - 1),
            (&Op::Extreme(op), &[x]) => {
                x.reshape(&[x.count()]).reduce(op, &[0]).squeeze(0).binary(op, self.scalar(x.dtype(), 0.0))
            }
            (Op::MatMul, &[a, b]) => {
                let rank = a.rank();
                let products = a.widen().unsqueeze(rank - 1) * b.widen().transposed().unsqueeze(rank - 2);
                products.sum(&[rank]).squeeze(rank).cast(a.dtype())
            }
            (Op::Attention(attention), _) => attention.decompose(inputs),
            (Op::Append { capacity }, &[cache, new, starts]) => cache.scatter_rows(new, starts, *capacity),
            (Op::Step(step), _) => step.decompose(inputs),
            (Op::Choose, &[logits, noise, limits]) => crate::choice::decompose([logits, noise, limits]),
            (&Op::Blend(op), _) => crate::blend::decompose(op, inputs.try_into().ok()?),
            (Op::Projection(projection), _) => projection.decompose(inputs),
            (Op::Conv(conv), &[x, weights]) => conv.decompose(x, weights),
            _ => return None,
        })
    }
}

fn simplify_reshape<'g>(x: Expr<'g>, shape: &[Dim]) -> Option<Expr<'g>> {
    let source = x.node();
    let wide = |shape: &[Dim]| (0..shape.len()).filter(|&axis| shape[axis] != Dim::ONE).collect::<Vec<_>>();
    let (from, to) = (wide(&source.shape), wide(shape));
    if from.iter().map(|&axis| source.shape[axis]).eq(to.iter().map(|&axis| shape[axis])) {
        let mut map = vec![Affine::fixed(0, shape.len()); source.shape.len()];
        for (&from, &to) in from.iter().zip(&to) {
            map[from].steps[to] = 1;
        }
        return Some(x.reindex(shape, map));
    }
    match &source.op {
        Op::Reindex(map) if from.iter().all(|&axis| x.repeats_along(axis)) => {
            Some(x.operand(0).reindex(shape, map.iter().map(|axis| Affine::fixed(axis.offset, shape.len())).collect()))
        }
        Op::Reindex(map) if crate::index::keeps_order(map, &x.operand(0).shape(), &source.shape) => {
            Some(x.operand(0).reshape(shape))
        }
        Op::Reshape => Some(x.operand(0).reshape(shape)),
        _ => None,
    }
}

fn simplify_reindex<'g>(x: Expr<'g>, map: &[Affine], shape: &[Dim]) -> Option<Expr<'g>> {
    let source = x.node();
    match &source.op {
        _ if source.shape == shape && crate::index::keeps_order(map, shape, shape) => Some(x),
        Op::Reindex(inner) => {
            Some(x.operand(0).reindex(shape, inner.iter().map(|axis| axis.through(map, shape.len())).collect()))
        }
        _ => None,
    }
}

/// Adding a float zero is kept: it changes the sign of a negative zero.
fn simplify_binary<'g>(op: Binary, a: Expr<'g>, b: Expr<'g>) -> Option<Expr<'g>> {
    match (op, a.as_scalar(), b.as_scalar()) {
        (Binary::Mul | Binary::Div | Binary::Pow, _, Some(1.0)) => Some(a),
        (Binary::Mul, Some(1.0), _) => Some(b),
        (Binary::Add | Binary::Sub, _, Some(0.0)) if a.dtype().is_integer() => Some(a),
        (Binary::Pow, _, Some(2.0)) => Some(a * a),
        (Binary::Pow, _, Some(3.0)) => Some(a * a * a),
        _ => None,
    }
}
