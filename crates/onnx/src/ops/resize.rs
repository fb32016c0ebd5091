//! Resizing, one axis at a time. Source positions are worked out in float64, so that exact ties stay exact.

use sardonyx_ir::{Binary, DType, Dim, Expr, Result, bail, ensure};

use super::Table;
use super::axes::{move_axis, on_axis, regroup};
use super::elementwise::as_float;
use super::shape::repeat;
use super::window::combine_taps;
use crate::node::Node;
use crate::node::Operator::One;

pub(super) const OPERATORS: Table = &[("", "Resize", One(resize)), ("", "Upsample", One(resize))];

/// How an output position maps to an input position.
#[derive(Clone, Copy, PartialEq)]
enum Mapping {
    HalfPixel,
    HalfPixelSymmetric,
    PytorchHalfPixel,
    AlignCorners,
    Asymmetric,
    HalfPixelForNearest,
    Crop,
}

#[derive(Clone, Copy, PartialEq)]
enum Rounding {
    TiesDown,
    TiesUp,
    Down,
    Up,
}

/// The weight of a neighbour, by its distance.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Filter {
    Linear,
    Cubic(f64),
}

impl Filter {
    /// The distance from which the weight is 0.
    pub fn radius(self) -> i64 {
        if self == Self::Linear { 1 } else { 2 }
    }

    pub fn weight(self, distance: Expr) -> Expr {
        let d = distance.abs();
        let Self::Cubic(a) = self else { return (1.0 - d).max(0.0) };
        let (near, far) = ((d * (a + 2.0) - (a + 3.0)) * d * d + 1.0, (((d - 5.0) * d + 8.0) * d - 4.0) * a);
        d.at_most(1.0).select(near, d.less(2.0).select(far, 0.0))
    }
}

/// What becomes of one axis. The scale is the fraction `grown / original`, in float64.
struct Stretch<'g> {
    axis: usize,
    size: Dim,
    grown: Expr<'g>,
    original: Expr<'g>,
    /// The scale, if it is known to be a whole number.
    times: Option<i64>,
}

impl Stretch<'_> {
    /// Whether the axis of `x` has a constant size before and after, and few enough positions to keep a table of.
    fn is_fixed(&self, x: Expr) -> bool {
        const MOST_POSITIONS: i64 = 1 << 14;
        [self.size, x.dim(self.axis)].iter().all(|size| size.as_constant().is_some_and(|size| size <= MOST_POSITIONS))
    }
}

struct Settings {
    mapping: Mapping,
    /// `None` for the nearest neighbour.
    filter: Option<Filter>,
    rounding: Rounding,
    antialias: bool,
    exclude_outside: bool,
    extrapolation: f64,
}

fn settings(node: &Node) -> Result<Settings> {
    use {Mapping::*, Rounding::*};
    let cubic = Filter::Cubic(node.attribute("cubic_coeff_a", -0.75)?);
    let linear = Some(Filter::Linear);
    let mappings = [
        ("half_pixel", HalfPixel),
        ("half_pixel_symmetric", HalfPixelSymmetric),
        ("pytorch_half_pixel", PytorchHalfPixel),
        ("align_corners", AlignCorners),
        ("asymmetric", Asymmetric),
        ("tf_half_pixel_for_nn", HalfPixelForNearest),
        ("tf_crop_and_resize", Crop),
    ];
    let roundings = [("round_prefer_floor", TiesDown), ("round_prefer_ceil", TiesUp), ("floor", Down), ("ceil", Up)];
    Ok(Settings {
        mapping: if node.opset < 11 { Asymmetric } else { node.choice("coordinate_transformation_mode", &mappings)? },
        filter: node
            .choice("mode", &[("nearest", None), ("linear", linear), ("bilinear", linear), ("cubic", Some(cubic))])?,
        rounding: if node.opset < 11 { Down } else { node.choice("nearest_mode", &roundings)? },
        antialias: node.attribute("antialias", false)?,
        exclude_outside: node.attribute("exclude_outside", false)?,
        extrapolation: node.attribute("extrapolation_value", 0.0)?,
    })
}

