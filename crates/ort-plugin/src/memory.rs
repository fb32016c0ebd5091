//! GPU memory for ONNX Runtime's own tensors, and copies to and from it.

use std::ffi::c_void;
use std::slice::from_raw_parts_mut;
use std::sync::{Arc, OnceLock};

use ort_sys::*;
use sardonyx::{DType, DeviceTensor, Error, Gpu, GpuOptions, Result, Tensor};
use sardonyx_cuda::Transfer;

use crate::api::{self, Owned, ep, extent, get, guard, ort, slice};
use crate::{NAME, abi, blocks};

/// A GPU, and ONNX Runtime's name for its memory.
pub struct Card {
    pub ordinal: usize,
    pub memory: Owned<OrtMemoryInfo>,
    gpu: OnceLock<Gpu>,
}

impl Card {
    pub unsafe fn new(ordinal: usize, vendor: u32) -> Result<Self> {
        let (device, id) = (OrtMemoryInfoDeviceType::OrtMemoryInfoDeviceType_GPU, ordinal as i32);
        let (kind, allocator) =
            (OrtDeviceMemoryType::OrtDeviceMemoryType_DEFAULT, OrtAllocatorType::OrtDeviceAllocator);
        let memory = get!(ort.CreateMemoryInfo_V2(NAME.as_ptr(), device, vendor, id, kind, 0, allocator))?;
        Ok(Self { ordinal, memory: Owned(memory, |memory| (ort().ReleaseMemoryInfo)(memory)), gpu: OnceLock::new() })
    }
}

/// Opens a GPU at its first use: registering the plugin must not take memory on every card of a server.
fn opened(slot: &OnceLock<Gpu>, ordinal: usize) -> Result<&Gpu> {
    match slot.get() {
        Some(gpu) => Ok(gpu),
        None => Gpu::open(GpuOptions { ordinal, ..GpuOptions::default() }).map(|gpu| slot.get_or_init(|| gpu)),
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

    /// Copies each first tensor to the second, with one wait for each card. Each is on the host or on a card.
    pub unsafe fn copy(&self, pairs: impl IntoIterator<Item = (*const OrtValue, *mut OrtValue)>) -> Result<()> {
        let mut batches: Vec<(&Card, Vec<Transfer>)> = Vec::new();
        for (source, target) in pairs {
            let ((from, bytes), (to, room)) = (extent(source)?, extent(target)?);
            if bytes != room {
                return Err(Error::Input(format!("{bytes} bytes cannot be copied to a tensor of {room}")));
            }
            let [source, target] = [source, target].map(|value| self.find((ep().Value_GetMemoryDevice)(value)));
            let stand_in = source.and_then(|_| blocks::stand_in(from as u64));
            // Its block keeps a stand-in, and the caller keeps that block.
            let (source, from) = stand_in.map_or((source, from), |tensor| (None, tensor.bytes().as_ptr().cast_mut()));
            let (card, copy) = match (source, target) {
                _ if bytes == 0 || from == to => continue,
                (None, Some(_)) if blocks::can_wait(to as u64) => {
                    let input: &'static [u8] = slice(from, bytes);
                    blocks::hold_input(to as u64, Tensor::from_storage(DType::U8, &[bytes], input)?);
                    continue;
                }
                (None, Some(card)) => (card, Transfer::Upload { to: to as u64, from: slice(from, bytes) }),
                (Some(card), None) => {
                    (card, Transfer::Download { to: from_raw_parts_mut(to, bytes), from: from as u64 })
                }
                (Some(_), Some(card)) => (card, Transfer::OnDevice { to: to as u64, from: from as u64, bytes }),
                (None, None) => {
                    to.copy_from(from, bytes);
                    continue;
                }
            };
            match batches.last_mut().filter(|batch| batch.0.ordinal == card.ordinal) {
                Some(batch) => batch.1.push(copy),
                None => batches.push((card, vec![copy])),
            }
        }
        batches.into_iter().try_for_each(|(card, copies)| opened(&card.gpu, card.ordinal)?.transfer(copies))
    }
}

/// Freed blocks go back to a pool of the allocator's own, so that a steady state asks the driver for nothing.
#[repr(C)]
pub struct Allocator {
    callbacks: OrtAllocator,
    ordinal: usize,
    gpu: OnceLock<Gpu>,
    logger: *const OrtLogger,
    memory: *const OrtMemoryInfo,
}

impl Allocator {
    pub fn new(card: &Card, logger: *const OrtLogger) -> Self {
        let callbacks = OrtAllocator {
            version: abi::VERSION,
            Alloc: Some(allocate),
            Free: Some(free),
            Info: Some(describe),
            Reserve: Some(reserve),
            GetStats: None,
            AllocOnStream: None,
        };
        Self { callbacks, ordinal: card.ordinal, gpu: OnceLock::new(), logger, memory: card.memory.0 }
    }
}

/// A null tells ONNX Runtime that there is no memory.
unsafe extern "system" fn allocate(this: *mut OrtAllocator, bytes: usize) -> *mut c_void {
    let this = &*this.cast::<Allocator>();
    let block =
        match opened(&this.gpu, this.ordinal).and_then(|gpu| DeviceTensor::uninit(gpu, DType::U8, &[bytes.max(1)])) {
            Ok(block) => block,
            Err(error) => {
                let _ = api::log(this.logger, OrtLoggingLevel::ORT_LOGGING_LEVEL_ERROR, &error.to_string());
                return std::ptr::null_mut();
            }
        };
    let address = block.address();
    blocks::lend(block);
    address as *mut c_void
}

unsafe extern "system" fn reserve(this: *const OrtAllocator, bytes: usize) -> *mut c_void {
    allocate(this.cast_mut(), bytes)
}

unsafe extern "system" fn free(_: *mut OrtAllocator, address: *mut c_void) {
    blocks::free(address as u64);
}

unsafe extern "system" fn describe(this: *const OrtAllocator) -> *const OrtMemoryInfo {
    (*this.cast::<Allocator>()).memory
}

#[repr(C)]
pub struct Copier {
    callbacks: abi::DataTransfer<Self>,
    cards: Arc<Cards>,
}

impl Copier {
    pub fn new(cards: Arc<Cards>) -> Self {
        let (version, release) = (abi::VERSION, api::release);
        Self { callbacks: abi::DataTransfer { version, Release: release, CanCopy: can_copy, CopyTensors: copy }, cards }
    }
}

unsafe extern "C" fn can_copy(this: *const Copier, from: *const c_void, to: *const c_void) -> bool {
    let on_card = |device| (*this).cards.find(device).is_some();
    let host = OrtMemoryInfoDeviceType::OrtMemoryInfoDeviceType_CPU as i32;
    let in_reach = |device| on_card(device) || (ep().MemoryDevice_GetDeviceType)(device) == host;
    (on_card(from) || on_card(to)) && in_reach(from) && in_reach(to)
}

unsafe extern "C" fn copy(
    this: *mut Copier,
    from: *const *const OrtValue,
    to: *const *mut OrtValue,
    _streams: *mut *mut c_void,
    count: usize,
) -> OrtStatusPtr {
    guard(|| (*this).cards.copy(slice(from, count).iter().copied().zip(slice(to, count).iter().copied())))
}
