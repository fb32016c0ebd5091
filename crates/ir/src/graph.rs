//! The graph: nodes in an order that can be run, each with one result.

use std::borrow::Borrow;
use std::fmt;
use std::ops::Index;
use std::sync::Arc;

use crate::{Builder, DType, Dim, Expr, Op, Result, Sizes};

/// A node, and so its result.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(pub usize);

/// The part of the model that a node comes from, as messages name it: `node "/fc/Gemm" (Gemm)`.
pub type Origin = Arc<str>;

/// One operation with its operands and the type of its result. A size that is not a constant is at least 2.
#[derive(Debug, Clone)]
pub struct Node {
    pub op: Op,
    pub inputs: Vec<Value>,
    pub dtype: DType,
    pub shape: Vec<Dim>,
    pub origin: Origin,
}

impl Node {
    /// The number of elements.
    pub fn count(&self) -> Dim {
        Dim::product(&self.shape)
    }

    /// The size in memory.
    pub fn bytes(&self) -> Dim {
        (self.count() * self.dtype.bits()).div_ceil(8)
    }

    /// Whether the result has no elements.
    pub fn is_empty(&self) -> bool {
        self.shape.contains(&Dim::ZERO)
    }

    /// Whether the result is in memory before anything runs: an input or a constant.
    pub fn is_leaf(&self) -> bool {
        matches!(self.op, Op::Input(_) | Op::Constant(_))
    }

    /// The operands in a graph that is being built anew, where `new` holds each earlier value's new form.
    pub fn operands<'g>(&self, new: &[Expr<'g>]) -> Vec<Expr<'g>> {
        self.inputs.iter().map(|input| new[input.0]).collect()
    }

    /// Whether this is a view of all the elements of its `source` in their order.
    pub(crate) fn reshapes(&self, source: &Self) -> bool {
        match &self.op {
            Op::Reindex(map) => crate::index::keeps_order(map, &source.shape, &self.shape),
            op => *op == Op::Reshape,
        }
    }

    /// The coordinates in its `source` of this view's element at `coordinates`.
    pub fn coordinates_in(&self, source: &Self, coordinates: &[Dim]) -> Vec<Dim> {
        match &self.op {
            Op::Reindex(map) => map.iter().map(|axis| axis.apply(coordinates)).collect(),
            _ => crate::index::reshape(coordinates, &self.shape, &source.shape, Dim::div_floor),
        }
    }

    /// The size of the last axis.
    pub fn columns(&self) -> Dim {
        self.shape.last().copied().unwrap_or(Dim::ONE)
    }
}

/// A computation over symbolic sizes. Every node comes after its operands and is needed by an output.
#[derive(Debug, Clone)]
pub struct Graph {
    pub nodes: Vec<Node>,
    /// Any values: inputs, constants and repeats too.
    pub outputs: Vec<Value>,
    pub sizes: Arc<Sizes>,
}

impl Index<Value> for Graph {
    type Output = Node;
    fn index(&self, value: Value) -> &Node {
        &self.nodes[value.0]
    }
}

impl Graph {
    /// The graph of those `nodes` that `outputs` need.
    pub fn extract<N: Borrow<Node>>(nodes: &[N], outputs: &[Value], sizes: Arc<Sizes>) -> Self {
        let mut needed = std::collections::BTreeMap::new();
        let mut pending = outputs.to_vec();
        while let Some(value) = pending.pop() {
            if needed.insert(value, value).is_none() {
                pending.extend(&nodes[value.0].borrow().inputs);
            }
        }
        for (position, renumbered) in needed.values_mut().enumerate() {
            *renumbered = Value(position);
        }
        let renumber = |values: &[Value]| values.iter().map(|value| needed[value]).collect();
        let copy = |value: &Value| Node {
            inputs: renumber(&nodes[value.0].borrow().inputs),
            ..nodes[value.0].borrow().clone()
        };
        Self { nodes: needed.keys().map(copy).collect(), outputs: renumber(outputs), sizes }
    }

