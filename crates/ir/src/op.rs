//! The operations of a graph, and what each one means on every back end.

use crate::index::Affine;
use crate::{Attention, Constant, Conv, DType, Dim, Projection, Recurrence, Step};

/// How many words of its mask [`Op::Compact`] has one running count for.
pub const COMPACT_BLOCK_WORDS: usize = 256;

/// The most positions that an [`Op::Sort`] keeps, unless it keeps all.
pub const MOST_LEADERS: i64 = 2048;

/// What a node computes. The node holds the result's type and shape.
///
/// Elementwise operands have the result's shape: a broadcast is a [`Op::Reindex`]. Floats narrower than 32 bits may be
/// computed and kept in float32; only a [`Op::Cast`] must round. Only views have no elements or read a value with none.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Op {
    /// The graph's input with this number.
    Input(usize),
    /// The tensor has the node's type, except that a [`crate::Builder::factor`] and the CPU's weights hold a half type
    /// in float32.
    Constant(Constant),
    /// A small integer or bool tensor whose elements follow from the input sizes.
    Sizes(Vec<Dim>),
    /// The int64 vector 0, 1, 2 and so on.
    Iota,

    Unary(Unary),
    Binary(Binary),
    /// `inputs[0] ? inputs[1] : inputs[2]`.
    Select,
    /// Rounds to the nearest float, ties to even. To bool it is `!= 0`. Integers wrap around. A float is cut toward 0,
    /// NaN becomes 0, and it saturates to the target's range, or to int32's and then wraps if the target is narrower.
    Cast,
    /// The same bits as another type of equal width. Below a byte, neither type is a signed integer.
    Bitcast,

    /// The same elements in the same row-major order.
    Reshape,
    /// Any transpose, broadcast, slice or sliding window: the source's coordinate on each of its axes.
    Reindex(Vec<Affine>),
    Concat {
        axis: usize,
    },
    /// `data[.., indices[i], ..]` for each position `i`. The int32 or int64 indices have the result's shape, which is
    /// the data's on the other axes. Negative ones count from the end; one out of range is an error of the run.
    Gather {
        axis: usize,
    },
    /// A copy of `data` with `data[.., indices[i], ..]` replaced by `updates[i]`, in order of `i`, or combined with it in any
    /// order. The inputs are data, indices (as for `Gather`) and updates.
    Scatter {
        axis: usize,
        combine: Option<Binary>,
    },

    /// Combines the last axis into one element with `Add`, `Mul`, `Min` or `Max`, in any order.
    Reduce(Binary),
    Scan(Scan),
    /// The int64 positions that put the last axis in order. The sort is stable and NaN is the greatest value. For a
    /// type of 8 to 32 bits and rows below 2^31, the result may have only the first so many, up to [`MOST_LEADERS`].
    Sort {
        descending: bool,
    },
    /// The int64 coordinates `[shape.len(), count]` of the true elements of a mask of this shape, in row-major order.
    /// The inputs come from [`crate::Expr::count_true`]: the mask as uint32 words, first element in the lowest bit and
    /// padded with zeros to whole blocks, and the int64 inclusive running count of each block.
    Compact {
        shape: Vec<Dim>,
    },
    /// Greedy non-maximum suppression: the int64 numbers `[batch, classes, boxes]` of the boxes that are kept, then -1.
    /// The inputs are the boxes `[batch, boxes, 4]` as two least and two greatest coordinates, the int64 order in which
    /// each class tries them, the bool that says which it may keep (those come first), the int64 limit on their number,
    /// and the greatest intersection over union that two kept boxes may have.
    Suppress,
    /// See [`crate::Builder::recur`].
    Cell(crate::Cell),

    /// `[.., m, k]` times `[.., k, n]`, with equal leading axes and one type. Floats are summed in at least float32,
    /// which the result of a half type may keep.
    MatMul,
    /// Along the last axis.
    Softmax,
    /// The `Min` or `Max` of 0 and all elements of a float32 tensor, with no axes. It is never a graph's output.
    Extreme(Binary),
    Attention(Attention),
    /// See [`crate::Expr::append`].
    Append {
        capacity: Dim,
    },
    Step(Step),
    Projection(Projection),
    Recurrence(Recurrence),
    Conv(Conv),
    /// For the floats `[batch, pixels, channels]`, with the pixels cut into pieces of the least length that covers them,
    /// the float32 `[3, batch, channels, pieces]`: each piece's count, sum, and sum of squares around its own mean.
    /// Only the GPU's rewrites make it.
    Moments,
    /// For the same floats and a float32 constant epsilon, the float32 `(x - mean) / sqrt(variance + epsilon)`, over all
    /// pixels of each `group` of neighbouring channels. Only the GPU's rewrites make it.
    Standardize {
        group: usize,
    },
    /// See [`crate::Expr::choose`]. Its logits are finite.
    Choose,
    /// See [`crate::Expr::blend`].
    Blend(Binary),
}

