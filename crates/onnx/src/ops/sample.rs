//! Reading images at positions that are themselves computed.

use sardonyx_ir::{Binary, DType, Dim, Expr, Result, ensure};

use super::axes::{at, flat, merge, on_axis, positions, regroup};
use super::conv::{add_bias, kernel_and_groups};
use super::elementwise::{as_float, fold};
use super::gather::checked;
use super::resize::Filter;
use super::slice::Border;
use super::window::{Windows, per_axis};
use super::{MICROSOFT, Table};
use crate::node::Node;
use crate::node::Operator::One;

pub(super) const OPERATORS: Table = &[
    ("", "AffineGrid", One(affine_grid)),
    ("", "DeformConv", One(deform_conv)),
    ("", "GridSample", One(grid_sample)),
    ("", "MaxRoiPool", One(max_roi_pool)),
    ("", "RoiAlign", One(roi_align)),
    (MICROSOFT, "GridSample", One(grid_sample)),
];

/// The number of neighbours grows exponentially with the number of axes.
const MOST_SPATIAL_AXES: usize = 4;

/// One of the neighbours of some positions: its int64 index, which is in range, and its weight.
#[derive(Clone, Copy)]
struct Tap<'g> {
    index: Expr<'g>,
    weight: Expr<'g>,
}

/// The neighbours of `places` on an axis of `size`. With no filter it is the nearest; with no border, zeros lie outside.
fn taps(places: Expr, size: Dim, filter: Option<Filter>, border: Option<Border>) -> Vec<Tap> {
    let base = if filter.is_some() { places.floor() } else { places.round() };
    let tap = |offset: i64| {
        let index = base.cast(DType::I32).cast(DType::I64) + Dim::from(offset);
        let one = places.builder.scalar(places.dtype(), 1.0);
        let weight = filter.map_or(one, |filter| filter.weight(places - base - offset as f64));
        let inside = border.unwrap_or(Border::Edge).source(index, size);
        Tap { index: inside, weight: if border.is_some() { weight } else { index.equal(inside).select(weight, 0.0) } }
    };
    filter.map_or(0..=0, |filter| 1 - filter.radius()..=filter.radius()).map(tap).collect()
}

/// Combines the weighted neighbours in `x`, which is `[batch, channels, ..]` with one list of taps for each further
/// axis. The taps broadcast to `[batch, 1, shape..]`, and the result is `[batch, channels, shape..]`.
fn sample<'g>(x: Expr<'g>, axes: &[Vec<Tap<'g>>], shape: &[Dim], op: Binary) -> Result<Expr<'g>> {
    ensure!(axes.len() <= MOST_SPATIAL_AXES, Unsupported, "sampling is limited to {MOST_SPATIAL_AXES} spatial axes");
    let join = |outer: Vec<Tap<'g>>, (inner, axis): (&Vec<Tap<'g>>, usize)| {
        let pair =
            |a: Tap<'g>, b: &Tap<'g>| Tap { index: a.index * x.dim(axis) + b.index, weight: a.weight * b.weight };
        outer.into_iter().flat_map(|a| inner.iter().map(move |b| pair(a, b))).collect()
    };
    let corners = axes[1..].iter().zip(3..).fold(axes[0].clone(), join);
    let (pixels, shape) = (merge(x, 2..x.rank()), [&x.shape()[..2], shape].concat());
    let term = |tap: &Tap<'g>| {
        let values = pixels.gather_elements(2, merge(tap.index.broadcast_to(&shape), 2..shape.len())).reshape(&shape);
        (!tap.weight.equal(0.0)).select(values.cast(tap.weight.dtype()) * tap.weight, 0.0)
    };
    Ok(fold(op, &corners.iter().map(term).collect::<Vec<_>>()))
}

