//! Tensors in host memory.
#![warn(missing_docs)]

use std::borrow::Cow;
use std::hash::{Hash, Hasher};
use std::ops::{Deref, Range};
use std::sync::Arc;

use half::{bf16, f16};

use crate::{DType, Element, Error, Result, ensure};

/// An immutable, row-major tensor in host memory. Clones share the data.
#[derive(Clone)]
pub struct Tensor {
    dtype: DType,
    shape: Vec<usize>,
    storage: Arc<dyn AsRef<[u8]> + Send + Sync>,
    range: Range<usize>,
}

struct Elements<T>(Vec<T>);

impl<T: bytemuck::NoUninit> AsRef<[u8]> for Elements<T> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

impl Tensor {
    /// The most elements that a tensor may have.
    pub const MAX_ELEMENTS: usize = 1 << 40;

    /// The most axes that a tensor may have.
    pub const MAX_RANK: usize = 64;

    /// The number of elements in a shape, or an error if it passes [`Self::MAX_ELEMENTS`] or [`Self::MAX_RANK`].
    pub fn checked_count(shape: &[usize]) -> Result<usize> {
        let (rank, most) = (shape.len(), Self::MAX_RANK);
        ensure!(rank <= most, Input, "a tensor has {rank} axes, but the limit is {most}");
        let room = shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size.max(1)));
        ensure!(
            room.is_some_and(|room| room <= Self::MAX_ELEMENTS),
            Input,
            "a tensor of shape {shape:?} is past the limit of 2^40 elements"
        );
        Ok(shape.iter().product())
    }

    /// A tensor that owns `values`.
    pub fn new<T: Element>(shape: &[usize], values: Vec<T>) -> Result<Self> {
        Self::from_storage(T::DTYPE, shape, Elements(values))
    }

    /// A tensor with no axes.
    pub fn scalar<T: Element>(value: T) -> Self {
        let storage = Arc::new(Elements(vec![value]));
        Self { dtype: T::DTYPE, shape: Vec::new(), storage, range: 0..size_of::<T>() }
    }

    /// A tensor over little-endian bytes that `storage` keeps alive. They need no alignment.
    pub fn from_storage(
        dtype: DType,
        shape: &[usize],
        storage: impl AsRef<[u8]> + Send + Sync + 'static,
    ) -> Result<Self> {
        let range = 0..storage.as_ref().len();
        Self { dtype, shape: Vec::new(), storage: Arc::new(storage), range }.reinterpret(dtype, shape)
    }

    /// A tensor of an integer type or bool. Values that don't fit wrap around.
    pub fn from_integers(dtype: DType, shape: &[usize], values: &[i64]) -> Result<Self> {
        ensure!(!dtype.is_float(), Internal, "{dtype} does not hold integers");
        let bits = dtype.bits();
        let mut words = vec![0u64; (values.len() * bits).div_ceil(64)];
        for (i, &value) in values.iter().enumerate() {
            let value = if dtype == DType::Bool { u64::from(value != 0) } else { value as u64 };
            words[i * bits / 64] |= (value & (u64::MAX >> (64 - bits))) << (i * bits % 64);
        }
        let range = 0..dtype.bytes(values.len());
        Self { dtype, shape: Vec::new(), storage: Arc::new(Elements(words)), range }.reinterpret(dtype, shape)
    }

    /// The same bytes under another type or shape.
    pub fn reinterpret(&self, dtype: DType, shape: &[usize]) -> Result<Self> {
        let (needed, given) = (dtype.bytes(Self::checked_count(shape)?), self.range.len());
        ensure!(needed == given, Input, "a {dtype} tensor of shape {shape:?} takes {needed} bytes, not {given}");
        Ok(Self { dtype, shape: shape.to_vec(), storage: self.storage.clone(), range: self.range.clone() })
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of elements.
    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    /// The elements as they lie in memory.
    pub fn bytes(&self) -> &[u8] {
        &(*self.storage).as_ref()[self.range.clone()]
    }

    /// Whether no other tensor shares this one's storage.
    pub fn is_unique(&self) -> bool {
        Arc::strong_count(&self.storage) == 1
    }

    /// The elements, which must be of type `T`. They are copied only if they lie unaligned.
    pub fn values<T: Element + bytemuck::Pod>(&self) -> Result<Cow<'_, [T]>> {
        if self.dtype == T::DTYPE {
            Ok(self.cast_bytes())
        } else {
            Err(Error::Input(format!("the tensor holds {}, not {}", self.dtype, T::DTYPE)))
        }
    }

    fn cast_bytes<T: bytemuck::Pod>(&self) -> Cow<'_, [T]> {
        let bytes = self.bytes();
        bytemuck::try_cast_slice(bytes).map_or_else(|_| bytemuck::pod_collect_to_vec(bytes).into(), Cow::Borrowed)
    }

    /// The elements of an integer or bool tensor, or the codes of tiny floats. A uint64 past the range of `i64` wraps around.
    pub fn integers(&self) -> Option<Vec<i64>> {
        let (bits, bytes) = (self.dtype.bits(), self.bytes());
        let element = |i: usize| {
            let mut word = [0; 8];
            let width = bits.div_ceil(8);
            word[..width].copy_from_slice(&bytes[i * bits / 8..][..width]);
            let top = (u64::from_le_bytes(word) >> (i * bits % 8)) << (64 - bits);
            match self.dtype {
                DType::Bool => i64::from(top != 0),
                dtype if dtype.is_signed() => top as i64 >> (64 - bits),
                _ => (top >> (64 - bits)) as i64,
            }
        };
        (!self.dtype.is_float()).then(|| (0..self.count()).map(element).collect())
    }

    /// The elements of any tensor, as the nearest `f64`s.
    pub fn floats(&self) -> Vec<f64> {
        if let Some(coding) = self.dtype.coding() {
            return self.integers().into_iter().flatten().map(|code| coding.value(code as u32)).collect();
        }
        match self.dtype {
            DType::F16 => self.cast_bytes::<f16>().iter().map(|x| x.to_f64()).collect(),
            DType::BF16 => self.cast_bytes::<bf16>().iter().map(|x| x.to_f64()).collect(),
            DType::F32 => self.cast_bytes::<f32>().iter().map(|&x| f64::from(x)).collect(),
            DType::F64 => self.cast_bytes::<f64>().into_owned(),
            DType::U64 => self.cast_bytes::<u64>().iter().map(|&x| x as f64).collect(),
            _ => self.integers().into_iter().flatten().map(|x| x as f64).collect(),
        }
    }
}

impl std::fmt::Debug for Tensor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)?;
        if self.count() <= 8 { write!(f, " {:?}", self.floats()) } else { Ok(()) }
    }
}

/// A tensor that never changes, as a key. Small ones compare by content and large ones by address, which stays theirs
/// for as long as the key lives.
#[derive(Debug, Clone)]
pub struct Constant(pub Tensor);

impl Constant {
    fn key(&self) -> (DType, &[usize], Result<&[u8], *const u8>) {
        let bytes = self.bytes();
        (self.dtype, &self.shape, if bytes.len() <= 512 { Ok(bytes) } else { Err(bytes.as_ptr()) })
    }
}

impl Deref for Constant {
    type Target = Tensor;
    fn deref(&self) -> &Tensor {
        &self.0
    }
}

impl PartialEq for Constant {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

impl Eq for Constant {}

impl Hash for Constant {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.key().hash(state);
    }
}
