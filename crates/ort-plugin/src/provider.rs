//! One session's provider: claims the nodes that Sardonyx supports, and runs each part as a session of ours.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use ort_sys::*;
use sardonyx::{Binding, DType, Data, Destination, Device, DeviceTensor, Error, Gpu, Item, Options, Result, Session};

use crate::api::{self, call, extent, get, guard, list, slice, text};
use crate::graph::{self, Weights};
use crate::{abi, blocks, partition};

/// A larger output is downloaded in chunks, so that its copy on the host overlaps that from the GPU.
const MOST_HELD_BYTES: usize = 1 << 20;

#[repr(C)]
pub struct Provider {
    callbacks: abi::Ep<Self, Part>,
    options: Options,
    kernels: *const c_void,
    logger: *const OrtLogger,
    /// Whether one part takes all of the model's inputs and makes all of its outputs.
    is_whole: AtomicBool,
    /// Starts CUDA while ONNX Runtime reads the model. A failure is left for the first part to report.
    starting: Option<JoinHandle<()>>,
}

impl Drop for Provider {
    fn drop(&mut self) {
        // The library may be unloaded next.
        let _ = self.starting.take().map(JoinHandle::join);
    }
}

impl Provider {
    pub fn new(options: Options, kernels: *const c_void, logger: *const OrtLogger) -> Self {
        let callbacks = abi::Ep {
            version: abi::VERSION,
            GetName: crate::factory::name,
            GetCapability: claim,
            Compile: compile,
            ReleaseNodeComputeInfos: release_parts,
            _layout_and_options: [0; 3],
            OnRunStart: start_run,
            OnRunEnd: end_run,
            _allocator_stream_and_compatibility: [0; 3],
            GetKernelRegistry: kernel_registry,
            _is_concurrent_run_supported: 0,
        };
        let wanted = options.clone();
        let starting = std::thread::Builder::new().spawn(move || drop(wanted.choose_gpu())).ok();
        Self { callbacks, options, kernels, logger, is_whole: false.into(), starting }
    }
}

unsafe extern "C" fn kernel_registry(this: *mut Provider, out: *mut *const c_void) -> OrtStatusPtr {
    *out = (*this).kernels;
    OrtStatusPtr::default()
}

unsafe extern "C" fn start_run(this: *mut Provider, _: *const OrtRunOptions) -> OrtStatusPtr {
    if (*this).is_whole.load(Ordering::Relaxed) {
        blocks::start_run();
    }
    OrtStatusPtr::default()
}

unsafe extern "C" fn end_run(_: *mut Provider, _: *const OrtRunOptions, _synchronize: bool) -> OrtStatusPtr {
    guard(blocks::end_run)
}

unsafe extern "C" fn claim(this: *mut Provider, graph: *const OrtGraph, claims: *mut c_void) -> OrtStatusPtr {
    guard(|| {
        // A branch or a loop is claimed whole or not at all.
        if !get!(ort.Graph_GetParentNode(graph))?.is_null() {
            return Ok(());
        }
        let nodes = list!(graph, Graph_GetNumNodes, Graph_GetNodes)?;
        let mut described = Vec::new();
        for &node in &nodes {
            let is_free = text(get!(ort.Node_GetEpName(node))?).is_empty();
            let verdict = if is_free { check(graph, node) } else { Ok(()) };
            if let Err(reason) = &verdict {
                let (name, operator) =
                    (text(get!(ort.Node_GetName(node))?), text(get!(ort.Node_GetOperatorType(node))?));
                let message = format!("Sardonyx declines {name:?} ({operator}): {reason}");
                api::log((*this).logger, OrtLoggingLevel::ORT_LOGGING_LEVEL_WARNING, &message)?;
            }
            let (inputs, outputs) = (graph::names(&graph::reads(node)?)?, graph::names(&graph::writes(node)?)?);
            described.push(partition::Node { supported: is_free && verdict.is_ok(), inputs, outputs });
        }
        let outputs = graph::names(&list!(graph, Graph_GetNumOutputs, Graph_GetOutputs)?)?;
        (*this).is_whole.store(partition::is_whole(&described, &outputs), Ordering::Relaxed);
        let options = abi::FusionOptions { version: abi::VERSION, drop_constant_initializers: true };
        for part in partition::parts(&described) {
            let members: Vec<_> = part.into_iter().map(|position| nodes[position]).collect();
            call!(ep.EpGraphSupportInfo_AddNodesToFuse(claims, members.as_ptr(), members.len(), &options))?;
        }
        Ok(())
    })
}

/// Loads a model of this node alone, which fails as a session would.
unsafe fn check(graph: *const OrtGraph, node: *const OrtNode) -> Result<()> {
    let (mut inputs, outputs) = (Vec::new(), graph::writes(node)?);
    for value in graph::reads(node)? {
        if !graph::is_constant(value)? && !inputs.contains(&value) {
            inputs.push(value);
        }
    }
    let model = graph::model(graph, &[node], &inputs, &outputs, Weights::Borrowed)?;
    Session::from_model(model, &Options { device: Device::Cpu, ..Options::default() }).map(drop)
}

