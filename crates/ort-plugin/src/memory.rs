//! GPU memory for ONNX Runtime's own tensors, and copies to and from it.

use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::Arc;

use ort_sys::*;
use parking_lot::Mutex;
use sardonyx::{DType, DeviceTensor, Error, Gpu, GpuOptions, Result, Tensor};

use crate::api::{self, Owned, ep, extent, get, guard, ort, slice};
use crate::{NAME, abi};

/// A GPU, and ONNX Runtime's name for its memory.
pub struct Card {
    pub gpu: Gpu,
    pub memory: Owned<OrtMemoryInfo>,
}

impl Card {
    pub unsafe fn new(gpu: Gpu, vendor: u32) -> Result<Self> {
        let (device, ordinal) = (OrtMemoryInfoDeviceType::OrtMemoryInfoDeviceType_GPU, gpu.properties().ordinal as i32);
        let (kind, allocator) =
            (OrtDeviceMemoryType::OrtDeviceMemoryType_DEFAULT, OrtAllocatorType::OrtDeviceAllocator);
        let memory = get!(ort.CreateMemoryInfo_V2(NAME.as_ptr(), device, vendor, ordinal, kind, 0, allocator))?;
        Ok(Self { gpu, memory: Owned(memory, |memory| (ort().ReleaseMemoryInfo)(memory)) })
    }
}

pub struct Cards(pub Vec<Card>);

// SAFETY: the memory descriptions are only read.
unsafe impl Send for Cards {}
// SAFETY: as above.
unsafe impl Sync for Cards {}

impl Cards {
    pub unsafe fn find(&self, device: *const c_void) -> Option<&Card> {
        let own = |card: &Card| (ep().MemoryInfo_GetMemoryDevice)(card.memory.0);
        self.0.iter().find(|card| (ep().MemoryDevice_AreEqual)(own(card), device))
    }

    /// Copies between tensors of one size, each of which is on the host or on one of the cards.
    pub unsafe fn copy(&self, from: *const OrtValue, to: *mut OrtValue) -> Result<()> {
        let ((source, bytes), (target, room)) = (extent(from)?, extent(to)?);
        if bytes != room {
            return Err(Error::Input(format!("{bytes} bytes cannot be copied to a tensor of {room}")));
        }
        if bytes == 0 || source == target {
            return Ok(());
        }
        let on_card = |value: *const OrtValue, address: *mut u8| {
            let card = self.find((ep().Value_GetMemoryDevice)(value));
            card.map(|card| DeviceTensor::from_raw(&card.gpu, address as u64, DType::U8, &[bytes], Arc::new(())))
                .transpose()
        };
        let on_host = match on_card(from, source)? {
            Some(tensor) => tensor.download()?,
            None => Tensor::from_storage(DType::U8, &[bytes], slice::<'static>(source, bytes))?,
        };
        match on_card(to, target)? {
            Some(tensor) => tensor.write(&on_host)?,
            None => target.copy_from(on_host.bytes().as_ptr(), bytes),
        }
        Ok(())
    }
}

/// Freed blocks go back to a pool of the allocator's own, so that a steady state asks the driver for nothing.
#[repr(C)]
pub struct Allocator {
    callbacks: OrtAllocator,
    gpu: Gpu,
    memory: *const OrtMemoryInfo,
    blocks: Mutex<HashMap<u64, DeviceTensor>>,
}

impl Allocator {
    pub fn new(card: &Card) -> Result<Self> {
        let callbacks = OrtAllocator {
            version: abi::VERSION,
            Alloc: Some(allocate),
            Free: Some(free),
            Info: Some(describe),
            Reserve: Some(reserve),
            GetStats: None,
            AllocOnStream: None,
        };
        let gpu = Gpu::open(GpuOptions { ordinal: card.gpu.properties().ordinal, ..GpuOptions::default() })?;
        Ok(Self { callbacks, gpu, memory: card.memory.0, blocks: Mutex::default() })
    }
}

/// A null tells ONNX Runtime that there is no memory.
unsafe extern "system" fn allocate(this: *mut OrtAllocator, bytes: usize) -> *mut c_void {
    let this = &*this.cast::<Allocator>();
    let Ok(block) = DeviceTensor::uninit(&this.gpu, DType::U8, &[bytes.max(1)]) else { return std::ptr::null_mut() };
    let address = block.address();
    this.blocks.lock().insert(address, block);
    address as *mut c_void
}

unsafe extern "system" fn reserve(this: *const OrtAllocator, bytes: usize) -> *mut c_void {
    allocate(this.cast_mut(), bytes)
}

unsafe extern "system" fn free(this: *mut OrtAllocator, address: *mut c_void) {
    let block = (*this.cast::<Allocator>()).blocks.lock().remove(&(address as u64));
    drop(block);
}

unsafe extern "system" fn describe(this: *const OrtAllocator) -> *const OrtMemoryInfo {
    (*this.cast::<Allocator>()).memory
}

#[repr(C)]
pub struct Transfer {
    callbacks: abi::DataTransfer<Self>,
    cards: Arc<Cards>,
}

impl Transfer {
    pub fn new(cards: Arc<Cards>) -> Self {
        let (version, release) = (abi::VERSION, api::release);
        Self { callbacks: abi::DataTransfer { version, Release: release, CanCopy: can_copy, CopyTensors: copy }, cards }
    }
}

unsafe extern "C" fn can_copy(this: *const Transfer, from: *const c_void, to: *const c_void) -> bool {
    let on_card = |device| (*this).cards.find(device).is_some();
    let host = OrtMemoryInfoDeviceType::OrtMemoryInfoDeviceType_CPU as i32;
    let in_reach = |device| on_card(device) || (ep().MemoryDevice_GetDeviceType)(device) == host;
    (on_card(from) || on_card(to)) && in_reach(from) && in_reach(to)
}

unsafe extern "C" fn copy(
    this: *mut Transfer,
    from: *const *const OrtValue,
    to: *const *mut OrtValue,
    _streams: *mut *mut c_void,
    count: usize,
) -> OrtStatusPtr {
    guard(|| slice(from, count).iter().zip(slice(to, count)).try_for_each(|(&from, &to)| (*this).cards.copy(from, to)))
}
