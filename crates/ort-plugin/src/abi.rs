//! The layouts of ONNX Runtime 1.24's plugin interface, which `ort-sys` lacks. A slot that we don't use is an `Unused`.
//!
//! ONNX Runtime hands each table of callbacks back to them, so the table is the first field of the object, `T`.
#![allow(non_snake_case, reason = "the names in onnxruntime_ep_c_api.h")]

use std::ffi::{c_char, c_void};

use ort_sys::*;

pub const VERSION: u32 = 24;

pub type Unused = usize;
type Status = OrtStatusPtr;
type Opaque = c_void;

#[repr(C)]
pub struct EpApi {
    pub CreateEpDevice: unsafe extern "C" fn(
        factory: *mut Opaque,
        hardware: *const OrtHardwareDevice,
        metadata: *const OrtKeyValuePairs,
        options: *const OrtKeyValuePairs,
        out: *mut *mut OrtEpDevice,
    ) -> Status,
    _release_ep_device: Unused,
    pub EpGraphSupportInfo_AddNodesToFuse:
        unsafe extern "C" fn(*mut Opaque, *const *const OrtNode, usize, *const FusionOptions) -> Status,
    _add_single_node_and_node_name: [Unused; 2],
    pub EpDevice_AddAllocatorInfo: unsafe extern "C" fn(*mut OrtEpDevice, *const OrtMemoryInfo) -> Status,
    pub MemoryInfo_GetMemoryDevice: unsafe extern "C" fn(*const OrtMemoryInfo) -> *const Opaque,
    pub Value_GetMemoryDevice: unsafe extern "C" fn(*const OrtValue) -> *const Opaque,
    pub MemoryDevice_AreEqual: unsafe extern "C" fn(*const Opaque, *const Opaque) -> bool,
    pub MemoryDevice_GetDeviceType: unsafe extern "C" fn(*const Opaque) -> i32,
    _memory_device_and_stream_getters: [Unused; 6],
    pub CreateHardwareDevice: unsafe extern "C" fn(
        kind: OrtHardwareDeviceType,
        vendor_id: u32,
        device_id: u32,
        vendor: *const c_char,
        metadata: *const OrtKeyValuePairs,
        out: *mut *mut OrtHardwareDevice,
    ) -> Status,
    pub ReleaseHardwareDevice: unsafe extern "C" fn(*mut OrtHardwareDevice),
    pub CreateKernelRegistry: unsafe extern "C" fn(*mut *mut Opaque) -> Status,
    pub ReleaseKernelRegistry: unsafe extern "C" fn(*mut Opaque),
    pub KernelRegistry_AddKernel: unsafe extern "C" fn(*mut Opaque, *const Opaque, CreateKernel, *mut Opaque) -> Status,
    pub CreateKernelDefBuilder: unsafe extern "C" fn(*mut *mut Opaque) -> Status,
    pub ReleaseKernelDefBuilder: unsafe extern "C" fn(*mut Opaque),
    pub KernelDefBuilder_SetOperatorType: unsafe extern "C" fn(*mut Opaque, *const c_char) -> Status,
    pub KernelDefBuilder_SetDomain: unsafe extern "C" fn(*mut Opaque, *const c_char) -> Status,
    pub KernelDefBuilder_SetSinceVersion: unsafe extern "C" fn(*mut Opaque, i32, i32) -> Status,
    pub KernelDefBuilder_SetExecutionProvider: unsafe extern "C" fn(*mut Opaque, *const c_char) -> Status,
    pub KernelDefBuilder_SetInputMemType: unsafe extern "C" fn(*mut Opaque, usize, OrtMemType) -> Status,
    pub KernelDefBuilder_SetOutputMemType: unsafe extern "C" fn(*mut Opaque, usize, OrtMemType) -> Status,
    pub KernelDefBuilder_AddTypeConstraint:
        unsafe extern "C" fn(*mut Opaque, *const c_char, *const *const Opaque, usize) -> Status,
    _aliases: [Unused; 2],
    pub KernelDefBuilder_Build: unsafe extern "C" fn(*mut Opaque, *mut *mut Opaque) -> Status,
    pub ReleaseKernelDef: unsafe extern "C" fn(*mut Opaque),
    _kernel_def_getters: [Unused; 6],
    pub GetTensorDataType: unsafe extern "C" fn(i32, *mut *const Opaque) -> Status,
}