fn stretches<'g>(node: &Node<'g>, x: Expr<'g>) -> Result<Vec<Stretch<'g>>> {
    let axes = node.axes(&node.attribute("axes", Vec::from_iter(0..x.rank() as i64))?, x.rank())?;
    let policies = [("stretch", None), ("not_larger", Some(Binary::Min)), ("not_smaller", Some(Binary::Max))];
    let policy = node.choice("keep_aspect_ratio_policy", &policies)?;
    let given = |input: usize| node.optional(input).filter(|values| !values.node().is_empty());
    let exact = |size: Dim| node.builder.integer(DType::F64, size);
    let scales =
        match (node.optional_attribute::<Vec<f64>>("scales")?, given(if node.opset < 11 { 1 } else { 2 }), given(3)) {
            (Some(scales), None, None) => scales,
            (None, Some(scales), None) => node.floats(scales)?,
            (None, None, Some(sizes)) => {
                let sizes = node.counts(node.shaped("sizes", sizes, &[axes.len().into()])?)?;
                let stretch = |(&axis, size): (&usize, Dim)| {
                    let times = (1..=64).find(|&times| x.dim(axis) * times == size);
                    Stretch { axis, size, grown: exact(size), original: exact(x.dim(axis)), times }
                };
                let stretches: Vec<Stretch> = axes.iter().zip(sizes).map(stretch).collect();
                let Some(pick) = policy else { return Ok(stretches) };
                let scales: Vec<Expr> = stretches.iter().map(|stretch| stretch.grown / stretch.original).collect();
                let grown = super::elementwise::fold(pick, &scales);
                let keep_ratio = |&axis: &usize| {
                    let size = node.dim((grown * x.dim(axis) + 0.5).cast(DType::I64))?;
                    Ok(Stretch { axis, size, grown, original: exact(Dim::ONE), times: None })
                };
                return axes.iter().map(keep_ratio).collect();
            }
            _ => bail!(Input, "exactly one of scales and sizes must be given"),
        };
    let valid = scales.len() == axes.len() && scales.iter().all(|&scale| scale > 0.0 && scale < 1e6);
    ensure!(valid, Input, "the scales are {scales:?}, but must be {} numbers between 0 and a million", axes.len());
    let stretch = |(&axis, scale): (&usize, f64)| {
        let (grown, times) = (node.builder.scalar(DType::F64, scale), (scale.fract() == 0.0).then_some(scale as i64));
        // The product is rounded to float32, as the scale was: 10 times 0.7 is 7.
        let cut = || node.dim((grown * x.dim(axis)).cast(DType::F32).cast(DType::I64));
        let size = times.map_or_else(cut, |times| Ok(x.dim(axis) * times))?;
        Ok(Stretch { axis, size, grown, original: exact(Dim::ONE), times })
    };
    axes.iter().zip(scales).map(stretch).collect()
}

fn resize<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let (x, settings) = (node.input(0)?, settings(node)?);
    let stretches = stretches(node, x)?;
    let mut y = if settings.filter.is_some() { as_float(x) } else { x };
    let mut inside = node.builder.scalar(DType::Bool, 1.0);
    for (i, stretch) in stretches.iter().enumerate() {
        let (axis, last) = (stretch.axis, x.dim(stretch.axis) - 1);
        let mut region = None;
        if settings.mapping == Mapping::Crop {
            let roi = node.shaped("roi", node.input(1)?, &[(2 * stretches.len()).into()])?.cast(DType::F64);
            region = Some([roi.slice(0, i, 1), roi.slice(0, stretches.len() + i, 1)]);
        } else if let Some(times) = stretch.times.filter(|&times| times == 1 || settings.repeats()) {
            y = repeat(y, axis, times.into(), axis + 1);
            continue;
        }
        let places = source_positions(stretch, x.dim(axis), settings.mapping, region);
        if region.is_some() {
            inside = inside & on_axis(places.at_least(0.0) & places.at_most(last), axis, x.rank());
        }
        let is_fixed = region.is_none() && stretches.iter().all(|stretch| stretch.is_fixed(x));
        // A table that is the same in every run is worked out now, which saves its kernels.
        let table = |table: Expr<'g>| {
            if is_fixed { node.tensor(table).map(|known| node.builder.constant(known)) } else { Ok(table) }
        };
        y = match settings.filter {
            Some(filter) => {
                let [neighbours, weights] = taps(node, stretch, last, places, filter, &settings)?;
                interpolate(y, axis, table(neighbours)?, table(weights.cast(y.dtype()))?)
            }
            None => y.take(axis, table(clamped(nearest(places, settings.rounding), last))?),
        };
    }
    y = inside.select(y, settings.extrapolation);
    Ok(match x.dtype().integer_range() {
        Some((least, most)) if y.dtype().is_float() => y.round().max(least as f64).min(most as f64),
        _ => y,
    }
    .cast(x.dtype()))
}

