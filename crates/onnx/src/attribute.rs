//! The attributes of a node, and the Rust types that operators read them as.

use sardonyx_ir::{DType, Error, Result, Tensor};

/// The value of an attribute.
#[derive(Debug, Clone)]
pub(crate) enum Attribute {
    Int(i64),
    Float(f32),
    Text(String),
    Tensor(Tensor),
    Ints(Vec<i64>),
    Floats(Vec<f32>),
    Texts(Vec<String>),
    /// A kind that no operator reads, such as a type.
    Other,
}

impl Attribute {
    /// The value as a `T`, or an error that calls the attribute `name`.
    pub fn read<'a, T: FromAttribute<'a>>(&'a self, name: &str) -> Result<T> {
        T::convert(self).ok_or_else(|| Error::Model(format!("the attribute {name:?} must be {}", T::KIND)))?
    }
}

/// A type that an attribute can be read as.
pub(crate) trait FromAttribute<'a>: Sized {
    /// What the attribute must be, for messages.
    const KIND: &'static str;

    /// `None` if the attribute is of another kind.
    fn convert(attribute: &'a Attribute) -> Option<Result<Self>>;
}

macro_rules! conversions {
    ($($type:ty, $kind:literal, $variant:ident($value:pat) => $converted:expr;)*) => { $(
        impl<'a> FromAttribute<'a> for $type {
            const KIND: &'static str = $kind;

            fn convert(attribute: &'a Attribute) -> Option<Result<Self>> {
                if let Attribute::$variant($value) = attribute { Some($converted) } else { None }
            }
        }
    )* };
}

conversions! {
    i64, "an integer", Int(value) => Ok(*value);
    bool, "0 or 1", Int(value @ (0 | 1)) => Ok(*value == 1);
    DType, "an integer", Int(code) => element_type(*code);
    f64, "a float", Float(value) => Ok(f64::from(*value));
    &'a str, "a string", Text(text) => Ok(text);
    Tensor, "a tensor", Tensor(tensor) => Ok(tensor.clone());
    Vec<i64>, "a list of integers", Ints(values) => Ok(values.clone());
    Vec<f64>, "a list of floats", Floats(values) => Ok(values.iter().copied().map(f64::from).collect());
    Vec<&'a str>, "a list of strings", Texts(texts) => Ok(texts.iter().map(String::as_str).collect());
}

/// The type with this number in `TensorProto.DataType`, or an error that names it.
pub(crate) fn element_type(code: i64) -> Result<DType> {
    i32::try_from(code).ok().and_then(DType::from_onnx_code).ok_or_else(|| {
        let name = match code {
            8 => "string",
            14 => "complex64",
            15 => "complex128",
            ..=0 => return Error::Model(format!("{code} is not an element type")),
            _ => return Error::Unsupported(format!("the element type number {code} is not supported")),
        };
        Error::Unsupported(format!("the element type {name} is not supported"))
    })
}
