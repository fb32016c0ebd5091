//! Finds the norm before a projection of one row.

use sardonyx_ir::{Binary, DType, Expr, Op, RunNorm, Unary};

use crate::pattern::{Pattern, any, per_row, scalar, sum_of_squares};

/// Runs that are shorter than the whole row are summed within a warp.
const SHORT_RUNS: [i64; 6] = [8, 16, 32, 64, 128, 256];

/// The norm that gives `row`, its input and its factors.
pub(super) fn norm(row: Expr<'_>) -> Option<(RunNorm, Expr<'_>, Expr<'_>)> {
    let scaled = (any("x") * any("inverse") * any("factors")).maybe(|x| x + any("shifts")).cast().reshaped();
    let root = (sum_of_squares() / scalar("count") + scalar("epsilon")).unary(Unary::Sqrt);
    let inverse = (Pattern::Number(1.0) / root).reshaped();
    scaled.find_all(row).find_map(|outer| {
        let (x, inner) = (outer["x"], inverse.find(per_row(outer["inverse"])?)?);
        let length = x.node().columns().as_constant()?;
        let is_norm = inner["x"].value == x.value
            && inner["squares"].node().columns() == length.into()
            && inner.number("count")? == length as f64;
        let is_whole = row.dim(1) == length.into();
        let uncentred = uncentred(x).filter(|_| is_whole);
        let (x, is_centred) = (uncentred.unwrap_or(x), uncentred.is_some());
        let fits = x.dtype() == DType::F32 && (is_whole || SHORT_RUNS.contains(&length));
        if !(is_norm && fits && is_sum_of(x, row.dtype(), 2) && (is_centred || outer.get("shifts").is_none())) {
            return None;
        }
        let narrow = if x.node().op == Op::Cast { x.operand(0) } else { x.cast(row.dtype()) };
        let norm = RunNorm { length, is_centred, epsilon_bits: (inner.number("epsilon")? as f32).to_bits() };
        let shifts =
            is_centred.then(|| outer.get("shifts").unwrap_or_else(|| x.builder.full(DType::F32, &x.shape(), 0.0)));
        let factors: Vec<_> = [outer["factors"]].into_iter().chain(shifts).map(|x| x.reshape(&row.shape())).collect();
        Some((norm, narrow.reshape(&row.shape()), x.builder.concat(&factors, 0)))
    })
}

/// The value that gives `centred` when the mean of its last axis is taken off.
fn uncentred(centred: Expr<'_>) -> Option<Expr<'_>> {
    let outer = (any("x") - any("mean")).find(centred)?;
    let inner = (any("terms").sum().reshaped() / scalar("count")).reshaped().find(per_row(outer["mean"])?)?;
    let (x, length) = (outer["x"], centred.node().columns().as_constant()?);
    (inner["terms"].value == x.value && inner.number("count")? == length as f64).then_some(x)
}

/// Whether `x` is a widened `dtype`, or a sum of those at most `depth` deep: a residual, which models keep in `dtype`.
fn is_sum_of(x: Expr, dtype: DType, depth: usize) -> bool {
    match &x.node().op {
        Op::Cast => x.operand(0).dtype() == dtype,
        Op::Binary(Binary::Add) => depth > 0 && x.operands().into_iter().all(|term| is_sum_of(term, dtype, depth - 1)),
        op => op.is_view() && is_sum_of(x.operand(0), dtype, depth),
    }
}