impl Op {
    /// Whether each element of the result comes from the operands' elements at the same position.
    pub fn is_elementwise(&self) -> bool {
        matches!(self, Self::Unary(_) | Self::Binary(_) | Self::Select | Self::Cast | Self::Bitcast)
    }

    /// Whether an elementwise operation sees a narrow float rounded to its type, even where that is kept in float32.
    /// These are the ones whose result can jump, so they agree with any other kernel that loads the same operand.
    pub fn rounds_operands(&self) -> bool {
        match self {
            Self::Unary(op) => matches!(op, Unary::Floor | Unary::Ceil | Unary::Round),
            Self::Binary(op) => op.is_comparison() || *op == Binary::Rem,
            _ => matches!(self, Self::Cast | Self::Bitcast),
        }
    }

    /// Whether the result is one source's elements, rearranged.
    pub fn is_view(&self) -> bool {
        matches!(self, Self::Reshape | Self::Reindex(_))
    }

    /// Whether this is made of primitives, which [`crate::Builder::decompose`] spells out.
    pub fn is_structured(&self) -> bool {
        matches!(self, Self::MatMul | Self::Softmax | Self::Extreme(_) | Self::Attention(_) | Self::Conv(_))
            || matches!(self, Self::Append { .. } | Self::Step(_) | Self::Projection(_) | Self::Choose | Self::Blend(_))
    }
}

/// The running `Add` or `Mul` along an axis. Floats are accumulated in at least float32.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Scan {
    pub op: Binary,
    pub axis: usize,
    /// Whether it starts at the axis's end.
    pub is_backward: bool,
    /// Whether each result leaves its own element out.
    pub is_exclusive: bool,
}

/// A function of one element that keeps its type. All but the first four are for floats only.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Unary {
    Neg,
    Abs,
    /// Logical for bool, bitwise for integers.
    Not,
    /// The number of bits set in a uint32.
    CountOnes,
    Floor,
    Ceil,
    /// To the nearest integer, ties to even.
    Round,
    Sqrt,
    Exp,
    Expm1,
    Log,
    Log1p,
    Sigmoid,
    Erf,
    Sin,
    Cos,
    Tan,
    Asin,
    Acos,
    Atan,
    Sinh,
    Cosh,
    Tanh,
    Asinh,
    Acosh,
    Atanh,
}

impl Unary {
    /// Whether the function is defined on this type.
    pub fn accepts(self, dtype: DType) -> bool {
        match self {
            Self::Neg | Self::Abs => dtype != DType::Bool,
            Self::Not => !dtype.is_float(),
            Self::CountOnes => dtype == DType::U32,
            _ => dtype.is_float(),
        }
    }
}

/// A function of two elements of one type. Integers wrap around.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    /// For integers it is cut toward 0, and 0 if the divisor is 0.
    Div,
    /// With the sign of the dividend, as C's `fmod`. For integers it is 0 if the divisor is 0.
    Rem,
    /// For integers a negative exponent gives the true power cut toward 0, or 0 if the base is 0.
    Pow,
    /// NaN if either operand is.
    Min,
    /// NaN if either operand is.
    Max,
    And,
    Or,
    Xor,
    /// A count outside the type's width shifts every bit out.
    ShiftLeft,
    /// Arithmetic for signed types. A count outside the type's width shifts every bit out.
    ShiftRight,
    Equal,
    Less,
    LessOrEqual,
}

impl Binary {
    /// Whether the result is bool, whatever the operands are.
    pub fn is_comparison(self) -> bool {
        matches!(self, Self::Equal | Self::Less | Self::LessOrEqual)
    }

    /// Whether the operands may be swapped.
    pub fn is_commutative(self) -> bool {
        matches!(self, Self::Add | Self::Mul | Self::Min | Self::Max | Self::And | Self::Or | Self::Xor | Self::Equal)
    }

    /// Whether the function is defined on this type.
    pub fn accepts(self, dtype: DType) -> bool {
        match self {
            Self::Add | Self::Sub | Self::Mul | Self::Div | Self::Rem | Self::Pow => dtype != DType::Bool,
            Self::And | Self::Or | Self::Xor => !dtype.is_float(),
            Self::ShiftLeft | Self::ShiftRight => dtype.is_integer(),
            Self::Min | Self::Max | Self::Equal | Self::Less | Self::LessOrEqual => true,
        }
    }

    /// The result of reducing no elements. An infinity stands for the end of an integer type's range.
    pub fn identity(self) -> f64 {
        match self {
            Self::Mul => 1.0,
            Self::Min => f64::INFINITY,
            Self::Max => f64::NEG_INFINITY,
            _ => 0.0,
        }
    }
}
