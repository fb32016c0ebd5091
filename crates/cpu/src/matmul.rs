//! Batched matrix products of any type, through float32 or float64.

use sardonyx_ir::{Binary, DType, Element, Op, Result, Tensor, Unary};

use crate::array::Layout;
use crate::buffer::{BLOCK, Buffer};
use crate::gemm::{Matrix, multiply};
use crate::memory::zeros;
use crate::rows::reduce;
use crate::source::{Source, dense_strides};
use crate::threads;

/// The most terms that are summed in float32. A longer sum would lose digits, and is done in float64.
const LONGEST_SINGLE_SUM: usize = 1 << 16;

/// A band has at least this many rows, to pay for its packing of the right matrix, and at most this many, to stay cached.
const BAND_ROWS: [usize; 2] = [48, 256];

/// A batch of matrices in memory.
struct Operand {
    data: Tensor,
    offset: isize,
    shape: Vec<usize>,
    strides: Vec<isize>,
}

impl Operand {
    fn new(source: Source, shape: &[usize]) -> Result<Self> {
        let (array, strides) = source.into_strided(shape)?;
        Ok(Self { data: array.data, offset: array.layout.offset, shape: shape.to_vec(), strides })
    }

    /// A source that holds every element and is as short as is easy, with the operand's offset and strides in it.
    fn elements(&self) -> (Source, isize, Vec<isize>) {
        let layout = Layout::new(self.offset, &self.shape, &self.strides);
        match layout.span() {
            (lowest, span) if span <= layout.count() => {
                (Source::view(&self.data, lowest, &[span], &[1]), self.offset - lowest, self.strides.clone())
            }
            _ => (Source::view(&self.data, self.offset, &self.shape, &self.strides), 0, dense_strides(&self.shape)),
        }
    }

    /// The operand as aligned elements of `dtype`.
    fn converted(self, dtype: DType) -> Result<Self> {
        if self.data.dtype() == dtype && self.data.bytes().as_ptr().addr().is_multiple_of(dtype.bytes(1)) {
            return Ok(self);
        }
        let (elements, offset, strides) = self.elements();
        Ok(Self { data: elements.cast(dtype)?.to_buffer()?.finish()?, offset, strides, shape: self.shape })
    }

    fn greatest_magnitude(&self) -> Result<f64> {
        let magnitudes =
            Source::elementwise(Op::Unary(Unary::Abs), vec![self.elements().0.cast(DType::F64)?], DType::F64)?;
        let count = magnitudes.count;
        Ok(reduce(Binary::Max, magnitudes, count)?.to_tensor()?.floats()[0])
    }

    /// The layout of the first `axes` axes.
    fn leading(&self, axes: usize) -> Layout {
        Layout::new(self.offset, &self.shape[..axes], &self.strides[..axes])
    }

    fn matrix<'a, T>(&self, values: &'a [T], offset: isize) -> Matrix<'a, T> {
        let rows = self.shape.len() - 2;
        let (shape, strides) = ([self.shape[rows], self.shape[rows + 1]], [self.strides[rows], self.strides[rows + 1]]);
        Matrix { values, offset, shape, strides }
    }
}

/// The product of half types is left in float32.
pub(crate) fn matmul(a: Source, a_shape: &[usize], b: Source, b_shape: &[usize]) -> Result<Source> {
    let (dtype, terms) = (a.dtype, a_shape[a_shape.len() - 1]);
    let (b, is_single) = (Operand::new(b, b_shape)?, dtype.widened() == DType::F32 && terms <= LONGEST_SINGLE_SUM);
    let is_shared = b.leading(b_shape.len() - 2).span().1 == 1;
    if is_single && is_shared && a.count / terms >= BAND_ROWS[0] * threads::count() {
        return product_in_bands(a.readable()?, b.converted(DType::F32)?);
    }
    let a = Operand::new(a, a_shape)?;
    if is_single {
        return product::<f32>(a, b);
    }
    if dtype.is_float() {
        return product::<f64>(a, b)?.cast(dtype.widened())?.stored();
    }
    // Floats multiply integers exactly for as long as no partial sum can outgrow their digits.
    let bound = a.greatest_magnitude()? * b.greatest_magnitude()? * terms as f64;
    let exact = if bound < 2f64.powi(24) {
        product::<f32>(a, b)?
    } else if bound < 2f64.powi(53) {
        product::<f64>(a, b)?
    } else {
        return sum_of_products(&a, &b);
    };
    exact.cast(DType::I64)?.cast(dtype)
}