pub type CreateKernel = unsafe extern "C" fn(*mut Opaque, *const OrtKernelInfo, *mut *mut Opaque) -> Status;

#[repr(C)]
pub struct FusionOptions {
    pub version: u32,
    pub drop_constant_initializers: bool,
}

#[repr(C)]
pub struct Factory<T, Ep> {
    pub version: u32,
    pub GetName: extern "C" fn(*const T) -> *const c_char,
    pub GetVendor: extern "C" fn(*const T) -> *const c_char,
    pub GetSupportedDevices: unsafe extern "C" fn(
        this: *mut T,
        hardware: *const *const OrtHardwareDevice,
        hardware_count: usize,
        out: *mut *mut OrtEpDevice,
        room: usize,
        count: *mut usize,
    ) -> Status,
    pub CreateEp: unsafe extern "C" fn(
        this: *mut T,
        hardware: *const *const OrtHardwareDevice,
        metadata: *const *const OrtKeyValuePairs,
        count: usize,
        options: *const OrtSessionOptions,
        logger: *const OrtLogger,
        out: *mut *mut Ep,
    ) -> Status,
    pub ReleaseEp: unsafe extern "C" fn(*mut T, *mut Ep),
    pub GetVendorId: extern "C" fn(*const T) -> u32,
    pub GetVersion: extern "C" fn(*const T) -> *const c_char,
    pub _validate_compatibility: Unused,
    pub CreateAllocator:
        unsafe extern "C" fn(*mut T, *const OrtMemoryInfo, *const OrtKeyValuePairs, *mut *mut OrtAllocator) -> Status,
    pub ReleaseAllocator: unsafe extern "C" fn(*mut T, *mut OrtAllocator),
    pub CreateDataTransfer: unsafe extern "C" fn(*mut T, *mut *mut Opaque) -> Status,
    pub IsStreamAware: extern "C" fn(*const T) -> bool,
    pub _streams_interop_and_custom_operators: [Unused; 5],
}

#[repr(C)]
pub struct Ep<T, Info> {
    pub version: u32,
    pub GetName: extern "C" fn(*const T) -> *const c_char,
    pub GetCapability: unsafe extern "C" fn(*mut T, *const OrtGraph, *mut Opaque) -> Status,
    pub Compile: unsafe extern "C" fn(
        this: *mut T,
        graphs: *const *const OrtGraph,
        fused: *const *const OrtNode,
        count: usize,
        out: *mut *mut Info,
        context_nodes: *mut *mut OrtNode,
    ) -> Status,
    pub ReleaseNodeComputeInfos: unsafe extern "C" fn(*mut T, *const *mut Info, usize),
    pub _layout_and_options: [Unused; 3],
    pub OnRunStart: unsafe extern "C" fn(*mut T, *const OrtRunOptions) -> Status,
    pub OnRunEnd: unsafe extern "C" fn(*mut T, *const OrtRunOptions, bool) -> Status,
    pub _allocator_stream_and_compatibility: [Unused; 3],
    pub GetKernelRegistry: unsafe extern "C" fn(*mut T, *mut *const Opaque) -> Status,
    pub _is_concurrent_run_supported: Unused,
}

#[repr(C)]
pub struct NodeComputeInfo<T> {
    pub version: u32,
    pub CreateState: unsafe extern "C" fn(*mut T, *mut Opaque, *mut *mut Opaque) -> Status,
    pub Compute: unsafe extern "C" fn(*mut T, *mut Opaque, *mut OrtKernelContext) -> Status,
    pub ReleaseState: extern "C" fn(*mut T, *mut Opaque),
}

#[repr(C)]
pub struct DataTransfer<T> {
    pub version: u32,
    pub Release: unsafe extern "C" fn(*mut T),
    pub CanCopy: unsafe extern "C" fn(*const T, *const Opaque, *const Opaque) -> bool,
    pub CopyTensors:
        unsafe extern "C" fn(*mut T, *const *const OrtValue, *const *mut OrtValue, *mut *mut Opaque, usize) -> Status,
}

#[repr(C)]
pub struct Kernel<T> {
    pub version: u32,
    pub flags: u32,
    pub Compute: unsafe extern "C" fn(*mut T, *mut OrtKernelContext) -> Status,
    pub Release: unsafe extern "C" fn(*mut T),
    pub _prepacking: [Unused; 2],
}