    /// The numbers of the inputs that the graph reads.
    pub fn inputs(&self) -> Vec<usize> {
        self.nodes.iter().filter_map(|node| if let Op::Input(number) = node.op { Some(number) } else { None }).collect()
    }

    /// Every value, in order.
    pub fn values(&self) -> impl DoubleEndedIterator<Item = Value> + use<> {
        (0..self.nodes.len()).map(Value)
    }

    /// Whether nothing computes `value`, so that it may be read before the work ahead of its reader is done.
    pub fn is_given(&self, value: Value) -> bool {
        self[self.storage(value)].is_leaf()
    }

    /// Whether `value` is a view of all its source's elements in their order, and so can share its memory.
    pub fn is_reshape(&self, value: Value) -> bool {
        self[value].inputs.first().is_some_and(|&source| self[value].reshapes(&self[source]))
    }

    /// The value whose memory `value` shares: itself, unless it is a reshape.
    pub fn storage(&self, mut value: Value) -> Value {
        while self.is_reshape(value) {
            value = self[value].inputs[0];
        }
        value
    }

    /// The number that every element of `value` equals, if it is a constant of one element or a view of one.
    pub fn scalar(&self, value: Value) -> Option<f64> {
        match &self[value].op {
            Op::Constant(tensor) if tensor.count() == 1 => Some(tensor.floats()[0]),
            op if op.is_view() => self.scalar(self[value].inputs[0]),
            _ => None,
        }
    }

    /// For each value, the nodes that read it, in order and once each.
    pub fn readers(&self) -> Vec<Vec<Value>> {
        let mut readers = vec![Vec::new(); self.nodes.len()];
        for value in self.values() {
            for input in &self[value].inputs {
                if readers[input.0].last() != Some(&value) {
                    readers[input.0].push(value);
                }
            }
        }
        readers
    }

    /// Builds the graph anew. `replace` gets each value of this graph and the new form of every value before it, by
    /// number; where it returns `None`, the node is kept.
    pub fn rewrite(
        &self,
        mut replace: impl for<'g> FnMut(&'g Builder, Value, &[Expr<'g>]) -> Result<Option<Expr<'g>>>,
    ) -> Result<Self> {
        let builder = Builder::new(self.sizes.clone());
        let (mut new, mut is_as_before) = (Vec::with_capacity(self.nodes.len()), Vec::<bool>::new());
        for value in self.values() {
            let node = &self[value];
            builder.set_origin(node.origin.clone());
            let replacement = replace(&builder, value, &new)?;
            is_as_before.push(replacement.is_none() && node.inputs.iter().all(|input| is_as_before[input.0]));
            let replacement = replacement.unwrap_or_else(|| match is_as_before[value.0] {
                true => builder.keep(node, &node.operands(&new)),
                false => builder.add(node.op.clone(), &node.operands(&new), node.dtype, &node.shape),
            });
            builder.check().map_err(|error| error.at(&node.origin))?;
            new.push(replacement);
        }
        Ok(builder.graph(&self.outputs.iter().map(|output| new[output.0]).collect::<Vec<_>>()))
    }

    /// The graph with the structured operations that `select` picks spelled out.
    pub fn decompose(&self, select: impl Fn(&Node) -> bool) -> Result<Self> {
        self.rewrite(|builder, value, new| {
            let node = &self[value];
            let inputs = node.operands(new);
            Ok(select(node).then(|| builder.decompose(&node.op, &inputs)).flatten())
        })
    }
}

impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |values: &[Value]| values.iter().map(|value| format!(" %{}", value.0)).collect::<String>();
        for (number, Node { op, inputs, dtype, shape, origin }) in self.nodes.iter().enumerate() {
            writeln!(f, "%{number}: {dtype}{shape:?} = {op:?}{}  # {origin}", list(inputs))?;
        }
        writeln!(f, "return{}", list(&self.outputs))
    }
}
