//! Recurrent layers: at each step, products with the last hidden state and then an elementwise formula.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use crate::{Builder, Dim, Expr, Graph, Op, Result, ensure};

/// The formula of one step of [`Op::Cell`]. Cells are equal only to their own clones.
#[derive(Clone)]
pub struct Cell {
    /// Elementwise nodes and broadcast numbers, over vectors whose length is symbol 0. The inputs are the states, the
    /// products and the operands, in that order, and the outputs are the next states.
    pub formula: Arc<Graph>,
    /// For each layer, whether it starts from the last step.
    pub backwards: Vec<bool>,
    /// Whether the layers stand for ones of a half type, whose products lose nothing by rounding to TF32.
    pub is_half: bool,
}

impl Cell {
    /// The node's weights have zeros after each row up to a multiple of this, so that kernels read whole vectors.
    pub const ROW_MULTIPLE: usize = 4;
}

/// The next states from the states, the products and the operands of a step.
pub type CellFormula<'a> = &'a dyn for<'c> Fn(&[Expr<'c>], &[Expr<'c>], &[Expr<'c>]) -> Vec<Expr<'c>>;

/// The most bytes of one hidden state: a GPU keeps two in shared memory.
const MOST_BYTES: usize = 32 << 10;

impl Builder {
    /// Every state `[states, steps, batch, layers, hidden]` of independent recurrent layers in float32 or float64.
    ///
    /// `initial` is `[states, layers, batch, hidden]`. Each step multiplies the first state by `weights`, which are
    /// `[layers, products, hidden, hidden]` with its axis last, and reads its part of the `operands`
    /// `[steps, batch, layers, hidden]`, of which there is at least one. All have one type.
    pub fn recur<'g>(
        &'g self,
        initial: Expr<'g>,
        weights: Expr<'g>,
        operands: &[Expr<'g>],
        backwards: &[bool],
        is_half: bool,
        formula: CellFormula,
    ) -> Result<Expr<'g>> {
        let (states, products) = (self.sizes().fix(initial.dim(0)) as usize, self.sizes().fix(weights.dim(1)) as usize);
        let (hidden, most) = (self.sizes().fix(initial.dim(3)) as usize, MOST_BYTES / initial.dtype().bytes(1));
        ensure!(hidden <= most, Unsupported, "the hidden size is {hidden}, but the limit is {most}");
        let inner = Self::new(Arc::default());
        let shape = [inner.sizes().symbol(2)];
        let input = |number: usize| inner.input(number, initial.dtype(), &shape);
        let inputs: Vec<Expr> = (0..states + products + operands.len()).map(input).collect();
        let next = formula(&inputs[..states], &inputs[states..states + products], &inputs[states + products..]);
        inner.check()?;
        let cell = Cell { formula: Arc::new(inner.graph(&next)), backwards: backwards.to_vec(), is_half };
        let weights = weights.pad(3, 0, hidden.next_multiple_of(Cell::ROW_MULTIPLE) - hidden, 0.0);
        let shape = [&[Dim::from(states)], &operands[0].shape()[..]].concat();
        Ok(self.add(Op::Cell(cell), &[&[initial, weights], operands].concat(), initial.dtype(), &shape))
    }
}

impl PartialEq for Cell {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.formula, &other.formula)
    }
}

impl Eq for Cell {}

impl Hash for Cell {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.formula).hash(state);
    }
}

impl fmt::Debug for Cell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} nodes", self.formula.nodes.len())
    }
}
