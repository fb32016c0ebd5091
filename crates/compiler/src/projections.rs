//! Turns products by weights into projections, which take in the norm before them and the gate after them.

use sardonyx_ir::{
    Binary, DType, Dim, Expr, Graph, Op, Projection, ProjectionOperands, Result, RunNorm, Unary, Weights,
};

use crate::pattern::{Pattern, any, before_reshapes, scalar};
use crate::{Folder, Strided, is_stream_of_weights};

/// A block holds its input in shared memory, and its rows of weights in registers.
const MOST_DEPTH: i64 = 32 * 1024;
const MOST_COLUMNS: i64 = 1 << 28;

/// With more rows, a narrower matrix has too few tiles to hide their loads, and is better dequantized once for all rows.
const FEW_ROWS: i64 = 128;
const WIDE: i64 = 8192;

/// Runs that are shorter than the whole row are summed within a warp.
const SHORT_RUNS: [i64; 6] = [8, 16, 32, 64, 128, 256];

pub(crate) fn recognize(graph: &Graph, folder: &Folder, is_hopper: bool) -> Result<Graph> {
    graph.rewrite(|_, value, new| {
        let node = &graph[value];
        let inputs = node.operands(new);
        match node.op {
            Op::MatMul if node.shape.len() == 2 && node.dtype.is_half() => {
                project(inputs[0], inputs[1], folder, is_hopper)
            }
            Op::Binary(Binary::Mul) if node.dtype.is_half() => Ok(gate(inputs[0] * inputs[1], is_hopper)),
            _ => Ok(None),
        }
    })
}

fn is_within_limits(matrix: Expr) -> bool {
    let within = |size: Dim, most: i64| size.as_constant().is_some_and(|size| size <= most);
    within(matrix.dim(0), MOST_DEPTH) && within(matrix.dim(1), MOST_COLUMNS)
}

/// Whether the kernels can count their blocks in 32 bits.
fn is_countable(input: Expr, matrix: Expr) -> bool {
    let (rows, sizes) = (input.dim(0), input.builder.sizes());
    sizes.less(rows, MOST_COLUMNS) && sizes.less(rows * matrix.dim(1), 1i64 << 36)
}

fn project<'g>(input: Expr<'g>, matrix: Expr<'g>, folder: &Folder, is_hopper: bool) -> Result<Option<Expr<'g>>> {
    let (rows, sizes) = (input.dim(0), input.builder.sizes());
    if !is_within_limits(matrix) {
        return Ok(None);
    }
    let Some(weights) = weights(matrix.transposed(), rows, folder)? else { return Ok(None) };
    if !is_countable(input, matrix) {
        return Ok(None);
    }
    let is_streamed = is_hopper && weights.blocks.is_some_and(|[scales, _]| is_stored(scales, 16));
    if !is_streamed && sizes.less(matrix.dim(1), WIDE) && sizes.less(FEW_ROWS, rows) {
        return Ok(None);
    }
    // The kernel for many rows copies pairs of scales.
    if rows != Dim::ONE && !(sizes.divisible(matrix.dim(0), 64) && sizes.divisible(matrix.dim(1), 2)) {
        return Ok(None);
    }
    let (norm, input, factors) = Some(input)
        .filter(|_| rows == Dim::ONE)
        .and_then(norm)
        .map_or((None, input, None), |(norm, x, by)| (Some(norm), x, Some(by)));
    Ok(Some(Projection { norm, is_gated: false }.apply(ProjectionOperands { input, factors, matrices: vec![weights] })))
}

/// Whether the matrix `x` is whole rows of a constant, each of which starts at a multiple of `alignment` bytes.
fn is_stored(x: Expr, alignment: usize) -> bool {
    matches!(x.before_views().node().op, Op::Constant(_)) && {
        let graph = x.builder.graph(&[x]);
        let (view, dense) = (Strided::of(&graph, graph.outputs[0]), Strided::dense(&graph, graph.outputs[0]));
        let is_aligned = |elements: Dim| (elements * x.dtype().bits()).mod_floor(8 * alignment) == Dim::ZERO;
        matches!(graph[view.base].op, Op::Constant(_))
            && view.strides == dense.strides
            && is_aligned(view.offset)
            && is_aligned(x.dim(1))
    }
}

/// `x` without its last axis, along which it must repeat.
pub(crate) fn unrepeated(x: Expr<'_>) -> Option<Expr<'_>> {
    let last = x.rank().checked_sub(1)?;
    x.repeats_along(last).then(|| x.slice(last, 0, 1).squeeze(last))
}

/// `[n, k]` in a form that the kernel for this many rows reads, if it has one. Plain products serve many rows of halves.
fn weights<'g>(matrix: Expr<'g>, rows: Dim, folder: &Folder) -> Result<Option<Weights<Expr<'g>>>> {
    if rows == Dim::ONE && is_stored(matrix, 16) {
        return Ok(Some(Weights { values: matrix, blocks: None }));
    }
    let Some((values, scales, zeros)) = quantized(matrix) else { return Ok(None) };
    let (builder, most) = (matrix.builder, f64::from((1 << values.dtype().bits()) - 1));
    let is_valid = |zero: f64| zero.fract() == 0.0 && (0.0..=most).contains(&zero);
    let zeros = match zeros.as_scalar() {
        Some(zero) if is_valid(zero) => builder.full(DType::U16, &zeros.shape(), zero),
        _ => {
            let graph = builder.graph(&[zeros.cast(DType::U16)]);
            let is_constant = crate::fold::constant_bytes(&graph)[graph.outputs[0].0].is_some();
            let integers = before_reshapes(zeros);
            if !is_constant || integers.node().op != Op::Cast || integers.operand(0).dtype() != values.dtype() {
                return Ok(None);
            }
            builder.constant(folder.evaluate(&graph)?)
        }
    };
    Ok(Some(Weights { values, blocks: Some([scales, zeros]) }))
}

