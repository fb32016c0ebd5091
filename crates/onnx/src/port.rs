//! The inputs and outputs of a graph, as the model declares them.
#![warn(missing_docs)]

use std::fmt;

use sardonyx_ir::{DType, Result, Tensor, bail, ensure};

use crate::attribute::element_type;
use crate::proto::{Dimension, ValueInfoProto};

/// An input or output.
#[derive(Debug, Clone, Default)]
pub struct Port {
    /// Its name in the graph.
    pub name: String,
    /// Whether it is a sequence of tensors, which the type and shape then describe.
    pub sequence: bool,
    /// Whether its type is an optional, which may be empty.
    pub optional: bool,
    /// The type of its elements, if the model states one.
    pub dtype: Option<DType>,
    /// Its axes, if the model states how many there are.
    pub shape: Option<Vec<Size>>,
    /// The initializer that stands in for an input that is not given.
    pub default: Option<Tensor>,
}

/// The declared size of an axis.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Size {
    /// The same in every run.
    Fixed(usize),
    /// Any size. Axes with the same name need not agree.
    Named(String),
    /// Any size, and no name.
    Unknown,
}

impl Port {
    pub(crate) fn new(proto: &ValueInfoProto) -> Result<Self> {
        let optional = proto.r#type.optional_type.as_ref().map(|optional| &optional.elem_type);
        let outer = optional.unwrap_or(&proto.r#type);
        let sequence = outer.sequence_type.as_ref().map(|sequence| &sequence.elem_type);
        let inner = sequence.unwrap_or(outer);
        let nested = inner.sequence_type.is_some() || inner.optional_type.is_some();
        if nested || inner.map_type.or(inner.opaque_type).or(inner.sparse_tensor_type).is_some() {
            bail!(Unsupported, "only dense tensors, sequences of them and optionals are supported");
        }
        let tensor = inner.tensor_type.as_ref();
        let code = tensor.map(|tensor| tensor.elem_type).filter(|&code| code != 0);
        let shape = tensor.and_then(|tensor| tensor.shape.as_ref());
        let (rank, most) = (shape.map_or(0, |shape| shape.dim.len()), Tensor::MAX_RANK);
        ensure!(rank <= most, Unsupported, "it has {rank} axes, but the limit is {most}");
        Ok(Self {
            name: proto.name.clone(),
            sequence: sequence.is_some(),
            optional: optional.is_some(),
            dtype: code.map(|code| element_type(code.into())).transpose()?,
            shape: shape.map(|shape| shape.dim.iter().map(Size::new).collect()),
            default: None,
        })
    }

    /// The declared shape with `guess` for each size that may vary, if the number of axes is known.
    pub fn guess_shape(&self, guess: usize) -> Option<Vec<usize>> {
        Some(self.shape.as_ref()?.iter().map(|size| if let Size::Fixed(size) = size { *size } else { guess }).collect())
    }

    /// Whether this is one tensor whose type and sizes are all declared.
    pub fn is_static(&self) -> bool {
        let fixed = self.shape.as_ref().is_some_and(|shape| shape.iter().all(|size| matches!(size, Size::Fixed(_))));
        fixed && self.dtype.is_some() && !self.sequence && !self.optional
    }

    /// Refuses a tensor of another type, or with other sizes than those that are fixed.
    pub(crate) fn check(&self, dtype: DType, shape: &[usize]) -> Result<()> {
        let (name, declared) = (&self.name, self.dtype.unwrap_or(dtype));
        ensure!(dtype == declared, Input, "input {name:?} is {dtype}, but the model takes {declared}");
        let Some(sizes) = self.shape.as_ref().filter(|_| !self.sequence) else { return Ok(()) };
        let fits = |(size, given): (&Size, &usize)| !matches!(size, Size::Fixed(size) if size != given);
        ensure!(
            sizes.len() == shape.len() && sizes.iter().zip(shape).all(fits),
            Input,
            "input {name:?} has the shape {shape:?}, but the model takes [{}]",
            sizes.iter().map(Size::to_string).collect::<Vec<_>>().join(", ")
        );
        Ok(())
    }
}

impl Size {
    fn new(proto: &Dimension) -> Self {
        match proto.dim_value.map(usize::try_from) {
            Some(Ok(size)) => Self::Fixed(size),
            _ if proto.dim_param.is_empty() => Self::Unknown,
            _ => Self::Named(proto.dim_param.clone()),
        }
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(size) => write!(f, "{size}"),
            Self::Named(name) => write!(f, "{}", name.escape_debug()),
            Self::Unknown => f.write_str("?"),
        }
    }
}
