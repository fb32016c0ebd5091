//! Products and look-ups with weights that are quantized in blocks.

use sardonyx_ir::{DType, Dim, Expr, Op, Result, Tensor, Weights, bail, ensure};

use super::axes::{flat, flip, merge, on_axis, regroup};
use super::elementwise::plus;
use super::quantize::{dequantize, per_block};
use super::{MICROSOFT, Table};
use crate::node::Node;
use crate::node::Operator::One;

pub(super) const OPERATORS: Table = &[
    (MICROSOFT, "GatherBlockQuantized", One(gather_block_quantized)),
    (MICROSOFT, "MatMulBnb4", One(matmul_bnb4)),
    (MICROSOFT, "MatMulNBits", One(matmul_n_bits)),
];

fn matmul_n_bits<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    node.ignore(&["accuracy_level"]);
    node.only("weight_prepacked", 0)?;
    ensure!(node.optional(4).is_none(), Unsupported, "the input g_idx is not supported");
    let (x, narrow, block) =
        (node.with_axes("A", node.float_input(0)?, 1)?, narrow_type(node)?, block_size(node, None)?);
    let (k, n) = (Dim::from(node.positive("K", None)?), Dim::from(node.positive("N", None)?));
    let (blocks, per_byte) = (k.div_ceil(block), 8 / narrow.bits());
    let rows = |name: &str, x: Expr<'g>, columns: Dim, dtype: DType| {
        ensure!(x.dtype() == dtype, Model, "{name} holds {}, but must hold {dtype}", x.dtype());
        let (given, wanted) = (node.show(&x.shape()), node.show(&[n, columns]));
        ensure!(node.sizes.equal(x.count(), n * columns), Input, "{name} is {given}, but must fill {wanted}");
        Ok(x.reshape(&[n, columns]))
    };
    let values = unpack(rows("B", node.input(1)?, (blocks * block).div_floor(per_byte), DType::U8)?, narrow)?;
    let scales = rows("scales", node.input(2)?, blocks, x.dtype())?;
    let zeros = match node.optional(3) {
        None => middle(node, narrow).broadcast_to(&[n, blocks]),
        Some(zeros) if zeros.dtype().is_float() => rows("zero_points", zeros, blocks, x.dtype())?,
        Some(zeros) => unpack(rows("zero_points", zeros, blocks.div_ceil(per_byte), DType::U8)?, narrow)?,
    };
    let weights = Weights { values, blocks: Some([scales, zeros.slice(1, 0, blocks)]) }.dequantized();
    Ok(plus(x.matmul(weights.slice(1, 0, k).transposed()), node.optional_shaped("the bias", 5, &[n])?))
}

/// What each code stands for in the two formats of bitsandbytes, as a share of its block's greatest magnitude.
#[rustfmt::skip]
const BNB4_VALUES: [[f32; 16]; 2] = [
    [
        0.0, 1.0 / 192.0, 2.0 / 3.0, 1.0, 1.0 / 3.0, 0.5, 1.0 / 6.0, 0.25,
        -0.0, -1.0 / 192.0, -2.0 / 3.0, -1.0, -1.0 / 3.0, -0.5, -1.0 / 6.0, -0.25,
    ],
    [
        -1.0, -0.696_192_8, -0.525_073_05, -0.394_917_5, -0.284_441_38, -0.184_773_43, -0.091_050_036, 0.0,
        0.079_580_3, 0.160_930_2, 0.246_112_3, 0.337_915_24, 0.440_709_83, 0.562_617, 0.722_956_84, 1.0,
    ],
];

fn matmul_bnb4<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    node.ignore(&["training_mode"]);
    let (x, bytes, block) = (node.with_axes("A", node.float_input(0)?, 1)?, node.input(1)?, block_size(node, None)?);
    let (k, n) = (Dim::from(node.positive("K", None)?), Dim::from(node.positive("N", None)?));
    let format: i64 = node.required_attribute("quant_type")?;
    let Some(values) = BNB4_VALUES.get(format as usize) else {
        bail!(Model, "quant_type is {format}, but must be 0 (FP4) or 1 (NF4)")
    };
    ensure!(bytes.dtype() == DType::U8, Model, "B holds {}, but must hold uint8", bytes.dtype());
    let bytes = node.shaped("B", flat(bytes), &[(n * k).div_ceil(2)])?;
    let scales = node.shaped("absmax", flat(node.float_input(2)?), &[(n * k).div_ceil(block)])?;

    // The first code of a byte is its upper half.
    let codes = flat(flip(unpack(bytes.unsqueeze(1), DType::U4)?, 1)).slice(0, 0, n * k).cast(DType::I32);
    let shares = node.builder.constant(Tensor::new(&[16], values.to_vec())?).take(0, codes);
    let weights = (shares * per_block(scales, 0, block.into(), n * k).cast(DType::F32)).cast(x.dtype());
    let weights = weights.reshape(&[n, k]);
    Ok(x.matmul(if node.attribute("transB", true)? { weights.transposed() } else { weights }))
}