fn grid_sample<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let (x, grid) = (node.with_axes("X", node.input(0)?, 3)?, node.with_axes("grid", node.float_input(1)?, 3)?);
    let (linear, cubic) = (Some(Filter::Linear), Some(Filter::Cubic(-0.75)));
    let filters = [("linear", linear), ("bilinear", linear), ("nearest", None), ("cubic", cubic), ("bicubic", cubic)];
    let (filter, corners) = (node.choice("mode", &filters)?, node.attribute("align_corners", false)?);
    let mirror = if corners { Border::Reflect } else { Border::Mirror };
    let border =
        node.choice("padding_mode", &[("zeros", None), ("border", Some(Border::Edge)), ("reflection", Some(mirror))])?;
    let (rank, shape) = (x.rank() - 2, &grid.shape()[1..grid.rank() - 1]);
    let grid = node.shaped("grid", grid, &[&[x.dim(0)], shape, &[rank.into()]].concat())?;
    let grid = if as_float(x).dtype() == DType::F64 { grid.cast(DType::F64) } else { grid.widen() }.unsqueeze(1);
    let axis = |i: usize| {
        let (unit, size) = (at(grid, grid.rank() - 1, rank - 1 - i) + 1.0, x.dim(2 + i));
        taps(if corners { unit * 0.5 * (size - 1) } else { (unit * size - 1.0) * 0.5 }, size, filter, border)
    };
    Ok(sample(x, &(0..rank).map(axis).collect::<Vec<_>>(), shape, Binary::Add)?.cast(x.dtype()))
}

fn affine_grid<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let (theta, size, corners) =
        (node.float_input(0)?, node.counts(node.input(1)?)?, node.attribute("align_corners", false)?);
    ensure!(matches!(size.len(), 4 | 5), Input, "size is {}, but must have 4 or 5 elements", node.show(&size));
    let rank = size.len() - 2;
    let matrix = node.shaped("theta", theta, &[size[0], rank.into(), (rank + 1).into()])?.cast(DType::F64);
    let column = |i: usize| regroup(at(matrix, 2, i), 1..1, &vec![Dim::ONE; rank]);
    let grid = (0..rank).fold(column(rank), |sum, i| {
        let (count, twice) = (size[2 + i], node.builder.iota(size[2 + i]).cast(DType::F64) * 2.0);
        let unit = if corners { twice / node.sizes.max(count - 1, 1) } else { (twice + 1.0) / count };
        sum + column(rank - 1 - i) * on_axis(unit - 1.0, 1 + i, rank + 2)
    });
    Ok(grid.cast(theta.dtype()))
}

fn deform_conv<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let ([_, weight, offsets], x) = (node.inputs()?, node.float_input(0)?);
    let (kernel, groups) = kernel_and_groups(node, x, weight)?;
    let Windows { slides, counts, .. } = Windows::new(node, &x.shape()[2..], &kernel, false)?;
    let (batch, rank, fields) = (x.dim(0), kernel.len(), Dim::from(node.positive("offset_group", Some(1))?));
    let images = regroup(x, 0..2, &[batch * fields, node.divided("the number of channels", x.dim(1), fields)?]);
    let shape = [&kernel[..], &counts].concat();
    let per_tap = |count: usize| [&[batch, fields * Dim::product(&kernel) * count], &counts[..]].concat();
    let spread = |values: Expr<'g>| values.reshape(&[&[batch * fields, Dim::ONE], &shape[..]].concat()).widen();
    let offsets = node.shaped("offset", offsets, &per_tap(rank))?;
    let offsets = regroup(offsets, 1..2, &[fields * Dim::product(&kernel), rank.into()]);
    let axis = |i: usize| {
        let (offset, slide) = (spread(at(offsets, 2, i)), slides[i]);
        let undeformed = positions(offset, 2 + i) * Dim::from(slide.dilation)
            + positions(offset, 2 + rank + i) * Dim::from(slide.stride);
        taps((undeformed - slide.before).cast(offset.dtype()) + offset, x.dim(2 + i), Some(Filter::Linear), None)
    };
    let values = sample(images, &(0..rank).map(axis).collect::<Vec<_>>(), &shape, Binary::Add)?;
    let values = node.optional_shaped("mask", 4, &per_tap(1))?.map_or(values, |mask| values * spread(mask));
    let (filters, depth) = (
        node.divided("the number of filters", weight.dim(0), groups)?,
        node.divided("the number of channels", x.dim(1), groups)?,
    );
    let (weight, terms) =
        (node.shaped("W", weight, &[&[weight.dim(0), depth], &kernel[..]].concat())?, depth * Dim::product(&kernel));
    let columns = values.cast(x.dtype()).reshape(&[batch, groups, terms, Dim::product(&counts)]);
    let y = weight.reshape(&[groups, filters, terms]).matmul(columns);
    add_bias(node, y.reshape(&[&[batch, weight.dim(0)], &counts[..]].concat()), 3)
}

