//! Signal processing: spectra, windows and mel filters.

use std::f64::consts::TAU;

use sardonyx_ir::{DType, Dim, Expr, Result, ensure};

use super::Table;
use super::axes::{at, flip, move_axis};
use super::fourier::Complex;
use super::slice::resize_ends;
use crate::node::Node;
use crate::node::Operator::One;

pub(super) const OPERATORS: Table = &[
    ("", "BlackmanWindow", One(|node| cosine_window(node, [0.42, 0.5, 0.08]))),
    ("", "DFT", One(dft)),
    ("", "HammingWindow", One(|node| cosine_window(node, [25.0 / 46.0, 21.0 / 46.0, 0.0]))),
    ("", "HannWindow", One(|node| cosine_window(node, [0.5, 0.5, 0.0]))),
    ("", "MelWeightMatrix", One(mel_weights)),
    ("", "STFT", One(stft)),
];

/// Less than any relative rounding error.
const NOISE: f64 = f64::EPSILON / 4.0;

/// The numbers of `x`, whose last axis holds a real part and perhaps an imaginary one.
fn complex<'g>(node: &Node<'g>, x: Expr<'g>) -> Result<Complex<'g>> {
    let (last, x) = (x.rank() - 1, x.cast(DType::F64));
    let parts = node.sizes.fix(x.dim(last));
    ensure!(parts == 1 || parts == 2, Input, "the input's last size is {parts}, but must be 1 or 2");
    let real = at(x, last, 0);
    Ok(Complex {
        real,
        imaginary: if parts == 2 { at(x, last, 1) } else { node.builder.full(DType::F64, &real.shape(), 0.0) },
    })
}

/// The forward transform along the last axis.
///
/// The first and middle bin of a real signal are real, and a negative one lies on the branch cut of its phase. Unless
/// the length is a power of two, other engines leave rounding noise of either sign there. Ours is always positive, since
/// exports spell `atan2(y, x)` with `y > 0`, and so get the phase `+pi` that NumPy and PyTorch give such a bin.
fn spectrum<'g>(x: Complex<'g>, is_real: bool, length: i64) -> Complex<'g> {
    let y = x.transform(length);
    if !is_real {
        return y;
    }
    let noise = if length.count_ones() == 1 { y.real.builder.scalar(DType::F64, 0.0) } else { y.real.abs() * NOISE };
    let is_real_bin = (y.real.builder.iota(length) * 2.0 % Dim::from(length)).equal(0.0);
    Complex { imaginary: is_real_bin.select(noise, y.imaginary), ..y }
}

fn interleaved(x: Complex) -> Expr {
    let axis = x.real.rank();
    x.real.builder.concat(&[x.real.unsqueeze(axis), x.imaginary.unsqueeze(axis)], axis)
}

fn length(node: &Node, name: &str, value: Dim) -> Result<i64> {
    let value = node.sizes.fix(value);
    ensure!((1..1 << 30).contains(&value), Input, "{name} is {value}, but must be from 1 to 2^30");
    Ok(value)
}

