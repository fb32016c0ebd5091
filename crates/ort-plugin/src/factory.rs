//! Offers each usable GPU to ONNX Runtime as a device, and makes the objects that belong to it.

use std::ffi::{c_char, c_void};
use std::ptr::null;
use std::sync::Arc;

use ort_sys::*;
use sardonyx::{Device, Error, Gpu, Options, Result};

use crate::api::{self, Owned, c_text, call, ep, get, guard, ort, slice, text};
use crate::memory::{Allocator, Card, Cards, Copier};
use crate::provider::Provider;
use crate::{NAME, abi, memcpy};

/// PCI's number for NVIDIA, by which ONNX Runtime knows `cuda` memory.
const NVIDIA: u32 = 0x10DE;

#[repr(C)]
pub struct Factory {
    callbacks: abi::Factory<Self, Provider>,
    /// Dropped before the cards that its kernels refer to.
    kernels: Owned<c_void>,
    cards: Arc<Cards>,
    /// One for each card. Those that ONNX Runtime discovers don't tell CUDA's numbers, and containers show it none.
    hardware: Vec<Owned<OrtHardwareDevice>>,
    logger: *const OrtLogger,
}

impl Factory {
    pub unsafe fn new(logger: *const OrtLogger) -> Result<Self> {
        let (mut cards, mut hardware) = (Vec::new(), Vec::new());
        // With no GPU to show, probing the first one gives the reason.
        for ordinal in 0..Gpu::count().max(1) {
            let name = match Gpu::probe(ordinal) {
                Ok(properties) => properties.name,
                Err(error) => {
                    let message = format!("Sardonyx cannot use GPU {ordinal}: {error}");
                    api::log(logger, OrtLoggingLevel::ORT_LOGGING_LEVEL_WARNING, &message)?;
                    continue;
                }
            };
            cards.push(Card::new(ordinal, NVIDIA)?);
            let (kind, about) = (OrtHardwareDeviceType::OrtHardwareDeviceType_GPU, pairs(&[("Description", &name)]));
            let device = get!(ep.CreateHardwareDevice(kind, NVIDIA, ordinal as u32, c"NVIDIA".as_ptr(), about.0))?;
            hardware.push(Owned(device, |device| (ep().ReleaseHardwareDevice)(device)));
        }
        let cards = Arc::new(Cards(cards));
        let callbacks = abi::Factory {
            version: abi::VERSION,
            GetName: name,
            GetVendor: vendor,
            GetSupportedDevices: supported_devices,
            CreateEp: create_provider,
            ReleaseEp: release_provider,
            GetVendorId: vendor_id,
            GetVersion: version,
            _validate_compatibility: 0,
            CreateAllocator: create_allocator,
            ReleaseAllocator: release_allocator,
            CreateDataTransfer: create_transfer,
            IsStreamAware: is_stream_aware,
            _streams_interop_and_custom_operators: [0; 5],
        };
        Ok(Self { callbacks, kernels: memcpy::registry(&cards)?, cards, hardware, logger })
    }
}

unsafe fn pairs(entries: &[(&str, &str)]) -> Owned<OrtKeyValuePairs> {
    let mut pairs = Owned(std::ptr::null_mut(), |pairs| (ort().ReleaseKeyValuePairs)(pairs));
    (ort().CreateKeyValuePairs)(&mut pairs.0);
    for (key, value) in entries {
        (ort().AddKeyValuePair)(pairs.0, c_text(key).as_ptr(), c_text(value).as_ptr());
    }
    pairs
}

pub extern "C" fn name<T>(_: *const T) -> *const c_char {
    NAME.as_ptr()
}

extern "C" fn vendor(_: *const Factory) -> *const c_char {
    c"Sardonyx".as_ptr()
}

extern "C" fn vendor_id(_: *const Factory) -> u32 {
    NVIDIA
}

extern "C" fn version(_: *const Factory) -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Every run and copy has finished when it returns.
extern "C" fn is_stream_aware(_: *const Factory) -> bool {
    false
}

