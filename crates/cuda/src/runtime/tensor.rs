//! Tensors in device memory.
#![warn(missing_docs)]

use std::any::Any;
use std::sync::Arc;

use sardonyx_driver::Context;
use sardonyx_ir::{DType, Result, Tensor, ensure};

use super::host_tensors::Landing;
use super::layout::ALIGNMENT;
use super::link::Link;
use super::pool::Lifetime;
use super::{Gpu, Input, failed};

/// A row-major tensor in a GPU's memory. Clones share the data, which runs and [`Self::write`] may change.
#[derive(Clone)]
pub struct DeviceTensor {
    pub(super) context: &'static Context,
    dtype: DType,
    shape: Arc<[usize]>,
    address: u64,
    bytes: usize,
    owner: Arc<dyn Any + Send + Sync>,
}

impl DeviceTensor {
    /// A tensor whose elements are garbage.
    pub fn uninit(gpu: &Gpu, dtype: DType, shape: &[usize]) -> Result<Self> {
        let block = gpu.allocate(dtype.bytes(Tensor::checked_count(shape)?), Lifetime::Short)?;
        // SAFETY: the block is that large, and the tensor keeps it.
        unsafe { Self::from_raw(gpu, block.address(), dtype, shape, Arc::new(block)) }
    }

    /// Tensors of garbage in one allocation, which goes back to the driver with the last of them. That wastes less than
    /// an allocation for each.
    pub fn uninit_together(gpu: &Gpu, kinds: &[(DType, Vec<usize>)]) -> Result<Vec<Self>> {
        let room = |(dtype, shape): &(DType, Vec<usize>)| {
            Ok(dtype.bytes(Tensor::checked_count(shape)?).next_multiple_of(ALIGNMENT))
        };
        let rooms = kinds.iter().map(room).collect::<Result<Vec<_>>>()?;
        let bytes = rooms.iter().fold(ALIGNMENT, |sum, &room| sum.saturating_add(room));
        let block = Arc::new(gpu.allocate(bytes, Lifetime::Long)?);
        let mut end = block.address();
        let place = |((dtype, shape), room): (&(DType, Vec<usize>), usize)| {
            end += room as u64;
            // SAFETY: the block has room for them all, and each keeps it.
            unsafe { Self::from_raw(gpu, end - room as u64, *dtype, shape, block.clone()) }
        };
        kinds.iter().zip(rooms).map(place).collect()
    }

    /// A copy of a host tensor.
    pub fn upload(gpu: &Gpu, tensor: &Tensor) -> Result<Self> {
        let copy = Self::uninit(gpu, tensor.dtype(), tensor.shape())?;
        copy.write(tensor).map(|()| copy)
    }

    /// A tensor with the bytes of `parts`, end to end.
    pub fn join(gpu: &Gpu, dtype: DType, shape: &[usize], parts: &[Input]) -> Result<Self> {
        let whole = Self::uninit(gpu, dtype, shape)?;
        let (mut uploads, mut copies, mut end) = (Vec::new(), Vec::new(), whole.address);
        for part in parts {
            match part {
                Input::Host(tensor) => {
                    uploads.push((end, tensor.bytes()));
                    end += tensor.bytes().len() as u64;
                }
                Input::Device(tensor) => {
                    copies.extend((tensor.bytes > 0).then_some((end, tensor)));
                    end += tensor.bytes as u64;
                }
                Input::Unused => {}
            }
        }
        ensure!(end - whole.address == whole.bytes as u64, Internal, "the parts of {whole:?} have another size");
        // SAFETY: the parts fill the new tensor exactly, and the link waits for the copies.
        Link::borrow(whole.context, |link| unsafe {
            copies.iter().try_for_each(|&(to, part)| link.stream.copy(to, part.address, part.bytes))?;
            link.upload(&uploads)
        })?;
        Ok(whole)
    }

    /// A tensor over a caller's memory, which needs no alignment.
    ///
    /// # Safety
    /// The memory must be on this GPU, hold the whole tensor, and stay valid for as long as `owner` lives.
    pub unsafe fn from_raw(
        gpu: &Gpu,
        address: u64,
        dtype: DType,
        shape: &[usize],
        owner: Arc<dyn Any + Send + Sync>,
    ) -> Result<Self> {
        let bytes = dtype.bytes(Tensor::checked_count(shape)?);
        let plausible = (address != 0 || bytes == 0) && address.checked_add(bytes as u64).is_some();
        ensure!(plausible, Input, "{address:#x} is not the address of a tensor on the GPU");
        Ok(Self { context: gpu.0.context, dtype, shape: shape.into(), address, bytes, owner })
    }

    /// The same memory under another type or shape.
    pub fn reinterpret(&self, dtype: DType, shape: &[usize]) -> Result<Self> {
        let (needed, given) = (dtype.bytes(Tensor::checked_count(shape)?), self.bytes);
        ensure!(needed == given, Input, "a {dtype} tensor of shape {shape:?} takes {needed} bytes, not {given}");
        Ok(Self { dtype, shape: shape.into(), owner: self.owner.clone(), ..*self })
    }

    /// Replaces the elements with those of a host tensor of the same type and shape.
    pub fn write(&self, tensor: &Tensor) -> Result<()> {
        let (dtype, shape) = (tensor.dtype(), tensor.shape());
        ensure!((dtype, shape) == (self.dtype, self.shape()), Input, "{dtype}{shape:?} can't be written to {self:?}");
        // SAFETY: the sizes are equal, and the link waits for the copy.
        Link::borrow(self.context, |link| unsafe { link.upload(&[(self.address, tensor.bytes())]) })
    }

    /// A copy in host memory.
    pub fn download(&self) -> Result<Tensor> {
        let _entered = self.context.enter().map_err(failed)?;
        let mut landing = Landing::new(self.context, self.bytes)?;
        // SAFETY: the sizes are equal, and the link waits for the copy.
        Link::borrow(self.context, |link| unsafe { landing.download(&link.stream, self.address) })?;
        landing.into_tensor(self.dtype, &self.shape)
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The device address of the first element.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The size in memory.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The number of the GPU.
    pub fn ordinal(&self) -> usize {
        self.context.properties.ordinal
    }
}

impl std::fmt::Debug for DeviceTensor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}{:?} on GPU {}", self.dtype, self.shape, self.ordinal())
    }
}
