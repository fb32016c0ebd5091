//! Random numbers. Each is a hash of its position, of the seed, and of a number that is new for every draw.

use std::f64::consts::PI;

use sardonyx_ir::{Binary, DType, Dim, Expr, Result, ensure};

use super::Table;
use super::axes::flat;
use super::ranking::position_of;
use crate::node::Node;
use crate::node::Operator::{Many, One};

pub(super) const OPERATORS: Table = &[
    ("", "Bernoulli", One(bernoulli)),
    ("", "Dropout", Many(dropout)),
    ("", "Multinomial", One(multinomial)),
    ("", "RandomNormal", One(|node| normal(node, stated(node)?))),
    ("", "RandomNormalLike", One(|node| normal(node, like(node)?))),
    ("", "RandomUniform", One(|node| uniform(node, stated(node)?))),
    ("", "RandomUniformLike", One(|node| uniform(node, like(node)?))),
];

fn word(like: Expr, bits: u64) -> Expr {
    like.builder.integer(DType::U64, bits as i64)
}

fn mix(z: Expr) -> Expr {
    let z = (z ^ (z >> 30.0)) * word(z, 0xbf58_476d_1ce4_e5b9);
    let z = (z ^ (z >> 27.0)) * word(z, 0x94d0_49bb_1331_11eb);
    z ^ (z >> 31.0)
}

/// The uint64 that this draw of the node starts from.
fn state<'g>(node: &Node<'g>, seed: Option<f64>) -> Expr<'g> {
    let draw = mix(node.draw_number());
    draw ^ word(draw, seed.unwrap_or(0.0).to_bits())
}

/// The uint64 random bits of a shape, by the SplitMix64 generator.
fn bits<'g>(state: Expr<'g>, shape: &[Dim]) -> Expr<'g> {
    let positions = state.builder.iota(Dim::product(shape)).cast(DType::U64);
    mix(mix(state) + positions * word(state, 0x9e37_79b9_7f4a_7c15)).reshape(shape)
}

/// Added to log-probabilities, this noise makes each the greatest with its probability.
pub(super) fn gumbel<'g>(state: Expr<'g>, shape: &[Dim], dtype: DType) -> Expr<'g> {
    -(-fraction(bits(state, shape), dtype).log()).log()
}

/// The top `digits` of `bits` as the middle of one of as many equal parts of `(0, 1)`: never 0 or 1.
fn fraction(bits: Expr, dtype: DType) -> Expr {
    let digits = if dtype == DType::F64 { f64::MANTISSA_DIGITS } else { f32::MANTISSA_DIGITS } as i32 - 1;
    let top = (bits >> f64::from(64 - digits)).cast(if digits < 32 { DType::U32 } else { DType::U64 });
    (top.cast(dtype.widened()) + 0.5) * 0.5f64.powi(digits)
}

fn fractions<'g>(node: &Node<'g>, shape: &[Dim], dtype: DType) -> Result<Expr<'g>> {
    Ok(fraction(bits(state(node, node.optional_attribute("seed")?), shape), dtype))
}

fn stated(node: &Node) -> Result<(Vec<Dim>, DType)> {
    let shape: Vec<Dim> = node.required_attribute::<Vec<i64>>("shape")?.into_iter().map(Dim::from).collect();
    node.check_counts(&shape)?;
    Ok((shape, float_type(node, DType::F32)?))
}

fn like(node: &Node) -> Result<(Vec<Dim>, DType)> {
    Ok((node.input(0)?.shape(), float_type(node, node.input(0)?.dtype())?))
}

fn float_type(node: &Node, default: DType) -> Result<DType> {
    let dtype = node.attribute("dtype", default)?;
    ensure!(dtype.is_float(), Model, "the result would be {dtype}, but must be a float type");
    Ok(dtype)
}

fn uniform<'g>(node: &Node<'g>, (shape, dtype): (Vec<Dim>, DType)) -> Result<Expr<'g>> {
    let (low, high): (f64, f64) = (node.attribute("low", 0.0)?, node.attribute("high", 1.0)?);
    Ok((fractions(node, &shape, dtype)? * (high - low) + low).cast(dtype))
}

/// Taylor's series, for at most a right angle. They take a third of the instructions of functions for any angle.
fn cosine_and_sine(angle: Expr) -> [Expr; 2] {
    let (square, terms) = (angle * angle, if angle.dtype() == DType::F64 { 11 } else { 7 });
    let series = |first: i32| {
        let coefficient = |term: i32| (-1f64).powi(term) / (1..=2 * term + first).map(f64::from).product::<f64>();
        (0..terms).rfold(angle.builder.scalar(angle.dtype(), 0.0), |rest, term| rest * square + coefficient(term))
    };
    [series(0), series(1) * angle]
}

/// The Box-Muller transform, which makes two neighbours at a time.
fn normal<'g>(node: &Node<'g>, (shape, dtype): (Vec<Dim>, DType)) -> Result<Expr<'g>> {
    let count = Dim::product(&shape);
    let first = bits(state(node, node.optional_attribute("seed")?), &[count.div_ceil(2), Dim::ONE]);
    let second = if dtype == DType::F64 { mix(first) } else { first << 32.0 };
    let (radius, half_angle) = ((fraction(first, dtype).log() * -2.0).sqrt(), (fraction(second, dtype) - 0.5) * PI);
    let [cosine, sine] = cosine_and_sine(half_angle);
    let pair = [radius * (cosine * cosine - sine * sine), radius * (cosine * sine * 2.0)];
    let standard = flat(node.builder.concat(&pair, 1)).slice(0, 0, count);
    Ok((standard.reshape(&shape) * node.attribute("scale", 1.0)? + node.attribute("mean", 0.0)?).cast(dtype))
}

fn bernoulli<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let chance = node.float_input(0)?;
    Ok(fractions(node, &chance.shape(), chance.dtype())?
        .less(chance.widen())
        .cast(node.attribute("dtype", chance.dtype())?))
}

/// The class whose log-probability is greatest once Gumbel noise is added.
fn multinomial<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let logs = node.float_input(0)?;
    let ([batch, classes], samples) = (node.sizes_of("the input", logs)?, node.positive("sample_size", Some(1))?);
    ensure!(classes != Dim::ZERO, Input, "there are no classes");
    let state = state(node, node.optional_attribute("seed")?);
    let noisy = logs.widen().unsqueeze(1) + gumbel(state, &[batch, samples.into(), classes], logs.dtype());
    Ok(position_of(noisy, Binary::Max, 2, false).squeeze(2).cast(node.attribute("dtype", DType::I32)?))
}

fn dropout<'g>(node: &Node<'g>) -> Result<Vec<Expr<'g>>> {
    node.ignore(&["ratio"]);
    let (x, seed) = (node.input(0)?, node.optional_attribute::<i64>("seed")?);
    if node.optional(2).map_or(Ok(0), |is_training| node.int(is_training))? == 0 {
        return Ok(vec![x, node.builder.full(if node.opset < 10 { x.dtype() } else { DType::Bool }, &x.shape(), 1.0)]);
    }
    let wide = node.float_input(0)?.widen();
    let ratio = node
        .optional(1)
        .map_or(Ok(node.builder.scalar(wide.dtype(), 0.5)), |ratio| node.single(ratio))?
        .cast(wide.dtype());
    let kept = fraction(bits(state(node, seed.map(|seed| seed as f64)), &x.shape()), x.dtype()).at_least(ratio);
    Ok(vec![(wide * kept.cast(wide.dtype()) / (1.0 - ratio)).cast(x.dtype()), kept])
}
