//! Turns products and convolutions of 8-bit operands into int8 convolutions with exact sums.
//!
//! The operands arrive widened, less their zero points, and perhaps times their scales. Over `terms` products,
//! `Σ (x - a)(w - b) = Σ x w - a Σ (w - b) - b Σ x`, so the bytes are multiplied as they are and the rest follows.

use sardonyx_ir::{Binary, Conv, DType, Dim, Expr, Graph, Op, Result, Slide};

use super::{has_kernel, is_direct};
use crate::Folder;
use crate::fold::{constant_bytes, is_constant};

/// The largest product of two bytes less their zero points.
const MOST_PRODUCT: i64 = 255 * 255;

/// How many such products an int32 holds, and a float32 exactly.
const MOST_TERMS: i64 = (1 << 31) / MOST_PRODUCT;
const MOST_FLOAT_TERMS: i64 = 256;

/// An integer product in floats is cut into at most this many, each short enough to be exact.
const MOST_PIECES: i64 = 32;

/// The value `(bytes - zero) * scale`. All three have its shape.
#[derive(Clone, Copy)]
struct Quantized<'g> {
    bytes: Expr<'g>,
    /// As int32.
    zero: Option<Expr<'g>>,
    scale: Option<Expr<'g>>,
}

impl<'g> Quantized<'g> {
    fn of(value: Expr<'g>) -> Option<Self> {
        Some(Self::computed(value.before_views())?.map(|part| part.viewed_as(value)))
    }

    fn computed(value: Expr<'g>) -> Option<Self> {
        let scaled = value.node().op == Op::Binary(Binary::Mul) && value.dtype() == DType::F32;
        let (value, scale) = if scaled { (value.operand(0), Some(value.operand(1))) } else { (value, None) };
        let centred = value.node().op == Op::Binary(Binary::Sub);
        let (value, zero) = if centred { (value.operand(0), Some(value.operand(1))) } else { (value, None) };
        let bytes = widened_bytes(value)?;
        zero.is_none_or(|zero| holds_bytes(zero, bytes.dtype())).then(|| Self {
            bytes,
            zero: zero.map(|zero| zero.cast(DType::I32)),
            scale,
        })
    }

    fn map(self, change: impl Fn(Expr<'g>) -> Expr<'g>) -> Self {
        Self { bytes: change(self.bytes), zero: self.zero.map(&change), scale: self.scale.map(&change) }
    }

    /// With one zero point and scale for each position on the first axis, if they vary along no other.
    fn per_slice(self) -> Option<Self> {
        let first = |part: Option<Expr<'g>>| {
            let Some(part) = part else { return Some(None) };
            let is_even = (1..part.rank()).all(|axis| part.dim(axis) == Dim::ONE || part.repeats_along(axis));
            is_even.then(|| Some((1..part.rank()).fold(part, |part, axis| part.slice(axis, 0, 1))))
        };
        Some(Self { zero: first(self.zero)?, scale: first(self.scale)?, ..self })
    }

    /// With one zero point and scale, if they vary along no axis.
    fn per_tensor(self) -> Option<Self> {
        let only = |part: Option<Expr<'g>>| {
            let Some(part) = part else { return Some(None) };
            let first = (0..part.rank()).fold(part, |part, axis| part.slice(axis, 0, 1));
            (part.before_views().count() == Dim::ONE).then(|| Some(first.reshape(&[])))
        };
        Some(Self { zero: only(self.zero)?, scale: only(self.scale)?, ..self })
    }

    /// `bytes - zero` as float16 or float32, which hold it exactly. With one zero point, that is done where the bytes are made.
    fn centred(self, dtype: DType) -> Expr<'g> {
        let centred = |bytes: Expr<'g>, zero: Option<Expr<'g>>| {
            zero.map_or(bytes, |zero| bytes.cast(DType::F32) - zero.cast(DType::F32)).cast(dtype)
        };
        match self.per_tensor() {
            Some(even) => centred(self.bytes.before_views(), even.zero).viewed_as(self.bytes),
            None => centred(self.bytes, self.zero),
        }
    }

    /// The same value with bytes of the other signedness.
    fn recoded(self, dtype: DType) -> Self {
        if self.bytes.dtype() == dtype {
            return self;
        }
        let (builder, shift) = (self.bytes.builder, if dtype == DType::I8 { -128.0 } else { 128.0 });
        let zero = self.zero.map_or(builder.scalar(DType::I32, shift), |zero| zero + shift);
        Self { bytes: (self.bytes.bitcast(DType::U8) ^ 128.0).bitcast(dtype), zero: Some(zero), ..self }
    }

    /// With a constant zero point worked out, and dropped if it is 0.
    fn with_settled_zero(self, folder: &Folder) -> Result<Self> {
        let Some(zero) = self.zero else { return Ok(self) };
        let is_even = zero.rank() > 0 && zero.repeats_along(0);
        let zero = settled(if is_even { zero.slice(0, 0, 1) } else { zero }, folder)?;
        Ok(Self { zero: (!is_constant_where(zero, |zero| zero == 0.0)).then_some(zero), ..self })
    }
}

