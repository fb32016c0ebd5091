//! Recognises the ScatterND that PyTorch exports for `x[a:b, c::2] = y`, whose indices are a grid of ranges. As a
//! choice between two tensors it fuses with its neighbours, and needs no pass that settles collisions.

use sardonyx_ir::index::{Affine, strides};
use sardonyx_ir::{Binary, DType, Dim, Expr, Op};

use super::axes::merge;

/// How many nodes an index is followed through.
const DEEPEST: usize = 6;
/// With steps and offsets within these, no further view or factor overflows.
const GREATEST_STEP: u64 = 1 << 20;
const GREATEST_OFFSET: u64 = 1 << 40;

/// `count` positions on one axis that lie `step` apart.
struct Range {
    start: Dim,
    count: Dim,
    step: i64,
}

impl Range {
    /// The distance from the first position to just past the last.
    fn span(&self) -> Dim {
        (self.count - 1) * self.step + 1
    }
}

/// The result of ScatterND, if its indices name a slice of `data`. The three shapes must suit each other.
pub(super) fn to_slice<'g>(
    data: Expr<'g>,
    indices: Expr<'g>,
    updates: Expr<'g>,
    combine: Option<Binary>,
) -> Option<Expr<'g>> {
    let ranges = ranges(data, indices)?;
    let counts: Vec<Dim> = ranges.iter().map(|range| range.count).collect();
    let shape = [&counts, &data.shape()[counts.len()..]].concat();
    let place = |x: Expr<'g>, (axis, range): (usize, &Range)| {
        let spaced = merge(x.unsqueeze(axis + 1).pad(axis + 1, 0, range.step - 1, 0.0), axis..axis + 2);
        spaced.slice(axis, 0, range.span()).pad(axis, range.start, data.dim(axis) - range.start - range.span(), 0.0)
    };
    let spread = |x: Expr<'g>| ranges.iter().enumerate().fold(x, place);
    let placed = spread(updates.reshape(&shape));
    let assigned = combine.map_or(placed, |op| data.binary(op, placed));
    Some(match shape == data.shape() {
        true => assigned,
        false => spread(data.builder.full(DType::Bool, &shape, 1.0)).select(assigned, data),
    })
}

/// A rising range inside each axis of `data` that is indexed, if the indices are all their combinations in order.
fn ranges(data: Expr, indices: Expr) -> Option<Vec<Range>> {
    let (sizes, last) = (data.builder.sizes(), indices.rank() - 1);
    if indices.node().is_empty() || indices.dtype() != DType::I64 {
        return None;
    }
    let mut unused = (0..last).filter(|&axis| indices.dim(axis) != Dim::ONE).peekable();
    let mut ranges = Vec::new();
    for (Affine { offset: start, steps }, size) in coordinates(indices)?.into_iter().zip(data.shape()) {
        let moving: Vec<usize> = (0..last).filter(|&axis| steps[axis] != 0 && indices.dim(axis) != Dim::ONE).collect();
        let range = match moving[..] {
            [] => Range { start, count: Dim::ONE, step: 1 },
            [axis] if steps[axis] > 0 && unused.next_if_eq(&axis).is_some() => {
                Range { start, count: indices.dim(axis), step: steps[axis] }
            }
            _ => return None,
        };
        let is_inside = sizes.at_most(0, start) && sizes.at_most(start + range.span(), size);
        ranges.push(is_inside.then_some(range)?);
    }
    unused.peek().is_none().then_some(ranges)
}

/// Each coordinate along the last axis of `indices`, as a formula of the place on the other axes.
fn coordinates(indices: Expr) -> Option<Vec<Affine>> {
    let (mut shape, last) = (indices.shape(), indices.rank() - 1);
    let depth = std::mem::replace(&mut shape[last], Dim::ONE).as_constant()? as usize;
    if let Some(elements) = elements(indices) {
        let column = |i: usize| elements[i..].iter().step_by(depth).copied().collect::<Vec<_>>();
        return (0..depth).map(|i| fit(&column(i), &shape).filter(|formula| is_moderate(indices, formula))).collect();
    }
    let parts = if indices.node().op == (Op::Concat { axis: last }) { indices.operands() } else { vec![indices] };
    parts.into_iter().map(|part| formula(part, DEEPEST).filter(|_| part.dim(last) == Dim::ONE)).collect()
}

/// The elements of `x` as a formula of their coordinates.
fn formula(x: Expr, depth: usize) -> Option<Affine> {
    let (rank, of_operand) = (x.rank(), |number: usize| formula(x.operand(number), depth.checked_sub(1)?));
    let found = match &x.node().op {
        Op::Iota => Affine::along(0, 1),
        Op::Constant(_) | Op::Sizes(_) => fit(&elements(x)?, &x.shape())?,
        Op::Reindex(map) => of_operand(0)?.through(map, rank),
        Op::Reshape => {
            let long_axes = |x: Expr| (0..x.rank()).filter(|&axis| x.dim(axis) != Dim::ONE).collect::<Vec<_>>();
            let (source, from, to) = (of_operand(0)?, long_axes(x.operand(0)), long_axes(x));
            if !from.iter().map(|&axis| x.operand(0).dim(axis)).eq(to.iter().map(|&axis| x.dim(axis))) {
                return None;
            }
            let moved = |sum: Affine, (from, to): (usize, usize)| sum.plus(to, source.steps[from]);
            from.into_iter().zip(to).fold(Affine::fixed(source.offset, rank), moved)
        }
        Op::Binary(Binary::Add) => {
            let (a, b) = (of_operand(0)?, of_operand(1)?);
            Affine { offset: a.offset + b.offset, steps: a.steps.iter().zip(b.steps).map(|(a, b)| a + b).collect() }
        }
        Op::Binary(Binary::Mul) => {
            let factor = x.operand(1).as_scalar().filter(|factor| factor.abs() <= GREATEST_STEP as f64)? as i64;
            let Affine { offset, steps } = of_operand(0)?;
            Affine { offset: offset * factor, steps: steps.iter().map(|step| step * factor).collect() }
        }
        _ => return None,
    };
    is_moderate(x, &found).then_some(found)
}

fn is_moderate(x: Expr, formula: &Affine) -> bool {
    x.builder.sizes().hint(formula.offset).unsigned_abs() <= GREATEST_OFFSET
        && formula.steps.iter().all(|step| step.unsigned_abs() <= GREATEST_STEP)
}

fn elements(x: Expr) -> Option<Vec<Dim>> {
    match &x.node().op {
        Op::Constant(tensor) => Some(tensor.integers()?.into_iter().map(Dim::from).collect()),
        _ => x.as_dims(),
    }
}

/// The formula that gives these elements of a tensor of `shape`, if there is one.
fn fit(elements: &[Dim], shape: &[Dim]) -> Option<Affine> {
    let mut formula = Affine::fixed(*elements.first()?, shape.len());
    for (axis, stride) in strides(shape).into_iter().enumerate().filter(|&(axis, _)| shape[axis] != Dim::ONE) {
        let (stride, size) = (stride.as_constant()? as usize, shape[axis].as_constant()? as usize);
        let step = elements[stride] - elements[0];
        // The first line of each axis, together with the axes after it, fixes every element.
        if (stride..stride * size).any(|place| elements[place] - elements[place - stride] != step) {
            return None;
        }
        formula.steps[axis] = step.as_constant()?;
    }
    Some(formula)
}
