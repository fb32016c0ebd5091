//! Values whose elements are computed when they are read, so that a chain of operations passes through memory once.

use sardonyx_ir::{Binary, DType, Op, Result, Tensor, bail};

use crate::arithmetic::Number;
use crate::array::{Array, Layout};
use crate::block::{Block, with_values};
use crate::buffer::{BLOCK, Buffer};
use crate::movement::Indexed;
use crate::vectorized::with_vectors;

/// The longest chain of operations that is computed at once: reading it recurses this deep.
const DEEPEST: usize = 24;

/// The elements of a value in row-major order, whatever its shape is.
#[derive(Clone)]
pub(crate) struct Source {
    pub dtype: DType,
    pub count: usize,
    depth: usize,
    kind: Kind,
}

#[derive(Clone)]
enum Kind {
    /// The array is float32 where a half type is held without rounding.
    Stored(Array),
    Iota,
    Elementwise(Op, Vec<Source>),
    Gathered(Array, Box<Indexed>),
}

impl From<Array> for Source {
    fn from(array: Array) -> Self {
        Self { dtype: array.dtype(), count: array.layout.count(), depth: 0, kind: Kind::Stored(array) }
    }
}

impl From<Tensor> for Source {
    fn from(tensor: Tensor) -> Self {
        Array::from(tensor).into()
    }
}

impl Source {
    pub fn iota(count: usize) -> Self {
        Self { dtype: DType::I64, count, depth: 0, kind: Kind::Iota }
    }

    /// The result of a unary or binary function, a select or a cast.
    pub fn elementwise(op: Op, inputs: Vec<Self>, dtype: DType) -> Result<Self> {
        let prepare = |input: Self| if op.rounds_operands() { input.rounded() } else { input }.readable();
        let inputs = inputs.into_iter().map(prepare).collect::<Result<Vec<_>>>()?;
        Ok(Self::computed(op, inputs, dtype))
    }

    fn computed(op: Op, inputs: Vec<Self>, dtype: DType) -> Self {
        let depth = inputs.iter().map(|input| input.depth + 1).max().unwrap_or(0);
        Self { dtype, count: inputs[0].count, depth, kind: Kind::Elementwise(op, inputs) }
    }

    /// The elements as `dtype`. Stored float32 elements pass for a half type without being rounded.
    pub fn held_as(self, dtype: DType) -> Result<Self> {
        let passes = matches!(&self.kind, Kind::Stored(array) if array.dtype() == dtype.widened());
        if passes { Ok(Self { dtype, ..self }) } else { self.cast(dtype) }
    }

    /// The elements as they would be if they were stored.
    pub fn rounded(self) -> Self {
        let dtype = self.dtype;
        if dtype.is_half() && self.exact_array().is_none() { Self::computed(Op::Cast, vec![self], dtype) } else { self }
    }

    fn exact_array(&self) -> Option<&Array> {
        match &self.kind {
            Kind::Stored(array) if array.dtype() == self.dtype => Some(array),
            _ => None,
        }
    }

    /// The same elements, computed once however often they are read.
    pub fn stored(self) -> Result<Self> {
        if matches!(self.kind, Kind::Stored(_)) { Ok(self) } else { Ok(self.to_tensor()?.into()) }
    }

    pub fn gathered(data: Array, indexed: Indexed) -> Self {
        let (count, depth) = (indexed.indices.count, indexed.indices.depth + 1);
        Self { dtype: data.dtype(), count, depth, kind: Kind::Gathered(data, Box::new(indexed)) }
    }

    pub fn cast(self, dtype: DType) -> Result<Self> {
        if dtype == self.dtype { Ok(self) } else { Self::elementwise(Op::Cast, vec![self], dtype) }
    }

    /// The same elements in a form that is quick to read in order, as the operand of another source.
    pub fn readable(self) -> Result<Self> {
        let is_slow = matches!(&self.kind, Kind::Stored(array) if array.is_large_transposition());
        Ok(if is_slow || self.depth >= DEEPEST { self.to_tensor()?.into() } else { self })
    }