fn widened_bytes(value: Expr) -> Option<Expr> {
    let is_cast = value.node().op == Op::Cast && matches!(value.dtype(), DType::I32 | DType::F32);
    is_cast.then(|| value.operand(0)).filter(|bytes| matches!(bytes.dtype(), DType::U8 | DType::I8))
}

/// Whether every element of `value` is a number that a byte of this type can hold.
fn holds_bytes(value: Expr, dtype: DType) -> bool {
    let (value, least) = (value.before_views(), if dtype == DType::I8 { -128.0 } else { 0.0 });
    widened_bytes(value).is_some_and(|bytes| bytes.dtype() == dtype)
        || is_constant_where(value, |x| x.fract() == 0.0 && (least..least + 256.0).contains(&x))
}

fn is_constant_where(value: Expr, holds: impl Fn(f64) -> bool) -> bool {
    matches!(&value.node().op, Op::Constant(tensor) if tensor.floats().into_iter().all(holds))
}

/// `value` as a constant, if no input affects it.
fn settled<'g>(value: Expr<'g>, folder: &Folder) -> Result<Expr<'g>> {
    let is_stored = matches!(value.node().op, Op::Constant(_));
    if !is_stored && is_constant(value) { folder.settle(value) } else { Ok(value) }
}

pub(crate) fn recognize(graph: &Graph, folder: &Folder) -> Result<Graph> {
    if !graph.nodes.iter().any(|node| matches!(node.dtype, DType::U8 | DType::I8)) {
        return Ok(graph.clone());
    }
    let constant = constant_bytes(graph);
    graph.rewrite(|_, value, new| {
        let node = &graph[value];
        let (&[a, b], dtype) = (&node.operands(new)[..], node.dtype) else { return Ok(None) };
        let on_gpu = |conv: &Conv, weights| {
            let suits = |[x, weights]: &[Quantized; 2]| has_kernel(conv, x.bytes, weights.bytes, &node.shape);
            let Some(operands) = in_bytes(a, weights).filter(suits) else { return Ok(None) };
            convolve(conv.clone(), operands, &|conv, x, weights| Ok(conv.apply(x, weights)), dtype, folder).map(Some)
        };
        let batched = || (node.columns() != Dim::ONE && constant[value.0].is_none()).then(|| in_halves(a, b)).flatten();
        Ok(match &node.op {
            Op::Conv(conv) if conv.groups == Dim::ONE && !is_direct(conv, DType::F32, &b.shape()) => on_gpu(conv, b)?,
            Op::Conv(conv) if dtype == DType::I32 => in_floats(conv, a, b),
            Op::MatMul if node.shape.len() == 2 => on_gpu(&Conv::PRODUCT, b.transposed())?.or_else(batched),
            Op::MatMul => batched(),
            _ => None,
        })
    })
}

/// The operands of a convolution as bytes, if they are quantized and an int32 can stand for its sums.
fn in_bytes<'g>(x: Expr<'g>, weights: Expr<'g>) -> Option<[Quantized<'g>; 2]> {
    let operands = [Quantized::of(x)?.per_slice()?, Quantized::of(weights)?.per_slice()?];
    (x.dtype() == DType::I32 || x.builder.sizes().at_most(Dim::product(&weights.shape()[1..]), MOST_TERMS))
        .then_some(operands)
}

/// A convolution of quantized operands, for a kernel that takes only unsigned by signed bytes.
pub(crate) fn with_unsigned_input<'g>(
    conv: &Conv,
    [x, weights]: [Expr<'g>; 2],
    kernel: Kernel<'_, 'g>,
    folder: &Folder,
) -> Result<Option<Expr<'g>>> {
    let Some([input, weights]) = in_bytes(x, weights) else { return Ok(None) };
    convolve(conv.clone(), [input.recoded(DType::U8), weights], kernel, x.dtype(), folder).map(Some)
}

/// Whether the operands of a convolution are quantized, and its sums short enough to be exact in float32.
pub(crate) fn is_exact_in_floats(x: Expr, weights: Expr) -> bool {
    Dim::product(&weights.shape()[1..]).as_constant().is_some_and(|terms| terms <= MOST_FLOAT_TERMS)
        && Quantized::of(x).is_some()
        && Quantized::of(weights).is_some()
}