fn gather_block_quantized<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let (data, indices, scales) = (node.input(0)?, node.index_input(1)?, node.float_input(2)?);
    let gathered = node.axis(node.attribute("gather_axis", 0)?, data.rank())?;
    let quantized = node.axis(node.attribute("quantize_axis", 1)?, data.rank())?;
    let (narrow, block) = (narrow_type(node)?, Dim::from(block_size(node, Some(128))?));
    let zeros = node.optional(3);
    ensure!(zeros.is_none_or(|zeros| zeros.dtype() == data.dtype()), Model, "zero_points must have the data's type");
    let (data, zeros) = match data.dtype() {
        DType::U8 => (unpack(data, narrow)?, zeros.map_or(Ok(middle(node, narrow)), |zeros| unpack(zeros, narrow))?),
        DType::U4 | DType::I4 => (data, zeros.unwrap_or_else(|| node.builder.scalar(DType::U8, 0.0))),
        other => bail!(Unsupported, "the data holds {other}, but must hold uint8, uint4 or int4"),
    };
    let (mut shape, last) = (data.shape(), data.rank() - 1);
    shape[quantized] = shape[quantized].div_ceil(block);
    let scales = node.shaped("scales", scales, &shape)?;
    let zeros = match node.optional(3) {
        None => zeros.broadcast_to(&shape),
        // Each row of packed zero points fills whole bytes.
        Some(_) => {
            let zeros = node.with_axes("zero_points", zeros, data.rank())?;
            let is_padded =
                node.sizes.equal(zeros.dim(last), shape[last].div_ceil(8 / narrow.bits()) * (8 / narrow.bits()));
            node.shaped("zero_points", if is_padded { zeros.slice(last, 0, shape[last]) } else { zeros }, &shape)?
        }
    };

    // An index out of range gives zeros.
    let (size, places) = (data.dim(gathered), indices.reshape(&[indices.count()]));
    let is_inside = places.at_least(-size) & places.less(size);
    let places = is_inside.select(places, 0.0);
    let take = |x: Expr<'g>| x.take(gathered, places);
    let spread = |x: Expr<'g>| match gathered == quantized {
        true => take(per_block(x, quantized, block, size)),
        false => per_block(take(x), quantized, block, data.dim(quantized)),
    };
    let rows = dequantize(take(data), spread(scales), Some(spread(zeros))).cast(scales.dtype());
    let rows = on_axis(is_inside, gathered, rows.rank()).select(rows, 0.0);
    Ok(regroup(rows, gathered..gathered + 1, &indices.shape()))
}

fn narrow_type(node: &Node) -> Result<DType> {
    Ok(match node.attribute::<i64>("bits", 4)? {
        2 => DType::U2,
        4 => DType::U4,
        8 => DType::U8,
        bits => bail!(Unsupported, "bits is {bits}, but must be 2, 4 or 8"),
    })
}

fn block_size(node: &Node, default: Option<i64>) -> Result<i64> {
    let size = node.positive("block_size", default)?;
    ensure!(size >= 16 && size.count_ones() == 1, Model, "block_size is {size}, but must be a power of two from 16");
    Ok(size)
}

/// The zero point that leaves as many values below it as from it on.
fn middle<'g>(node: &Node<'g>, narrow: DType) -> Expr<'g> {
    node.builder.scalar(DType::U8, f64::from(1 << (narrow.bits() - 1)))
}

/// The narrow integers along the last axis of `bytes`. A constant keeps its memory, which all its users share.
fn unpack(bytes: Expr<'_>, narrow: DType) -> Result<Expr<'_>> {
    let (builder, rank, per_byte) = (bytes.builder, bytes.rank(), 8 / narrow.bits());
    ensure!(rank > 0, Input, "packed integers must have an axis");
    let shape = [bytes.shape(), vec![per_byte.into()]].concat();
    let elements = match &bytes.before_reshapes().node().op {
        Op::Constant(tensor) => {
            builder.constant(tensor.reinterpret(narrow, &[tensor.count() * per_byte])?).reshape(&shape)
        }
        _ => {
            let shifts = (builder.iota(per_byte) * narrow.bits() as f64).cast(DType::U8);
            (bytes.unsqueeze(rank) >> shifts) & f64::from((1 << narrow.bits()) - 1)
        }
    };
    Ok(merge(elements, rank - 1..rank + 1))
}
