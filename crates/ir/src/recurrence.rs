//! The recurrence of linear attention.

use crate::{Expr, Op};

/// For each token in turn, each head's matrix `S` of float32 becomes `D + key ⊗ (rate * (value - Dᵀ key))`, where `D`
/// is `S` with its rows times `exp(decay)`, and the token's output is `scale * Sᵀ query`.
///
/// A kernel computes the outputs and the last state together. Each has a node, and the nodes differ only in `is_state`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Recurrence {
    pub is_state: bool,
    /// Without this, the term `Dᵀ key` is left out.
    pub corrects: bool,
    /// Whether each query and key is first brought to length 1, unless it is all zeros.
    pub normalizes: bool,
    scale_bits: u32,
}

/// What a [`Recurrence`] reads: floats of at most 32 bits. All but the state are `[batch, tokens, heads, _]`.
#[derive(Debug, Clone, Copy)]
pub struct RecurrenceOperands<T> {
    pub query: T,
    pub key: T,
    pub value: T,
    /// One for each row of the state, or one for all.
    pub decay: T,
    pub rate: T,
    /// `[batch, heads, key_size, value_size]`.
    pub state: T,
}

impl<T: Copy> RecurrenceOperands<T> {
    /// The operands among a node's inputs.
    pub fn of(inputs: &[T]) -> Self {
        let [query, key, value, decay, rate, state] = std::array::from_fn(|number| inputs[number]);
        Self { query, key, value, decay, rate, state }
    }
}

impl Recurrence {
    /// The recurrence for its outputs, with the queries and keys as they are.
    pub fn new(scale: f32, corrects: bool) -> Self {
        Self { is_state: false, corrects, normalizes: false, scale_bits: scale.to_bits() }
    }

    /// The same, with queries and keys brought to length 1.
    pub fn normalizing(self) -> Self {
        Self { normalizes: true, ..self }
    }

    /// The same, for its last state or for its outputs.
    pub fn giving(self, is_state: bool) -> Self {
        Self { is_state, ..self }
    }

    /// What the outputs are multiplied by.
    pub fn scale(self) -> f32 {
        f32::from_bits(self.scale_bits)
    }

    /// Adds the outputs, which have the value's type and shape, and the last state.
    pub fn apply(self, operands: RecurrenceOperands<Expr<'_>>) -> [Expr<'_>; 2] {
        let RecurrenceOperands { query, key, value, decay, rate, state } = operands;
        if value.node().is_empty() || state.node().is_empty() {
            return [value.builder.full(value.dtype(), &value.shape(), 0.0), state];
        }
        let inputs = [query, key, value, decay, rate, state];
        [(false, value), (true, state)].map(|(is_state, like)| {
            like.builder.add(Op::Recurrence(self.giving(is_state)), &inputs, like.dtype(), &like.shape())
        })
    }
}