fn max_roi_pool<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let (x, regions) = (node.float_input(0)?, node.float_input(1)?);
    let ([batch, channels, ..], [count, _]) = (node.sizes_of::<4>("X", x)?, node.sizes_of("rois", regions)?);
    let regions = node.shaped("rois", regions, &[count, 5.into()])?.widen();
    node.required_attribute::<Vec<i64>>("pooled_shape")?;
    let (bins, scale) = (per_axis(node, "pooled_shape", 2, 1)?, node.attribute::<f64>("spatial_scale", 1.0)?);

    // Values are laid out as [1, channels, region, bin row, bin column, row in the bin, column in the bin].
    let field = |number: usize| on_axis(at(regions, 1, number), 2, 7);
    let corner = |number: usize| {
        let exact = field(number) * scale;
        exact.less(0.0).select((exact - 0.5).ceil(), (exact + 0.5).floor())
    };
    let one = node.builder.scalar(regions.dtype(), 1.0);
    let mut axes = vec![vec![Tap { index: checked(field(0).cast(DType::I64), batch), weight: one }]];
    let (mut shape, mut is_filled) =
        (vec![count, bins[0].into(), bins[1].into()], node.builder.scalar(DType::Bool, 1.0));
    for (i, &bins) in bins.iter().enumerate() {
        let (start, size) = (corner(2 - i), x.dim(2 + i));
        let edge = |next: f64| {
            (steps(one, bins.into(), 3 + i) + next) * ((corner(4 - i) - start + 1.0).max(1.0) / bins as f64)
        };
        let [first, end] = [edge(0.0).floor(), edge(1.0).ceil()].map(|edge| (edge + start).max(0.0).min(size));
        let most = greatest_count(node, end - first)?;
        axes.push(taps((first + steps(one, most, 5 + i)).min(end - 1.0), size, None, Some(Border::Edge)));
        is_filled = is_filled & first.less(end);
        shape.push(most);
    }
    let y = is_filled
        .select(sample(x.swap_axes(0, 1).unsqueeze(0), &axes, &shape, Binary::Max)?.reduce(Binary::Max, &[5, 6]), 0.0);
    Ok(y.reshape(&[channels, count, shape[1], shape[2]]).swap_axes(0, 1).cast(x.dtype()))
}

/// The numbers `0..count` in the type of `like`, along one of the seven axes of pooled regions.
fn steps(like: Expr, count: Dim, axis: usize) -> Expr {
    on_axis(like.builder.iota(count).cast(like.dtype()), axis, 7)
}

/// The greatest of some whole floats, and at least 1, read on the host.
fn greatest_count<'g>(node: &Node<'g>, counts: Expr<'g>) -> Result<Dim> {
    node.dim(flat(counts).reduce(Binary::Max, &[0]).cast(DType::I64).max(1.0))
}