fn dft<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let x = node.with_axes("the input", node.float_input(0)?, 2)?;
    let (inverse, onesided) = (node.attribute("inverse", false)?, node.attribute("onesided", false)?);
    let axis = if node.opset < 20 {
        node.attribute("axis", 1)?
    } else {
        node.optional(2).map_or(Ok(-2), |axis| node.int(axis))?
    };
    let (axis, last) = (node.axis(axis, x.rank())?, x.rank() - 2);
    ensure!(axis <= last, Input, "the last axis holds the parts of a complex number, and can't be transformed");
    let natural = if inverse && onesided { x.dim(axis) * 2 - 2 } else { x.dim(axis) };
    let count = length(node, "dft_length", node.optional(1).map_or(Ok(natural), |count| node.dim(count))?)?;
    let (half, zero) = (count / 2 + 1, node.builder.scalar(DType::F64, 0.0));
    let fit = |x: Complex<'g>, size: i64| {
        x.map(&|part| resize_ends(part, last, Dim::ZERO, Dim::from(size) - part.dim(last), zero))
    };
    let signal = complex(node, move_axis(x, axis, last))?;
    let y = match (inverse, onesided) {
        (false, _) => {
            let bins = spectrum(fit(signal, count), x.dim(last + 1) == Dim::ONE, count);
            interleaved(fit(bins, if onesided { half } else { count }))
        }
        (true, false) => interleaved(fit(signal, count).inverse_transform(count)),
        (true, true) => {
            let lower = fit(signal, half);
            let upper = lower.map(&|part| flip(part.slice(last, 1, count - half), last)).conjugate();
            let join = |a: Expr<'g>, b: Expr<'g>| node.builder.concat(&[a, b], last);
            let whole =
                Complex { real: join(lower.real, upper.real), imaginary: join(lower.imaginary, upper.imaginary) };
            whole.inverse_transform(count).real.unsqueeze(last + 1)
        }
    };
    Ok(move_axis(y, last, axis).cast(x.dtype()))
}

fn stft<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let x = node.float_input(0)?;
    let x = if x.rank() == 2 { x.unsqueeze(2) } else { x };
    let ([_, samples, _], step) =
        (node.sizes_of("the signal", x)?, length(node, "frame_step", node.dim(node.input(1)?)?)?);
    let natural = node.optional(2).map_or(samples, Expr::count);
    let size = length(node, "frame_length", node.optional(3).map_or(Ok(natural), |size| node.dim(size))?)?;
    ensure!(
        node.sizes.at_most(size, samples),
        Input,
        "a frame has {size} samples, but the signal only {}",
        node.sizes.hint(samples)
    );
    let window = node.optional_shaped("the window", 2, &[size.into()])?;
    let frames = x.sliding(1, (samples - size).div_floor(step) + 1, step, size.into(), 1).cast(DType::F64);
    let frames = complex(node, window.map_or(frames, |window| frames * window.cast(DType::F64)).transposed())?;
    let bins = if node.attribute("onesided", true)? { size / 2 + 1 } else { size };
    Ok(interleaved(spectrum(frames, x.dim(2) == Dim::ONE, size)).slice(2, 0, bins).cast(x.dtype()))
}

fn cosine_window<'g>(node: &Node<'g>, [constant, first, second]: [f64; 3]) -> Result<Expr<'g>> {
    let size = node.counts(node.single(node.input(0)?)?)?[0];
    let period = if node.attribute("periodic", true)? { size } else { size - 1 };
    let angle = node.builder.iota(size).cast(DType::F64) * TAU / period;
    Ok((constant - angle.cos() * first + (angle * 2.0).cos() * second)
        .cast(node.attribute("output_datatype", DType::F32)?))
}

fn mel_weights<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let number = |input: usize| Ok::<_, sardonyx_ir::Error>(node.single(node.input(input)?)?.cast(DType::F64));
    let count = |input: usize| node.counts(node.single(node.input(input)?)?).map(|counts| counts[0]);
    let (filters, points, rate) = (count(0)?, count(1)?, number(2)?);
    // The mel scale is a multiple of this logarithm, and the multiple cancels.
    let [low, high] = [number(3)?, number(4)?].map(|hertz| (hertz / 700.0).log1p());
    let mels = node.builder.iota(filters + 2).cast(DType::F64) * ((high - low) / (filters + 2)) + low;
    let edges = (mels.expm1() * 700.0 * (points + 1) / rate).floor();
    let [left, centre, right] = [0, 1, 2].map(|start| edges.slice(0, start, filters));
    let bins = node.builder.iota(points.div_floor(2) + 1).cast(DType::F64).unsqueeze(1);
    let slope = bins.less(centre).select((bins - left) / (centre - left), (right - bins) / (right - centre));
    Ok((!bins.equal(centre)).select(slope.max(0.0), 1.0).cast(node.attribute("output_datatype", DType::F32)?))
}