/// The nodes that ONNX Runtime has fused into one.
#[repr(C)]
pub struct Part {
    callbacks: abi::NodeComputeInfo<Self>,
    session: Session,
}

unsafe extern "C" fn compile(
    this: *mut Provider,
    graphs: *const *const OrtGraph,
    fused: *const *const OrtNode,
    count: usize,
    out: *mut *mut Part,
    _context_nodes: *mut *mut OrtNode,
) -> OrtStatusPtr {
    guard(|| {
        let part = |(&graph, &fused): (&*const OrtGraph, &*const OrtNode)| {
            let nodes = list!(graph, Graph_GetNumNodes, Graph_GetNodes)?;
            let model = graph::model(graph, &nodes, &graph::reads(fused)?, &graph::writes(fused)?, Weights::Copied)?;
            let callbacks = abi::NodeComputeInfo {
                version: abi::VERSION,
                CreateState: no_state,
                Compute: run,
                ReleaseState: ignore,
            };
            Ok(Box::new(Part { callbacks, session: Session::from_model(model, &(*this).options)? }))
        };
        let parts = slice(graphs, count).iter().zip(slice(fused, count)).map(part).collect::<Result<Vec<_>>>()?;
        for (position, part) in parts.into_iter().enumerate() {
            *out.add(position) = Box::into_raw(part);
        }
        Ok(())
    })
}

unsafe extern "C" fn release_parts(_: *mut Provider, parts: *const *mut Part, count: usize) {
    for &part in slice(parts, count) {
        api::release(part);
    }
}

unsafe extern "C" fn no_state(_: *mut Part, _: *mut c_void, state: *mut *mut c_void) -> OrtStatusPtr {
    *state = std::ptr::null_mut();
    OrtStatusPtr::default()
}

extern "C" fn ignore(_: *mut Part, _: *mut c_void) {}

unsafe extern "C" fn run(this: *mut Part, _: *mut c_void, context: *mut OrtKernelContext) -> OrtStatusPtr {
    guard(|| {
        let session = &(*this).session;
        let gpu = session.gpu().ok_or_else(|| Error::Internal("a part has no GPU".into()))?;
        let input = |index| {
            let buffer = view(gpu, get!(ort.KernelContext_GetInput(context, index))?)?;
            Ok(Item::Tensor(match blocks::stand_in(buffer.address()) {
                Some(bytes) => Data::Host(bytes.reinterpret(buffer.dtype(), buffer.shape())?),
                None => Data::Device(buffer),
            }))
        };
        let inputs: Vec<_> = (0..session.inputs().len()).map(input).collect::<Result<_>>()?;
        // A caller whose inputs are on the host nearly always wants the outputs there.
        let from_host = inputs.iter().any(|input| matches!(input, Item::Tensor(Data::Host(_))));
        // The run that calls this ends before the context does, and stays on this thread.
        let (address, own_gpu) = (context.expose_provenance(), gpu.clone());
        let supply = move |index: usize, _: DType, shape: &[usize]| {
            let buffer = output(&own_gpu, std::ptr::with_exposed_provenance_mut(address), index, shape)?;
            let is_held = from_host && buffer.bytes() <= MOST_HELD_BYTES && blocks::can_wait(buffer.address());
            Ok(if is_held { Destination::Host } else { Destination::Into(buffer) })
        };
        let outputs = vec![Destination::Supplied(sardonyx::Supplier(Arc::new(supply))); session.outputs().len()];
        for (index, result) in session.run_bound(&Binding { inputs, outputs })?.into_iter().enumerate() {
            if let Item::Tensor(Data::Host(tensor)) = result {
                blocks::hold_output(output(gpu, context, index, tensor.shape())?, tensor);
            }
        }
        Ok(())
    })
}

/// The buffer of a part's output, which ONNX Runtime allocates when it is first asked for.
unsafe fn output(gpu: &Gpu, context: *mut OrtKernelContext, index: usize, shape: &[usize]) -> Result<DeviceTensor> {
    view(gpu, get!(ort.KernelContext_GetOutput(context, index, shape.as_ptr().cast(), shape.len()))?)
}

/// One of ONNX Runtime's tensors, which it has put on the provider's GPU.
unsafe fn view(gpu: &Gpu, value: *const OrtValue) -> Result<DeviceTensor> {
    let (code, shape) = api::layout(value)?;
    let dtype =
        DType::from_onnx_code(code).ok_or_else(|| Error::Input(format!("a tensor has the ONNX type {code}")))?;
    let shape: Vec<_> = shape.into_iter().map(|size| size as usize).collect();
    DeviceTensor::from_raw(gpu, extent(value)?.0 as u64, dtype, &shape, Arc::new(()))
}
