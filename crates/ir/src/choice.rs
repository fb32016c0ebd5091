//! A language model's choice of its next token.

use crate::{Binary, DType, Dim, Expr, Op};

/// How many runs [`Op::Choose`] cuts a vocabulary into. A run's length is a multiple of four.
pub const CHOICE_RUNS: i64 = 1024;

impl<'g> Expr<'g> {
    /// The int64 position `[1]` of the greatest of these float32 logits, or of the first among equals.
    pub fn likeliest(self) -> Self {
        position_of(order_keys(self).reduce(Binary::Max, &[0]))
    }

    /// The int64 position `[1]` of one of these float32 logits, drawn with the help of a Gumbel `noise` for each.
    ///
    /// `limits` starts with the temperature, `top_k` and `top_p`. Of the `top_k` greatest logits, the fewest are kept whose
    /// probabilities add up to `top_p`. NaN counts as the least logit.
    pub fn choose(self, noise: Self, limits: Self) -> Self {
        let (most, temperature) = (f64::from(f32::MAX), limits.slice(0, 0, 1));
        let logits = self.greater(-most).select(self.min(most), -most);
        let shape = [CHOICE_RUNS.into(), self.count().div_ceil(4 * CHOICE_RUNS) * 4];
        let in_runs = |x: Self, fill| x.pad_to(0, Dim::product(&shape), fill).reshape(&shape);
        let (logits, scores) = (in_runs(logits, -most), in_runs(logits + temperature * noise, f64::NEG_INFINITY));
        let [tops, bests] = [logits, scores].map(|x| order_keys(x).reduce(Binary::Max, &[1]));
        let masses = ((logits - logits.reduce(Binary::Max, &[1])) / temperature).exp().sum(&[1]);
        self.builder.add(Op::Choose, &[logits, scores, limits, tops, bests, masses], DType::I64, &[Dim::ONE])
    }
}

pub(crate) fn decompose<'g>(inputs: &[Expr<'g>]) -> Expr<'g> {
    let [logits, scores] = [inputs[0], inputs[1]].map(|runs| runs.reshape(&[runs.count()]));
    let [temperature, top_k, top_p] = [0, 1, 2].map(|number| inputs[2].slice(0, number, 1));
    let (order, rank) = (order_keys(logits).argsort(0, true), logits.builder.iota(logits.count()).cast(DType::F32));
    let (sorted, is_in_top_k) = (logits.take(0, order), rank.less(top_k));
    let weights = is_in_top_k.select(((sorted - sorted.slice(0, 0, 1)) / temperature).exp(), 0.0).cast(DType::F64);
    let is_in_top_p = (weights.scan(Binary::Add, 0) - weights).less(top_p.cast(DType::F64) * weights.sum(&[0]));
    let is_kept = rank.less(1.0) | is_in_top_k & (is_in_top_p | top_p.at_least(1.0));
    position_of(is_kept.select(order_keys(scores).take(0, order), i64::MIN as f64).reduce(Binary::Max, &[0]))
}

/// Integers that are ordered as the floats, and that put the first of equal ones highest. Their low half is a position.
fn order_keys(x: Expr<'_>) -> Expr<'_> {
    let (bits, positions) = (x.bitcast(DType::I32), x.builder.iota(x.count()).reshape(&x.shape()));
    let ordered = bits.less(0.0).select(bits ^ f64::from(i32::MAX), bits);
    (ordered.cast(DType::I64) << 32.0) | (f64::from(u32::MAX) - positions)
}

fn position_of(keys: Expr<'_>) -> Expr<'_> {
    !keys & f64::from(u32::MAX)
}
