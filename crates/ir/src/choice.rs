//! A language model's choice of its next token.

use crate::{Binary, DType, Dim, Expr, Op};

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
        let most = f64::from(f32::MAX);
        let logits = self.greater(-most).select(self.min(most), -most);
        self.builder.add(Op::Choose, &[logits, noise, limits], DType::I64, &[Dim::ONE])
    }
}

pub(crate) fn decompose<'g>([logits, noise, limits]: [Expr<'g>; 3]) -> Expr<'g> {
    let [temperature, top_k, top_p] = [0, 1, 2].map(|number| limits.slice(0, number, 1));
    let (order, rank) = (order_keys(logits).argsort(0, true), logits.builder.iota(logits.count()).cast(DType::F32));
    let (sorted, is_in_top_k) = (logits.take(0, order), rank.less(top_k));
    let weights = is_in_top_k.select(((sorted - sorted.slice(0, 0, 1)) / temperature).exp(), 0.0).cast(DType::F64);
    let is_in_top_p = (weights.scan(Binary::Add, 0) - weights).less(top_p.cast(DType::F64) * weights.sum(&[0]));
    let is_kept = rank.less(1.0) | is_in_top_k & (is_in_top_p | top_p.at_least(1.0));
    position_of(
        is_kept
            .select(order_keys(logits + temperature * noise).take(0, order), i64::MIN as f64)
            .reduce(Binary::Max, &[0]),
    )
}

/// Integers that are ordered as the floats, and that put the first of equal ones highest. Their low half is a position.
fn order_keys(x: Expr<'_>) -> Expr<'_> {
    let (bits, positions) = (x.bitcast(DType::I32), x.builder.iota(x.count()));
    let ordered = bits.less(0.0).select(bits ^ f64::from(i32::MAX), bits);
    (ordered.cast(DType::I64) << 32.0) | (f64::from(u32::MAX) - positions)
}

fn position_of(keys: Expr<'_>) -> Expr<'_> {
    !keys & f64::from(u32::MAX)
}