/// Many rows times one matrix. A thread computes the rows that it multiplies, so a convolution's windows are never stored.
fn product_in_bands(a: Source, b: Operand) -> Result<Source> {
    let values = b.data.values::<f32>()?;
    let right = b.matrix(&values, b.offset);
    let [terms, columns] = right.shape;
    let rows = a.count / terms;
    let band = rows.div_ceil(rows.div_ceil(BAND_ROWS[1]).next_multiple_of(threads::count()));
    let result = Buffer::filled(DType::F32, rows * columns, band * columns, terms, &|start, count, bytes| {
        let shape = [count / columns, terms];
        let mut values = zeros::<f32>(shape[0] * terms)?;
        for (part, at) in values.chunks_mut(BLOCK).zip((start / columns * terms..).step_by(BLOCK)) {
            part.copy_from_slice(a.read(at, part.len())?.values());
        }
        multiply(Matrix::dense(&values, shape), right, bytemuck::cast_slice_mut(bytes), 1)
    })?;
    Ok(result.finish()?.into())
}

fn product<T: Element + bytemuck::Pod + From<f32> + Sync>(a: Operand, b: Operand) -> Result<Source> {
    let (a, b) = (a.converted(T::DTYPE)?, b.converted(T::DTYPE)?);
    let (a_values, b_values) = (a.data.values::<T>()?, b.data.values::<T>()?);
    let (left, right) = (a.matrix(&a_values, a.offset), b.matrix(&b_values, b.offset));
    let batch_axes = a.shape.len() - 2;
    let (a_batch, b_batch, a_rows) = (a.leading(batch_axes), b.leading(batch_axes), a.leading(batch_axes + 1));
    let (batches, [rows, terms], columns) = (a_batch.count(), left.shape, right.shape[1]);
    let count = batches * rows * columns;
    let result = if let ([all_rows], (_, 1)) = (&a_rows.axes[..], b_batch.span()) {
        let left = Matrix { shape: [all_rows.size, terms], strides: [all_rows.stride, left.strides[1]], ..left };
        let mut result = Buffer::unfilled(T::DTYPE, count)?;
        multiply(left, right, result.elements(), threads::count())?;
        result
    } else {
        let threads = threads::count() / batches;
        Buffer::filled(T::DTYPE, count, rows * columns, terms.div_ceil(16), &|start, size, bytes| {
            let left = Matrix { offset: a_batch.locate(start / size), ..left };
            let right = Matrix { offset: b_batch.locate(start / size), ..right };
            multiply(left, right, bytemuck::cast_slice_mut(bytes), threads)
        })?
    };
    Ok(result.finish()?.into())
}

fn sum_of_products(a: &Operand, b: &Operand) -> Result<Source> {
    let batch = a.shape.len() - 2;
    let terms = a.shape[batch + 1];
    let shape = [&a.shape[..=batch], &[b.shape[batch + 1], terms]].concat();
    let spread = |x: &Operand, strides: [isize; 3]| {
        Source::view(&x.data, x.offset, &shape, &[&x.strides[..batch], &strides].concat())
    };
    let left = spread(a, [a.strides[batch], 0, a.strides[batch + 1]]);
    let right = spread(b, [0, b.strides[batch + 1], b.strides[batch]]);
    reduce(Binary::Add, Source::elementwise(Op::Binary(Binary::Mul), vec![left, right], a.data.dtype())?, terms)
}
