//! Joins two projections of one input, of which one gates the other.

use sardonyx_ir::{Dim, Expr, Op, Projection, ProjectionOperands, Unary, Weights};

use super::{is_countable, is_stored, is_within_limits};
use crate::is_stream_of_weights;
use crate::pattern::any;

/// `silu(gate) * other` as one projection, if both are projections of one input.
pub(super) fn gate(product: Expr<'_>, is_hopper: bool) -> Option<Expr<'_>> {
    let found = (any("gate") * any("gate").unary(Unary::Sigmoid) * any("other")).find(product)?;
    let (op, mut first) = projected(found["gate"], is_hopper)?;
    let (other_op, second) = projected(found["other"], is_hopper)?;
    let identity = |operands: &ProjectionOperands<Expr>| {
        let Weights { values, blocks } = operands.matrices[0];
        let format = (values.dtype(), blocks.map(|[scales, zeros]| (scales.dim(1), zeros.as_scalar())));
        (operands.input.value, operands.factors.map(|factors| factors.value), format)
    };
    (op == other_op && identity(&first) == identity(&second)).then(|| {
        first.matrices.extend(second.matrices);
        Projection { is_gated: true, ..op }.apply(first).reshape(&product.shape())
    })
}

/// The operands of a product of many rows by halves, if Hopper's kernel can gate `columns` of it. With further columns
/// besides the gate's pair, the whole would be computed too.
fn gateable<'g>(product: Expr<'g>, columns: Dim) -> Option<ProjectionOperands<Expr<'g>>> {
    let (input, matrix) = (product.operand(0), product.operand(1));
    let fits = product.rank() == 2
        && is_within_limits(matrix)
        && [columns, columns * 2].contains(&matrix.dim(1))
        && columns.mod_floor(16) == Dim::ZERO
        && is_stored(matrix.transposed(), 16)
        && is_countable(input, matrix)
        && !is_stream_of_weights(input.builder.sizes(), input.dim(0), matrix.node().bytes().as_constant()? as usize);
    let matrices = || vec![Weights { values: matrix.transposed(), blocks: None }];
    fits.then(|| ProjectionOperands { input, factors: None, matrices: matrices() })
}

/// The projection that gives just `x`, if `x` is neighbouring columns of a plain one.
fn projected<'g>(x: Expr<'g>, is_hopper: bool) -> Option<(Projection, ProjectionOperands<Expr<'g>>)> {
    let (columns, part) = (x.node().columns(), x.before_reshapes());
    let (whole, start) = match &part.node().op {
        Op::Reindex(map) => (part.operand(0), map.last()?.offset),
        _ => (part, Dim::ZERO),
    };
    let (op, mut operands) = match whole.node().op {
        Op::Projection(op @ Projection { is_gated: false, .. }) => (op, op.operands(&whole.operands())),
        Op::MatMul if is_hopper => (Projection::PLAIN, gateable(whole, columns)?),
        _ => return None,
    };
    let is_paired = x.builder.sizes().divisible(start, 2);
    let fits = is_paired
        && (start + columns).as_constant()? <= whole.dim(1).as_constant()?
        && x.count() == whole.dim(0) * columns;
    if !fits || whole.slice(1, start, columns).reshape(&x.shape()).value != x.value {
        return None;
    }
    let rows = |part: Expr<'g>| part.slice(0, start, columns);
    let Weights { values, blocks } = operands.matrices[0];
    operands.matrices[0] = Weights { values: rows(values), blocks: blocks.map(|blocks| blocks.map(rows)) };
    Some((op, operands))
}
