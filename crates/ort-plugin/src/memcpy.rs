//! The kernels for the copy nodes that ONNX Runtime puts between our parts of a model and those on the host.

use std::ffi::c_void;
use std::ptr::from_ref;

use ort_sys::*;
use sardonyx::{DType, Result};

use crate::api::{self, Owned, call, ep, get, guard};
use crate::memory::Cards;
use crate::{NAME, abi};

#[repr(C)]
struct Memcpy {
    callbacks: abi::Kernel<Self>,
    cards: *const Cards,
}

/// A registry of both kernels, which `cards` must outlive.
pub unsafe fn registry(cards: &Cards) -> Result<Owned<c_void>> {
    let registry = Owned(get!(ep.CreateKernelRegistry())?, |registry| (ep().ReleaseKernelRegistry)(registry));
    // An older ONNX Runtime lacks some of our types.
    let types: Vec<_> =
        DType::ALL.iter().filter_map(|&dtype| get!(ep.GetTensorDataType(api::ort_code(dtype))).ok()).collect();
    for (operator, from_host) in [(c"MemcpyFromHost", true), (c"MemcpyToHost", false)] {
        let builder = Owned(get!(ep.CreateKernelDefBuilder())?, |builder| (ep().ReleaseKernelDefBuilder)(builder));
        call!(ep.KernelDefBuilder_SetOperatorType(builder.0, operator.as_ptr()))?;
        call!(ep.KernelDefBuilder_SetDomain(builder.0, c"".as_ptr()))?;
        call!(ep.KernelDefBuilder_SetSinceVersion(builder.0, 1, i32::MAX))?;
        call!(ep.KernelDefBuilder_SetExecutionProvider(builder.0, NAME.as_ptr()))?;
        call!(ep.KernelDefBuilder_AddTypeConstraint(builder.0, c"T".as_ptr(), types.as_ptr(), types.len()))?;
        if from_host {
            call!(ep.KernelDefBuilder_SetInputMemType(builder.0, 0, OrtMemType::OrtMemTypeCPUInput))?;
        } else {
            call!(ep.KernelDefBuilder_SetOutputMemType(builder.0, 0, OrtMemType::OrtMemTypeCPUOutput))?;
        }
        let definition = Owned(get!(ep.KernelDefBuilder_Build(builder.0))?, |it| (ep().ReleaseKernelDef)(it));
        call!(ep.KernelRegistry_AddKernel(registry.0, definition.0, create, from_ref(cards).cast_mut().cast()))?;
    }
    Ok(registry)
}

unsafe extern "C" fn create(cards: *mut c_void, _: *const OrtKernelInfo, out: *mut *mut c_void) -> OrtStatusPtr {
    let callbacks =
        abi::Kernel { version: abi::VERSION, flags: 0, Compute: compute, Release: api::release, _prepacking: [0; 2] };
    *out = Box::into_raw(Box::new(Memcpy { callbacks, cards: cards.cast() })).cast();
    OrtStatusPtr::default()
}

unsafe extern "C" fn compute(this: *mut Memcpy, context: *mut OrtKernelContext) -> OrtStatusPtr {
    guard(|| {
        let input = get!(ort.KernelContext_GetInput(context, 0))?;
        let (_, shape) = api::layout(input)?;
        (*(*this).cards).copy([(input, get!(ort.KernelContext_GetOutput(context, 0, shape.as_ptr(), shape.len()))?)])
    })
}
