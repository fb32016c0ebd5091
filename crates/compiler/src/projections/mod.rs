//! Turns products by weights into projections, which take in the norm before them and the gate after them.

mod gate;
mod norm;

use sardonyx_ir::{Binary, DType, Dim, Expr, Graph, Op, Projection, ProjectionOperands, Result, Weights};

use self::gate::gate;
use self::norm::norm;
use crate::fold::is_constant;
use crate::pattern::{any, per_row};
use crate::{Folder, Strided};

/// A block holds its input in shared memory, and its rows of weights in registers.
const MOST_DEPTH: i64 = 32 * 1024;
const MOST_COLUMNS: i64 = 1 << 28;

/// With more rows, a narrower matrix has too few tiles to hide their loads, and is better dequantized once for all rows.
const MOST_NARROW_ROWS: i64 = 128;
const WIDE: i64 = 8192;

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
    if !is_streamed && sizes.less(matrix.dim(1), WIDE) && sizes.less(MOST_NARROW_ROWS, rows) {
        return Ok(None);
    }
    // The kernel for many rows copies pairs of scales.
    if rows != Dim::ONE && !(sizes.divisible(matrix.dim(0), 64) && sizes.divisible(matrix.dim(1), 2)) {
        return Ok(None);
    }
    let (norm, input, factors) = match (rows == Dim::ONE).then(|| norm(input)).flatten() {
        Some((norm, unnormalized, factors)) => (Some(norm), unnormalized, Some(factors)),
        None => (None, input, None),
    };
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

/// `[n, k]` in a form that the kernel for this many rows reads, if it has one. Plain products serve many rows of halves.
fn weights<'g>(matrix: Expr<'g>, rows: Dim, folder: &Folder) -> Result<Option<Weights<Expr<'g>>>> {
    if rows == Dim::ONE && is_stored(matrix, 16) {
        return Ok(Some(Weights { values: matrix, blocks: None }));
    }
    let has_kernel = |values: Expr| values.dtype() == DType::U4 || matrix.dtype() == DType::F16;
    let Some((values, scales, zeros)) = quantized(matrix).filter(|parts| has_kernel(parts.0)) else { return Ok(None) };
    let (builder, most) = (matrix.builder, f64::from((1 << values.dtype().bits()) - 1));
    let is_valid = |zero: f64| zero.fract() == 0.0 && (0.0..=most).contains(&zero);
    let zeros = match zeros.as_scalar() {
        Some(zero) if is_valid(zero) => builder.full(DType::U16, &zeros.shape(), zero),
        _ => {
            let integers = zeros.before_reshapes();
            if integers.node().op != Op::Cast || integers.operand(0).dtype() != values.dtype() || !is_constant(zeros) {
                return Ok(None);
            }
            folder.settle(zeros.cast(DType::U16))?
        }
    };
    Ok(Some(Weights { values, blocks: Some([scales, zeros]) }))
}

/// The integers, scales and zero points of what [`Weights::dequantized`] gives.
pub(crate) fn quantized(matrix: Expr<'_>) -> Option<(Expr<'_>, Expr<'_>, Expr<'_>)> {
    let pattern = ((any("values").cast() - any("zeros")) * any("scales")).reshaped();
    let found = pattern.find(matrix)?;
    let (values, scales, zeros) = (found["values"], per_row(found["scales"])?, per_row(found["zeros"])?);
    let block = values.node().columns().as_constant()?;
    let is_known = matches!(values.dtype(), DType::U4 | DType::U8);
    if !is_known || values.rank() != 3 || values.dim(0) != matrix.dim(0) || block < 16 || block.count_ones() != 1 {
        return None;
    }
    let values = values.reshape(&matrix.shape());
    (is_stored(values, 16) && is_stored(scales, 1)).then_some((values, scales, zeros))
}
