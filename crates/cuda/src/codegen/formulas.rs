//! How types, numbers and elementwise operations are spelled in `kernels/math.cuh` and `kernels/convert.cuh`.

use sardonyx_ir::{Binary, DType, Op, Tensor, Unary};

/// The C++ type of an element in memory, or of a byte of packed elements.
pub(crate) fn stored_type(dtype: DType) -> String {
    match dtype {
        DType::BF16 => "bf16".into(),
        _ if dtype == DType::Bool || dtype.bits() < 8 => "u8".into(),
        _ if dtype.is_float() => format!("f{}", dtype.bits()),
        _ => computed_type(dtype),
    }
}

/// The C++ type of an element in a register.
pub(crate) fn computed_type(dtype: DType) -> String {
    match dtype {
        DType::Bool => "bool".into(),
        _ if dtype.is_float() => format!("f{}", dtype.widened().bits()),
        _ => format!("{}{}", if dtype.is_signed() { 'i' } else { 'u' }, dtype.bits().max(8)),
    }
}

/// The number of `dtype`'s computed type that is nearest to `value`.
pub(crate) fn literal(dtype: DType, value: f64) -> String {
    match dtype.integer_range() {
        Some((least, most)) => integer_literal(dtype, (value as i128).clamp(least, most) as i64),
        None if dtype == DType::F64 && value.is_finite() => format!("{value:e}"),
        None if dtype == DType::F64 => format!("bit_cast<f64>({:#x}ull)", value.to_bits()),
        None if (value as f32).is_finite() => format!("{:e}f", value as f32),
        None => format!("__uint_as_float({:#x})", (value as f32).to_bits()),
    }
}

fn integer_literal(dtype: DType, value: i64) -> String {
    format!("{}({value}ull)", computed_type(dtype))
}

/// The one element of a constant.
pub(super) fn element(tensor: &Tensor) -> String {
    match tensor.integers() {
        Some(values) => integer_literal(tensor.dtype(), values[0]),
        None => literal(tensor.dtype(), tensor.floats()[0]),
    }
}

/// A word for the operation in a kernel's name. Views have none.
pub(super) fn name_of(op: &Op) -> Option<String> {
    let name = match op {
        Op::Unary(op) => format!("{op:?}"),
        Op::Binary(op) => format!("{op:?}"),
        Op::Reduce(op) => format!("reduce{op:?}"),
        Op::Select | Op::Cast | Op::Iota => format!("{op:?}"),
        Op::Gather { .. } => "gather".into(),
        Op::Concat { .. } => "concat".into(),
        _ => return None,
    };
    Some(name.to_lowercase())
}

/// The C++ function of a unary or binary operation.
pub(crate) fn function(op: &Op) -> String {
    let is_keyword = matches!(op, Op::Unary(Unary::Not) | Op::Binary(Binary::And | Binary::Or | Binary::Xor));
    format!("op::{}{}", if is_keyword { "bit_" } else { "" }, name_of(op).unwrap_or_default())
}

/// A C++ lambda for `op`.
pub(crate) fn combiner(op: Binary) -> String {
    format!("[](auto a, auto b) {{ return {}(a, b); }}", function(&Op::Binary(op)))
}

/// A value of the computed type, brought to one that `dtype` itself has.
pub(super) fn narrowed(dtype: DType, value: &str) -> String {
    match dtype.bits() {
        _ if dtype != dtype.widened() => format!("round_to<{}>({value})", stored_type(dtype)),
        bits @ ..8 => format!("low_bits<{}, {bits}>({value})", computed_type(dtype)),
        _ => value.into(),
    }
}

/// A cast, short of the last step to a type narrower than its register, which is [`narrowed`].
pub(super) fn converted(from: DType, to: DType, value: &str) -> String {
    match computed_type(to) {
        same if same == computed_type(from) => value.into(),
        _ if to != to.widened() && from.bits() >= 32 => format!("sticky({value})"),
        other => format!("convert<{other}>({value})"),
    }
}
