//! Gives operators the elements of a value on the host, or ends the segment so that they get computed.

use std::cell::RefCell;

use rustc_hash::{FxHashMap, FxHashSet};
use sardonyx_ir::{Builder, DType, Dim, Error, Expr, Graph, Node, Op, Result, Tensor, Value, ensure};

use super::lists::Request;

/// The most elements that become symbols, and the most that an input may have for the host to compute with it.
const MOST_SYMBOLS: i64 = 64;

/// The most integers that an operator may read as a list.
const MOST_LISTED: i64 = 1 << 20;

/// The most nodes that the host computes to answer a read, and the most elements in each.
const MOST_NODES: usize = 1024;
const MOST_ELEMENTS: i64 = 1 << 16;

/// Computes the only output of a small graph on the host, from the segment's inputs and `graph.sizes.hints()`.
pub type Evaluate<'a> = &'a dyn Fn(&Graph) -> Result<Tensor>;

/// A value that a segment's plan depends on, and that the host computes before each run of it.
#[derive(Debug)]
pub struct Probe {
    /// How many of the segment's guards must hold for the graph to be right.
    pub guards: usize,
    pub graph: Graph,
    /// What the value must be for the plan to be right. If this is `None`, its elements are the next symbols.
    pub expected: Option<Tensor>,
}

impl Probe {
    /// The symbols that a value stands for. A uint64 past the range of `i64` reads as its end.
    pub fn symbols(value: &Tensor) -> Vec<i64> {
        let clamp = |element: i64| if element < 0 && value.dtype() == DType::U64 { i64::MAX } else { element };
        value.integers().into_iter().flatten().map(clamp).collect()
    }
}

/// Why the current instruction has to go on in another segment.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Cut {
    /// Its last answer is wanted on the host.
    Read,
    Settle,
    /// It has requests for the host.
    List,
}

/// Answers the reads of one segment.
pub(crate) struct Reader<'g> {
    pub builder: &'g Builder,
    evaluate: Evaluate<'g>,
    /// Whether to make values up instead of ending the segment.
    guesses: bool,
    pub(super) state: RefCell<State>,
}

#[derive(Default)]
pub(super) struct State {
    /// What the current instruction has read or settled, in this segment or before.
    pub answers: Vec<Value>,
    /// How many of them it has asked for in this segment.
    pub asked: usize,
    /// The position of the current instruction, and the number of the input that differs in each run.
    pub position: usize,
    pub draw: usize,
    /// How many trips of a loop the segment has ended.
    pub trip: usize,
    pub cut: Option<Cut>,
    /// Tensors whose nonzero elements have been found, each with their coordinates.
    pub found: Vec<[Value; 2]>,
    /// The numbers of the inputs that are lists, and what the current instruction wants done with them.
    pub lists: Vec<usize>,
    pub requests: Vec<Request>,
    pub probes: Vec<Probe>,
    dims: FxHashMap<Value, Vec<Dim>>,
    tensors: FxHashMap<Value, Tensor>,
    /// For each value so far, whether it follows from constants alone.
    constant: Vec<bool>,
}

impl<'g> Reader<'g> {
    pub(super) fn new(builder: &'g Builder, evaluate: Evaluate<'g>, guesses: bool) -> Self {
        Self { builder, evaluate, guesses, state: RefCell::default() }
    }

    pub fn dims(&self, x: Expr<'g>) -> Result<Vec<Dim>> {
        let x = self.recall(x)?;
        let count = self.builder.sizes().hint(x.count());
        ensure!(
            count <= MOST_LISTED,
            Input,
            "a list of sizes or axes has {count} entries, but the limit is {MOST_LISTED}"
        );
        let known = x.as_dims().or_else(|| self.state.borrow().dims.get(&x.value).cloned());
        let dims = match known {
            Some(dims) => dims,
            None if self.is_constant(x) || count > MOST_SYMBOLS => {
                return Ok(Probe::symbols(&self.fixed(x)?).into_iter().map(Dim::from).collect());
            }
            None => {
                let values = Probe::symbols(&self.probe(x, false)?);
                values.into_iter().map(|value| self.symbol(value)).collect()
            }
        };
        self.state.borrow_mut().dims.insert(x.value, dims.clone());
        self.answer(self.builder.vector(&dims));
        Ok(dims)
    }

    /// Models use the ends of the int64 range for "no limit". Arithmetic on such a symbol would overflow.
    fn symbol(&self, value: i64) -> Dim {
        let sizes = self.builder.sizes();
        let symbol = sizes.symbol(value);
        if sizes.at_most(symbol, Tensor::MAX_ELEMENTS) { symbol } else { sizes.fix(symbol).into() }
    }

    pub fn tensor(&self, x: Expr<'g>) -> Result<Tensor> {
        self.fixed(self.recall(x)?)
    }