/// A product that has no int8 kernel, such as those of attention, on float16 tensor cores.
fn in_halves<'g>(a: Expr<'g>, b: Expr<'g>) -> Option<Expr<'g>> {
    let (dtype, sizes, last) = (a.dtype(), a.builder.sizes(), a.rank() - 1);
    let (a, b, terms) = (Quantized::of(a)?, Quantized::of(b)?, a.dim(last));
    let scale = |operand: Quantized<'g>| Some(Quantized { zero: None, ..operand }.per_tensor()?.scale);
    let scale = [scale(a)?, scale(b)?].into_iter().flatten().reduce(|a, b| a * b);
    let sums = |start: i64, count: Dim| {
        let (a, b) =
            (a.centred(DType::F16).slice(last, start, count), b.centred(DType::F16).slice(last - 1, start, count));
        // As a batch, it is left alone by the rewrites of products by weights.
        let shape = [&[Dim::ONE], &a.shape()[..last], &[b.dim(last)]].concat();
        a.builder.add(Op::MatMul, &[a.unsqueeze(0), b.unsqueeze(0)], DType::F32, &shape).squeeze(0)
    };
    if dtype == DType::F32 {
        return Some(scale.into_iter().fold(sums(0, terms), |sums, scale| sums * scale));
    }
    let pieces = (1..=MOST_PIECES).find(|pieces| sizes.at_most(terms, pieces * MOST_FLOAT_TERMS))?;
    let piece = |number: i64| {
        let start = number * MOST_FLOAT_TERMS;
        sums(start, if number + 1 < pieces { MOST_FLOAT_TERMS.into() } else { terms - start }).cast(DType::I32)
    };
    (0..pieces).map(piece).reduce(|sum, piece| sum + piece)
}

/// An integer convolution through the direct kernel, if its sums are short enough to be exact in float32.
fn in_floats<'g>(conv: &Conv, x: Expr<'g>, weights: Expr<'g>) -> Option<Expr<'g>> {
    let suits = is_direct(conv, DType::F32, &weights.shape()) && is_exact_in_floats(x, weights);
    suits.then(|| conv.clone().apply(x.cast(DType::F32), weights.cast(DType::F32)).cast(DType::I32))
}

/// Convolves bytes with signed bytes.
type Kernel<'a, 'g> = &'a dyn Fn(Conv, Expr<'g>, Expr<'g>) -> Result<Expr<'g>>;

fn convolve<'g>(
    mut conv: Conv,
    [x, weights]: [Quantized<'g>; 2],
    kernel: Kernel<'_, 'g>,
    to: DType,
    folder: &Folder,
) -> Result<Expr<'g>> {
    let (mut x, weights) = (x.with_settled_zero(folder)?, weights.recoded(DType::I8).with_settled_zero(folder)?);
    let is_padded = conv.slides.iter().any(|slide| (slide.before, slide.after) != (Dim::ZERO, Dim::ZERO));
    if is_padded && x.zero.is_some_and(|zero| zero.as_scalar() == Some(-128.0)) {
        x = x.recoded(DType::U8).with_settled_zero(folder)?;
    }
    // The kernels pad with bytes of 0, which stand for another number here.
    if let Some(zero) = x.zero {
        for (slide, axis) in conv.slides.iter_mut().zip(1..) {
            x.bytes = x.bytes.pad(axis, slide.before, slide.after, zero.cast(x.bytes.dtype()));
            *slide = Slide { before: Dim::ZERO, after: Dim::ZERO, ..*slide };
        }
    }
    let (bytes, builder) = (settled(weights.bytes, folder)?, x.bytes.builder);
    let per_filter = |part: Expr<'g>| part.reshape(&[part.count()]);
    let mut sums = kernel(conv.clone(), x.bytes, bytes)?;
    if let Some(zero) = x.zero {
        let centred = weights.zero.map_or(bytes.cast(DType::I32), |zero| bytes.cast(DType::I32) - zero);
        sums = sums - zero * settled(per_filter(centred.sum(&Vec::from_iter(1..bytes.rank()))), folder)?;
    }
    if let Some(zero) = weights.zero {
        let ones = builder.full(DType::I8, &[&[Dim::ONE], &bytes.shape()[1..]].concat(), 1.0);
        sums = sums - per_filter(zero) * kernel(conv, x.bytes, ones)?;
    }
    let scale = [x.scale, weights.scale.map(per_filter)].into_iter().flatten().reduce(|a, b| a * b);
    Ok(scale.map_or(sums.cast(to), |scale| sums.cast(to) * scale))
}