    /// The `count` elements from `start`.
    pub fn read(&self, start: usize, count: usize) -> Result<Block> {
        let (op, inputs) = match &self.kind {
            Kind::Stored(array) => return Ok(array.read(start, count)),
            Kind::Iota => return Ok(Block::Integer((start as i64..(start + count) as i64).collect())),
            Kind::Gathered(data, indexed) => return Ok(data.read_at(&indexed.places(start, count)?)),
            Kind::Elementwise(op, inputs) => (op, inputs),
        };
        let (mut first, from) = (inputs[0].read(start, count)?, inputs[0].dtype);
        Ok(match op {
            Op::Cast => first.cast(from, self.dtype),
            Op::Unary(op) => {
                with_values!(&mut first, values => Number::unary(*op, from, values));
                first.wrapped(from)
            }
            Op::Binary(op) => combine(*op, from, first, &inputs[1].read(start, count)?),
            Op::Select => {
                let (mut yes, no) = (inputs[1].read(start, count)?, inputs[2].read(start, count)?);
                with_values!(&mut yes, values => select(&first.into_integers(), values, no.values()));
                yes
            }
            _ => bail!(Internal, "{op:?} is not computed element by element"),
        })
    }

    /// A row-major copy of the elements.
    pub fn to_buffer(&self) -> Result<Buffer> {
        match self.exact_array() {
            Some(array) if self.dtype.bits() >= 8 => array.to_buffer(),
            _ => Buffer::filled(self.dtype, self.count, BLOCK, self.depth + 1, &|start, count, bytes| {
                self.read(start, count)?.encode(self.dtype, bytes);
                Ok(())
            }),
        }
    }

    /// The elements in row-major order, under any shape. They are copied only if they don't yet lie so.
    pub fn to_tensor(&self) -> Result<Tensor> {
        match self.exact_array() {
            Some(array) if array.is_whole() => Ok(array.data.clone()),
            _ => self.to_buffer()?.finish(),
        }
    }

    /// The elements in memory, in any layout.
    pub fn into_array(self) -> Result<Array> {
        self.exact_array().cloned().map_or_else(|| Ok(self.to_tensor()?.into()), Ok)
    }

    /// The elements in memory, perhaps not yet rounded, with a stride for each axis of `shape`.
    pub fn into_strided(self, shape: &[usize]) -> Result<(Array, Vec<isize>)> {
        let array = match self.kind {
            Kind::Stored(array) => array,
            Kind::Elementwise(Op::Binary(_), _) => Self { dtype: self.dtype.widened(), ..self }.to_tensor()?.into(),
            _ => self.to_tensor()?.into(),
        };
        match array.layout.strides_for(shape) {
            Some(strides) => Ok((array, strides)),
            None => Ok((Self::from(array).to_tensor()?.into(), dense_strides(shape))),
        }
    }

    /// The view of `data` with this offset, shape and strides.
    pub fn view(data: &Tensor, offset: isize, shape: &[usize], strides: &[isize]) -> Self {
        Array { data: data.clone(), layout: Layout::new(offset, shape, strides) }.into()
    }
}

/// The strides of a row-major tensor.
pub(crate) fn dense_strides(shape: &[usize]) -> Vec<isize> {
    (1..=shape.len()).map(|axis| shape[axis..].iter().product::<usize>() as isize).collect()
}

fn combine(op: Binary, dtype: DType, mut a: Block, b: &Block) -> Block {
    with_values!(&mut a, values => Number::binary(op, dtype, values, b.values()));
    if op.is_comparison() { Block::Integer(a.into_integers()) } else { a.wrapped(dtype) }
}

fn select<T: Copy>(conditions: &[i64], yes: &mut [T], no: &[T]) {
    with_vectors(
        #[inline(always)]
        || {
            for ((yes, &no), &condition) in yes.iter_mut().zip(no).zip(conditions) {
                *yes = std::hint::select_unpredictable(condition == 0, no, *yes);
            }
        },
    );
}