impl Settings {
    /// Whether a whole scale just repeats each element.
    fn repeats(&self) -> bool {
        use {Mapping::*, Rounding::*};
        self.filter.is_none()
            && matches!(
                (self.mapping, self.rounding),
                (Asymmetric, Down) | (HalfPixel | PytorchHalfPixel, TiesDown | TiesUp)
            )
    }
}

/// Where in an axis of `size` each output position lies. `region` is the start and end of a crop.
fn source_positions<'g>(stretch: &Stretch<'g>, size: Dim, mapping: Mapping, region: Option<[Expr<'g>; 2]>) -> Expr<'g> {
    let outputs = stretch.grown.builder.iota(stretch.size).cast(DType::F64);
    let shrink = |length: Expr<'g>| length * stretch.original / stretch.grown;
    let (length, is_single) = (stretch.grown * size / stretch.original, stretch.size == Dim::ONE);
    match (mapping, region) {
        (_, Some([start, end])) if is_single => (start + end) * 0.5 * (size - 1),
        (_, Some([start, end])) => start * (size - 1) + outputs * (end - start) * (size - 1) / (length - 1.0),
        (Mapping::AlignCorners | Mapping::PytorchHalfPixel, _) if is_single => outputs,
        (Mapping::AlignCorners, _) => outputs * (size - 1) / (length - 1.0),
        (Mapping::Asymmetric, _) => shrink(outputs),
        (Mapping::HalfPixelForNearest, _) => shrink(outputs + 0.5),
        (Mapping::HalfPixelSymmetric, _) => shrink(outputs + 0.5) - 0.5 + (length - stretch.size) / length * size * 0.5,
        _ => shrink(outputs + 0.5) - 0.5,
    }
}

fn nearest(places: Expr, rounding: Rounding) -> Expr {
    match rounding {
        Rounding::TiesDown => (places - 0.5).ceil(),
        Rounding::TiesUp => (places + 0.5).floor(),
        Rounding::Down => places.floor(),
        Rounding::Up => places.ceil(),
    }
}

/// Whole float64 positions as indices from 0 to `last`, in the narrowest type that holds them.
fn clamped(places: Expr, last: Dim) -> Expr {
    let is_narrow = places.builder.sizes().at_most(last, i32::MAX);
    places.max(0.0).min(last).cast(if is_narrow { DType::I32 } else { DType::I64 })
}

/// The neighbours of each of `places` on an axis that ends at `last`, and their weights. These tables are
/// `[taps, positions]`, so that neighbouring outputs read neighbouring entries.
fn taps<'g>(
    node: &Node<'g>,
    stretch: &Stretch<'g>,
    last: Dim,
    places: Expr<'g>,
    filter: Filter,
    settings: &Settings,
) -> Result<[Expr<'g>; 2]> {
    let is_widened = settings.antialias && stretch.size != Dim::ZERO;
    let narrowing = if is_widened { node.float(stretch.grown / stretch.original)?.min(1.0) } else { 1.0 };
    let radius = (filter.radius() as f64 / narrowing).ceil();
    let offsets = node.builder.iota((2.0 * radius) as i64).cast(DType::F64) - (radius - 1.0);
    let neighbours = places.floor() + offsets.unsqueeze(1);
    let mut weights = filter.weight((neighbours - places) * narrowing);
    if settings.exclude_outside {
        weights = (neighbours.at_least(0.0) & neighbours.at_most(last)).select(weights, 0.0);
    }
    if settings.exclude_outside || settings.antialias {
        weights = weights / weights.sum(&[0]);
    }
    Ok([clamped(neighbours, last), weights])
}

fn interpolate<'g>(x: Expr<'g>, axis: usize, neighbours: Expr<'g>, weights: Expr<'g>) -> Expr<'g> {
    combine_taps(Binary::Add, &[neighbours, weights].map(Expr::transposed), 1, &|taps| {
        let rank = taps[1].rank();
        let terms = x.take(axis, taps[0]) * regroup(taps[1], rank..rank, &vec![Dim::ONE; x.rank() - axis - 1]);
        if rank == 2 { move_axis(terms, axis + 1, x.rank()) } else { terms }
    })
}