    fn fixed(&self, x: Expr<'g>) -> Result<Tensor> {
        let known = self.state.borrow().tensors.get(&x.value).cloned();
        let tensor = match (&x.node().op, known) {
            (Op::Constant(constant), _) => constant.0.clone(),
            (_, Some(tensor)) => tensor,
            _ => self.probe(x, true)?,
        };
        self.state.borrow_mut().tensors.insert(x.value, tensor.clone());
        self.answer(self.builder.constant(tensor.clone()));
        Ok(tensor)
    }

    pub fn settle(&self, values: &mut [Expr<'g>]) -> Result<()> {
        let settled = self.state.borrow().asked < self.state.borrow().answers.len();
        for value in values {
            *value = self.recall(*value)?;
        }
        if settled || self.guesses { Ok(()) } else { Err(self.cut(Cut::Settle)) }
    }

    pub fn coordinates(&self, x: Expr<'g>, find: impl FnOnce() -> Result<Expr<'g>>) -> Result<Expr<'g>> {
        let known = self.state.borrow().found.iter().find(|[searched, _]| *searched == x.value).copied();
        if let Some([_, coordinates]) = known {
            return Ok(self.builder.expr(coordinates));
        }
        let coordinates = find()?;
        self.state.borrow_mut().found.push([x.value, coordinates.value]);
        Ok(coordinates)
    }

    pub fn draw_number(&self) -> Expr<'g> {
        let State { position, draw, trip, .. } = *self.state.borrow();
        self.builder.input(draw, DType::U64, &[]) + Dim::from(position << 40 | trip << 32)
    }

    /// What an earlier segment computed for this read, or else `x`.
    fn recall(&self, x: Expr<'g>) -> Result<Expr<'g>> {
        self.builder.check()?;
        let state = &mut *self.state.borrow_mut();
        if state.asked == state.answers.len() {
            state.answers.push(x.value);
        }
        state.asked += 1;
        Ok(self.builder.expr(state.answers[state.asked - 1]))
    }

    /// Keeps the answer to the current read in a form that a later segment gets for free.
    fn answer(&self, answer: Expr<'g>) {
        let state = &mut *self.state.borrow_mut();
        state.answers[state.asked - 1] = answer.value;
    }

    pub(super) fn cut(&self, cut: Cut) -> Error {
        self.state.borrow_mut().cut = Some(cut);
        Error::Internal("an operator did not pass the end of a segment on".into())
    }

    fn probe(&self, x: Expr<'g>, fixed: bool) -> Result<Tensor> {
        let (sizes, affordable) = (self.builder.sizes(), self.is_affordable(x));
        if !affordable && !self.guesses {
            return Err(self.cut(Cut::Read));
        }
        let shape: Vec<Dim> = x.shape().into_iter().map(|size| sizes.fix(size).into()).collect();
        let count = sizes.hint(x.count());
        ensure!(count <= MOST_ELEMENTS << 8, Input, "an input that steers the operator has {count} elements");
        let source = if affordable { x } else { self.builder.input(0, x.dtype(), &shape) };
        let graph = self.builder.graph(&[source]);
        let tensor = (self.evaluate)(&graph)?;
        if !(affordable && self.is_constant(x)) {
            let probe = Probe { guards: sizes.guard_count(), graph, expected: fixed.then(|| tensor.clone()) };
            self.state.borrow_mut().probes.push(probe);
        }
        Ok(tensor)
    }

    /// Whether `x` is at hand, or so little work that computing it on the host beats ending the segment.
    fn is_affordable(&self, x: Expr<'g>) -> bool {
        let (mut seen, mut pending) = (FxHashSet::default(), vec![x]);
        while let Some(next) = pending.pop() {
            let node = next.node();
            let small = match node.op {
                Op::Constant(_) => true,
                Op::Input(_) => {
                    next.value == x.value || node.count().as_constant().is_some_and(|count| count <= MOST_SYMBOLS)
                }
                _ => self.builder.sizes().hint(node.count()) <= MOST_ELEMENTS,
            };
            if !small || seen.len() > MOST_NODES {
                return false;
            }
            pending.extend(next.operands().into_iter().filter(|operand| seen.insert(operand.value)));
        }
        true
    }

    /// Whether `x` is the same in every run.
    pub(super) fn is_constant(&self, x: Expr<'g>) -> bool {
        let constant = &mut self.state.borrow_mut().constant;
        for number in constant.len()..=x.value.0 {
            let node = self.builder.expr(Value(number)).node();
            constant.push(is_static(&node) && node.inputs.iter().all(|input| constant[input.0]));
        }
        constant[x.value.0]
    }
}

/// Whether a node's result depends on nothing but its operands.
fn is_static(node: &Node) -> bool {
    let fixed = |dim: &Dim| dim.as_constant().is_some();
    node.shape.iter().all(fixed)
        && match &node.op {
            Op::Reindex(map) => map.iter().all(|axis| fixed(&axis.offset)),
            Op::Constant(_) | Op::Iota | Op::Reshape | Op::Concat { .. } | Op::Gather { .. } | Op::Scatter { .. } => {
                true
            }
            Op::Reduce(_) | Op::Scan(_) | Op::Sort { .. } | Op::MatMul | Op::Softmax | Op::Extreme(_) => true,
            op => op.is_elementwise(),
        }
}