/// Combines each bin's samples, from the taps for the batch, the rows and the columns. All have the seven axes of
/// pooled regions, and `shape` gives the sizes of the last five.
fn blended<'g>(op: Binary, x: Expr<'g>, axes: &[Vec<Tap<'g>>], shape: &[Dim]) -> Expr<'g> {
    let [[rows, row_weights], columns] = [0, 1].map(|i| {
        let mut own = vec![Dim::ONE; 7];
        (own[2], own[3 + i], own[5 + i]) = (shape[0], shape[1 + i], shape[3 + i]);
        let list = |field: fn(&Tap<'g>) -> Expr<'g>| {
            let parts: Vec<_> = axes[1 + i].iter().map(|tap| field(tap).broadcast_to(&own).unsqueeze(7)).collect();
            x.builder.concat(&parts, 7).reshape(&[shape[0], shape[1 + i], shape[3 + i] * parts.len()])
        };
        [list(|tap| tap.index), list(|tap| tap.weight)]
    });
    let rows = rows + axes[0][0].index.reshape(&[shape[0], Dim::ONE, Dim::ONE]) * x.dim(2);
    let sums = merge(x.channels_last(), 0..2).blend(op, [rows, row_weights], columns);
    sums.transpose(&[3, 0, 1, 2]).unsqueeze(0).unsqueeze(5).unsqueeze(6)
}

fn roi_align<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let x = node.float_input(0)?;
    let ([batch, ..], [count]) = (node.sizes_of::<4>("X", x)?, node.sizes_of("batch_indices", node.input(2)?)?);
    let op = node.choice("mode", &[("avg", Binary::Add), ("max", Binary::Max)])?;
    let centred = node.opset >= 16
        && node.choice("coordinate_transformation_mode", &[("half_pixel", true), ("output_half_pixel", false)])?;
    let bins = [node.positive("output_height", Some(1))?, node.positive("output_width", Some(1))?].map(Dim::from);
    let ratio = node.attribute("sampling_ratio", 0i64)?;
    let corners = node.shaped("rois", node.float_input(1)?, &[count, 4.into()])?.widen()
        * node.attribute("spatial_scale", 1.0)?;
    let corners = if centred { corners - 0.5 } else { corners };

    // Values are laid out as [1, channels, region, bin row, bin column, sample row, sample column].
    let per_region = |values: Expr<'g>| on_axis(values, 2, 7);
    let one = node.builder.scalar(corners.dtype(), 1.0);
    let mut axes = vec![vec![Tap { index: per_region(checked(node.input(2)?, batch)), weight: one }]];
    let (mut shape, mut samples) = (vec![count, bins[0], bins[1]], one);
    for (i, bins) in bins.into_iter().enumerate() {
        let (start, size) = (per_region(at(corners, 1, 1 - i)), x.dim(2 + i));
        let extent = per_region(at(corners, 1, 3 - i)) - start;
        let bin = if centred { extent } else { extent.max(1.0) } / bins;
        let grid = if ratio > 0 { one * ratio as f64 } else { bin.ceil().max(0.0) };
        let most = if ratio > 0 { ratio.into() } else { greatest_count(node, grid)? };
        let places = start + steps(one, bins, 3 + i) * bin + (steps(one, most, 5 + i) + 0.5) * bin / grid;
        let near = places.at_least(-1.0) & places.at_most(size);
        let taps = taps(places.max(0.0).min(size - 1), size, Some(Filter::Linear), Some(Border::Edge));
        let is_used =
            if ratio > 0 { node.builder.scalar(DType::Bool, 1.0) } else { steps(one, most, 5 + i).less(grid) };
        let weigh = |tap: Tap<'g>| Tap { weight: is_used.select(near.select(tap.weight, 0.0), -1.0), ..tap };
        axes.push(taps.into_iter().map(weigh).collect());
        samples = samples * grid;
        shape.push(most);
    }
    // Where the number of samples follows each region's size, most regions have far fewer than the largest.
    let pooled = if ratio <= 0 {
        blended(op, if x.dtype().widened() == one.dtype() { x } else { x.cast(one.dtype()) }, &axes, &shape)
    } else {
        sample(x.swap_axes(0, 1).unsqueeze(0), &axes, &shape, op)?.reduce(op, &[5, 6])
    };
    let y = samples.greater(0.0).select(if op == Binary::Add { pooled / samples } else { pooled }, 0.0);
    Ok(y.reshape(&[x.dim(1), count, bins[0], bins[1]]).swap_axes(0, 1).cast(x.dtype()))
}