unsafe extern "C" fn supported_devices(
    this: *mut Factory,
    _discovered: *const *const OrtHardwareDevice,
    _discovered_count: usize,
    out: *mut *mut OrtEpDevice,
    room: usize,
    count: *mut usize,
) -> OrtStatusPtr {
    guard(|| {
        *count = 0;
        let Factory { cards, hardware, .. } = &*this;
        for (card, hardware) in cards.0.iter().zip(hardware).take(room) {
            let metadata = pairs(&[("device_id", &card.ordinal.to_string())]);
            let device = get!(ep.CreateEpDevice(this.cast(), hardware.0, metadata.0, null()))?;
            *out.add(*count) = device;
            *count += 1;
            call!(ep.EpDevice_AddAllocatorInfo(device, card.memory.0))?;
        }
        Ok(())
    })
}

unsafe extern "C" fn create_provider(
    this: *mut Factory,
    hardware: *const *const OrtHardwareDevice,
    _metadata: *const *const OrtKeyValuePairs,
    count: usize,
    session: *const OrtSessionOptions,
    logger: *const OrtLogger,
    out: *mut *mut Provider,
) -> OrtStatusPtr {
    guard(|| {
        let [chosen] = *slice(hardware, count) else {
            return Err(Error::Input(format!("a session runs on one GPU, but was given {count} devices")));
        };
        let options = read_options(session, (ort().HardwareDevice_DeviceId)(chosen) as usize)?;
        *out = Box::into_raw(Box::new(Provider::new(options, (*this).kernels.0, logger)));
        Ok(())
    })
}

/// ONNX Runtime keeps a provider's options among the session's entries, under a prefix.
unsafe fn read_options(session: *const OrtSessionOptions, ordinal: usize) -> Result<Options> {
    let entries = Owned(get!(ort.GetSessionOptionsConfigEntries(session))?, |it| (ort().ReleaseKeyValuePairs)(it));
    let (mut keys, mut values, mut count) = (null(), null(), 0);
    (ort().GetKeyValuePairs)(entries.0, &mut keys, &mut values, &mut count);
    let prefix = format!("ep.{}.", NAME.to_string_lossy().to_lowercase());
    let mut options = Options { device: Device::Cuda(ordinal), ..Options::default() };
    for (&key, &value) in slice(keys, count).iter().zip(slice(values, count)) {
        let (key, value) = (text(key), text(value));
        match (key.strip_prefix(&prefix), value.parse::<usize>()) {
            (None, _) => {}
            (Some("use_tf32"), Ok(flag @ (0 | 1))) => options.use_tf32 = flag == 1,
            (Some("gpu_mem_limit"), Ok(bytes)) => options.memory_limit = Some(bytes),
            (Some(key), _) => {
                let known = "the options are use_tf32 (0 or 1) and gpu_mem_limit (in bytes)";
                return Err(Error::Input(format!("{key} = {value:?} is not understood; {known}")));
            }
        }
    }
    Ok(options)
}

unsafe extern "C" fn release_provider(_: *mut Factory, provider: *mut Provider) {
    api::release(provider);
}

unsafe extern "C" fn create_allocator(
    this: *mut Factory,
    memory: *const OrtMemoryInfo,
    _options: *const OrtKeyValuePairs,
    out: *mut *mut OrtAllocator,
) -> OrtStatusPtr {
    guard(|| {
        // Without one of ours, ONNX Runtime takes its own allocator for the host.
        let card = memory.as_ref().and_then(|memory| (*this).cards.find((ep().MemoryInfo_GetMemoryDevice)(memory)));
        let allocator = card.map(|card| Allocator::new(card, (*this).logger));
        *out = allocator.map_or(std::ptr::null_mut(), |allocator| Box::into_raw(Box::new(allocator)).cast());
        Ok(())
    })
}

unsafe extern "C" fn release_allocator(_: *mut Factory, allocator: *mut OrtAllocator) {
    api::release(allocator.cast::<Allocator>());
}

unsafe extern "C" fn create_transfer(this: *mut Factory, out: *mut *mut c_void) -> OrtStatusPtr {
    *out = Box::into_raw(Box::new(Copier::new((*this).cards.clone()))).cast();
    OrtStatusPtr::default()
}
