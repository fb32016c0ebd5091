//! A product by a matrix of weights, together with the steps around it in a decoder's layer.

use crate::{Dim, Expr, Op};

/// `[rows, k]` times the transpose of [`Weights`], in a half type or, on the CPU, in float32 too.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Projection {
    /// If set, each run of the input is divided by its root mean square, and the whole is multiplied by the factors.
    pub norm: Option<RunNorm>,
    /// Whether there is a second matrix, and the result is the SiLU of the first product times the second product.
    pub is_gated: bool,
}

/// The norm of a [`Projection`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct RunNorm {
    /// Of each run that is normalized by itself.
    pub length: i64,
    /// Whether the mean is taken off first, and the factors have a second row that is added last.
    pub is_centred: bool,
    /// The bits of the float32 that is added to the mean square.
    pub epsilon_bits: u32,
}

/// A matrix `[n, k]`.
#[derive(Debug, Clone, Copy)]
pub struct Weights<T> {
    /// Of the product's type, or else unsigned integers.
    pub values: T,
    /// For integers, the scales and then the zero points, both `[n, blocks]`. A GPU takes uint16 zero points.
    pub blocks: Option<[T; 2]>,
}

/// What a [`Projection`] reads.
#[derive(Debug, Clone)]
pub struct ProjectionOperands<T> {
    pub input: T,
    /// Float32 rows as long as the input, which is one row, if there is a norm.
    pub factors: Option<T>,
    pub matrices: Vec<Weights<T>>,
}

impl<'g> Weights<Expr<'g>> {
    /// `(values - zero) * scale`, for integers in whole blocks. The zero points may have any type.
    pub fn dequantized(self) -> Expr<'g> {
        let Some([scales, zeros]) = self.blocks else { return self.values };
        let (shape, blocks, dtype) = (self.values.shape(), scales.dim(1), scales.dtype());
        let values = self.values.reshape(&[shape[0], blocks, shape[1].div_floor(blocks)]);
        ((values.cast(dtype) - zeros.cast(dtype).unsqueeze(2)) * scales.unsqueeze(2)).reshape(&shape)
    }
}

impl Projection {
    /// The product alone.
    pub const PLAIN: Self = Self { norm: None, is_gated: false };

    /// The operands among a node's inputs.
    pub fn operands<T: Copy>(self, inputs: &[T]) -> ProjectionOperands<T> {
        let rest = &inputs[1 + usize::from(self.norm.is_some())..];
        let matrix = |parts: &[T]| Weights { values: parts[0], blocks: parts.get(2).map(|&zeros| [parts[1], zeros]) };
        let matrices = rest.chunks(rest.len() >> usize::from(self.is_gated)).map(matrix).collect();
        ProjectionOperands { input: inputs[0], factors: self.norm.map(|_| inputs[1]), matrices }
    }

    /// Adds the operation.
    pub fn apply(self, operands: ProjectionOperands<Expr<'_>>) -> Expr<'_> {
        let ProjectionOperands { input, factors, matrices } = operands;
        let mut inputs: Vec<Expr> = [input].into_iter().chain(factors).collect();
        for matrix in &matrices {
            inputs.extend([matrix.values].into_iter().chain(matrix.blocks.into_iter().flatten()));
        }
        input.builder.add(Op::Projection(self), &inputs, input.dtype(), &[input.dim(0), matrices[0].values.dim(0)])
    }

    pub(crate) fn decompose<'g>(self, inputs: &[Expr<'g>]) -> Expr<'g> {
        let ProjectionOperands { mut input, factors, matrices } = self.operands(inputs);
        if let Some((RunNorm { length, is_centred, epsilon_bits }, factors)) = self.norm.zip(factors) {
            let runs = input.widen().reshape(&[input.count().div_floor(length), Dim::from(length)]);
            let runs = if is_centred { runs - runs.mean(&[1]) } else { runs };
            let roots = ((runs * runs).mean(&[1]) + f64::from(f32::from_bits(epsilon_bits))).sqrt();
            let scaled = (runs / roots).reshape(&input.shape()) * factors.slice(0, 0, 1);
            input = if is_centred { scaled + factors.slice(0, 1, 1) } else { scaled }.cast(input.dtype());
        }
        let products = matrices.into_iter().map(|matrix| input.matmul(matrix.dequantized().transposed()));
        products.reduce(|gate, other| gate * gate.sigmoid() * other).unwrap_or(input)
    }
}