/// The integers, scales and zero points of what [`Weights::dequantized`] gives.
fn quantized(matrix: Expr<'_>) -> Option<(Expr<'_>, Expr<'_>, Expr<'_>)> {
    let pattern = ((any("values").cast() - any("zeros")) * any("scales")).reshaped();
    let found = pattern.matches(matrix).ok()?.remove(0);
    let (values, scales, zeros) = (found["values"], unrepeated(found["scales"])?, unrepeated(found["zeros"])?);
    let block = values.node().columns().as_constant()?;
    let is_known = values.dtype() == DType::U4 || (values.dtype(), matrix.dtype()) == (DType::U8, DType::F16);
    if !is_known || values.rank() != 3 || values.dim(0) != matrix.dim(0) || block < 16 || block.count_ones() != 1 {
        return None;
    }
    let values = values.reshape(&matrix.shape());
    (is_stored(values, 16) && is_stored(scales, 1)).then_some((values, scales, zeros))
}

/// The norm that gives `row`, its input and its factors.
fn norm(row: Expr<'_>) -> Option<(RunNorm, Expr<'_>, Expr<'_>)> {
    let scaled = (any("x") * any("inverse") * any("factors")).maybe(|x| x + any("shifts")).cast().reshaped();
    let sum = Pattern::Node(Op::Reduce(Binary::Add), vec![(any("x") * any("x")).reshaped().named("squares")]);
    let root = Pattern::Node(Op::Unary(Unary::Sqrt), vec![sum.reshaped() / scalar("count") + scalar("epsilon")]);
    let inverse = (Pattern::Number(1.0) / root).reshaped();
    scaled.matches(row).ok()?.into_iter().find_map(|outer| {
        let (x, inner) = (outer["x"], inverse.matches(unrepeated(outer["inverse"])?).ok()?.remove(0));
        let length = x.node().columns().as_constant()?;
        let is_norm = inner["x"].value == x.value
            && inner["squares"].node().columns() == length.into()
            && inner.number("count")? == length as f64;
        let is_whole = row.dim(1) == length.into();
        let uncentred = uncentred(x).filter(|_| is_whole);
        let (x, is_centred) = (uncentred.unwrap_or(x), uncentred.is_some());
        let fits = x.dtype() == DType::F32 && (is_whole || SHORT_RUNS.contains(&length));
        (is_norm && fits && is_sum_of(x, row.dtype(), 2) && (is_centred || outer.get("shifts").is_none()))
            .then_some(())?;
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
    let outer = (any("x") - any("mean")).matches(centred).ok()?.remove(0);
    let sum = Pattern::Node(Op::Reduce(Binary::Add), vec![any("terms")]);
    let inner = (sum.reshaped() / scalar("count")).reshaped().matches(unrepeated(outer["mean"])?).ok()?.remove(0);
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

/// `silu(gate) * other` as one projection, if both are projections of one input.
fn gate(product: Expr<'_>, is_hopper: bool) -> Option<Expr<'_>> {
    let sigmoid = Pattern::Node(Op::Unary(Unary::Sigmoid), vec![any("gate")]);
    let found = (any("gate") * sigmoid * any("other")).matches(product).ok()?.remove(0);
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
    let (columns, part) = (x.node().columns(), before_reshapes(x));
    let (whole, start) = match &part.node().op {
        Op::Reindex(map) => (part.operand(0), map.last()?.offset),
        _ => (part, Dim::ZERO),
    };
    let (op, mut operands) = match whole.node().op {
        Op::Projection(op @ Projection { is_gated: false, .. }) => (op, op.operands(&whole.operands())),
        Op::MatMul if is_hopper => (Projection { norm: None, is_gated: false }, gateable(whole, columns)?),
        _ => return None,
    };
    let is_paired = x.builder.sizes().divisible(start, 2);
    let fits = is_paired
        && (start + columns).as_constant()? <= whole.dim(1).as_constant()?
        && x.count() == whole.dim(0) * columns;
    (fits && whole.slice(1, start, columns).reshape(&x.shape()).value == x.value).then_some(())?;
    let rows = |part: Expr<'g>| part.slice(0, start, columns);
    let Weights { values, blocks } = operands.matrices[0];
    operands.matrices[0] = Weights { values: rows(values), blocks: blocks.map(|blocks| blocks.map(rows)) };
    Some((op, operands))
}
