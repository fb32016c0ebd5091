//! What fusion and a back end tell each other: the groups of nodes that become kernels, and what a tuned one needs.

use sardonyx_ir::{Dim, Graph, Op, Value};

use crate::pattern::Subject;

/// One kernel's share of the graph.
#[derive(Debug, Clone)]
pub struct Group {
    /// What its threads range over.
    pub domain: Domain,
    /// The node that a tuned kernel computes. The other members, if any, are its epilogue.
    pub anchor: Option<Value>,
    /// What the kernel writes to memory.
    pub stores: Vec<Value>,
    /// Single numbers that it computes for itself, and writes to memory too.
    pub scalars: Vec<Value>,
    /// What the kernel computes, in the graph's order. It loads every other value that these read.
    pub members: Vec<Value>,
}

impl Group {
    /// `value` for a pattern, which then sees only what this kernel computes.
    pub fn subject<'a>(&'a self, graph: &'a Graph, value: Value) -> Within<'a> {
        Within { graph, group: self, value }
    }
}

/// A value as one kernel sees it.
#[derive(Clone, Copy)]
pub struct Within<'a> {
    graph: &'a Graph,
    group: &'a Group,
    value: Value,
}

impl Subject for Within<'_> {
    fn value(self) -> Value {
        self.value
    }

    fn operands_of(self, op: &Op) -> Option<Vec<Self>> {
        let node = &self.graph[self.value];
        let is_computed = node.op == *op && self.group.members.binary_search(&self.value).is_ok();
        is_computed.then(|| node.inputs.iter().map(|&value| Self { value, ..self }).collect())
    }

    fn number(self) -> Option<f64> {
        self.graph.scalar(self.value)
    }

    fn unreshaped(self) -> Self {
        Self { value: self.graph.storage(self.value), ..self }
    }
}

/// What a kernel's threads range over.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Domain {
    /// Each stored value has this many elements.
    Elements(Dim),
    /// Each stored value has this many short rows, each computed by one thread. The rows may differ in length.
    Tiles(Dim),
    /// The members reduce these rows. A stored value has one element for each row, or else is
    /// `[rows / inner, columns, inner]`.
    Rows { rows: Dim, columns: Dim, inner: Dim },
}

/// What the back end says of a node that it has a tuned kernel for.
#[derive(Default)]
pub struct Opaque {
    /// The values that must be in memory for it.
    pub reads: Vec<Value>,
    /// The operands that it reads through generated code, which may compute them on the way.
    pub computes: Vec<Value>,
    /// Whether elementwise nodes may follow in the same kernel.
    pub takes_epilogue: bool,
}
