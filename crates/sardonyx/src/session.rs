//! A loaded model, and the ways to run it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use rustc_hash::FxHashMap;
use sardonyx_cuda::Gpu;
use sardonyx_ir::{bail, ensure};
use sardonyx_onnx::Model;

use crate::engine::{Engine, refuse_if_unable};
use crate::profile::{Profile, Recorder};
use crate::{Data, Destination, Error, Item, Metadata, Options, Port, Result, Size, Tensor, Value};

/// A loaded ONNX model. Any number of threads may run it at once.
pub struct Session {
    engine: Engine,
    gpu: Option<Gpu>,
    warning: Option<String>,
    input_names: FxHashMap<String, usize>,
    output_names: FxHashMap<String, usize>,
    recorder: Recorder,
}

impl Session {
    /// Loads a model file, and the external data beside it. The files must not change while the session lives.
    pub fn open(path: impl AsRef<Path>, options: &Options) -> Result<Self> {
        contain_panic(|| Self::load(|| Model::open(path.as_ref()), options))
    }

    /// Loads a model from the bytes of its file.
    pub fn from_bytes(bytes: Vec<u8>, options: &Options) -> Result<Self> {
        contain_panic(|| Self::load(|| Model::from_bytes(bytes, options.external_data.as_deref()), options))
    }

    #[doc(hidden)]
    pub fn from_model(model: Model, options: &Options) -> Result<Self> {
        Ok(Self::new(prepare(model, options)?, options.choose_gpu()?, options))
    }

    /// CUDA starts while the model is read and checked.
    fn load(read: impl FnOnce() -> Result<Model>, options: &Options) -> Result<Self> {
        tracing::debug!("loading a model");
        let (model, device) = sardonyx_cuda::join(|| prepare(read()?, options), || options.choose_gpu());
        Ok(Self::new(model?, device?, options))
    }

    fn new(model: Model, (gpu, warning): (Option<Gpu>, Option<String>), options: &Options) -> Self {
        if let Some(warning) = &warning {
            tracing::warn!("{warning}");
        }
        let number = |ports: &[Port]| ports.iter().map(|port| port.name.clone()).zip(0..).collect();
        let (input_names, output_names) = (number(&model.inputs), number(&model.outputs));
        let engine = Engine::new(model, gpu.clone(), options);
        Self { engine, gpu, warning, input_names, output_names, recorder: Recorder::default() }
    }

    /// The model's inputs. One with a default may be left out of a run.
    pub fn inputs(&self) -> &[Port] {
        &self.engine.model().inputs
    }

    /// The model's outputs.
    pub fn outputs(&self) -> &[Port] {
        &self.engine.model().outputs
    }

    /// What the model says about itself.
    pub fn metadata(&self) -> &Metadata {
        &self.engine.model().metadata
    }

    /// The GPU that runs the model, or `None` if the CPU does.
    pub fn gpu(&self) -> Option<&Gpu> {
        self.gpu.as_ref()
    }

    /// Why the CPU runs the model although a GPU is present or was wished for. It is also logged through `tracing`.
    pub fn warning(&self) -> Option<&str> {
        self.warning.as_deref()
    }

    /// The position of an input among [`Self::inputs`].
    pub fn input_index(&self, name: &str) -> Result<usize> {
        self.input_names.get(name).copied().ok_or_else(|| unknown("input", name, self.inputs()))
    }

    /// The position of an output among [`Self::outputs`].
    pub fn output_index(&self, name: &str) -> Result<usize> {
        self.output_names.get(name).copied().ok_or_else(|| unknown("output", name, self.outputs()))
    }

    /// Computes every output from host tensors. For GPU memory, sequences or only some outputs, see [`Binding`].
    pub fn run<'a>(&self, inputs: impl IntoIterator<Item = (&'a str, Tensor)>) -> Result<Vec<Tensor>> {
        let mut binding = self.binding();
        for (name, tensor) in inputs {
            binding.inputs[self.input_index(name)?] = Item::Tensor(Data::Host(tensor));
        }
        binding.outputs.fill(Destination::Host);
        let plain = |(value, port): (_, &Port)| match value {
            Item::Tensor(Data::Host(tensor)) => Ok(tensor),
            _ => bail!(Input, "output {:?} is no plain tensor, so it needs a run with a `Binding`", port.name),
        };
        self.run_bound(&binding)?.into_iter().zip(self.outputs()).map(plain).collect()
    }

    /// A binding with no input given and no output asked for.
    pub fn binding(&self) -> Binding {
        Binding {
            inputs: vec![Item::None; self.inputs().len()],
            outputs: vec![Destination::Skip; self.outputs().len()],
        }
    }

    /// Runs the model and waits for it. There is a value for each output, which is [`Item::None`] if it was skipped.
    pub fn run_bound(&self, binding: &Binding) -> Result<Vec<Value>> {
        self.run_until(binding, &|| false)
    }

    /// Like [`Self::run_bound`], but fails with [`Error::Cancelled`] once `cancelled` returns true. That is asked
    /// wherever the host takes a hand: at the start, after each data-dependent size, and on each trip of a loop.
    pub fn run_until(&self, binding: &Binding, cancelled: &dyn Fn() -> bool) -> Result<Vec<Value>> {
        let fits = (binding.inputs.len(), binding.outputs.len()) == (self.inputs().len(), self.outputs().len());
        ensure!(fits, Input, "the binding was made for another model");
        ensure!(!cancelled(), Cancelled, "the run was cancelled");
        self.recorder.time(|| contain_panic(|| self.engine.run(&binding.inputs, &binding.outputs, cancelled)))
    }

    /// Compiles for a run that will come. A failure is left for that run to report.
    #[cfg(feature = "generate")]
    pub(crate) fn prepare(&self, binding: &Binding) {
        let _ = contain_panic(|| self.engine.prepare(&binding.inputs, &binding.outputs));
    }

    /// Starts to time every run, and on a GPU every launch. Launches are then made one by one, which is slower.
    pub fn start_profile(&self) {
        self.recorder.start(self.gpu());
    }

    /// Stops the timing, and returns what it found, or `None` if it was not on.
    pub fn finish_profile(&self) -> Option<Profile> {
        self.recorder.finish(self.gpu())
    }
}

/// The model with the sizes that the options fix, if it can run.
fn prepare(mut model: Model, options: &Options) -> Result<Model> {
    for size in model.inputs.iter_mut().filter_map(|port| port.shape.as_mut()).flatten() {
        let named = |(name, _): &&(String, usize)| matches!(size, Size::Named(own) if own == name);
        if let Some(&(_, fixed)) = options.sizes.iter().rfind(named) {
            *size = Size::Fixed(fixed);
        }
    }
    refuse_if_unable(&model)?;
    tracing::debug!("checked the model");
    Ok(model)
}

/// A fault of ours fails one call, where a panic would end the caller's thread or pass Python's `except Exception`.
pub(crate) fn contain_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(Error::Internal(text.unwrap_or("a panic").to_owned()))
    })
}

pub(crate) fn unknown(kind: &str, name: &str, ports: &[Port]) -> Error {
    const SHOWN: usize = 20;
    let names: Vec<_> = ports.iter().filter(|port| port.default.is_none()).map(|port| &port.name).collect();
    let rest = if names.len() > SHOWN { format!(" and {} more", names.len() - SHOWN) } else { String::new() };
    Error::Input(format!("the model has no {kind} {name:?}; it has {:?}{rest}", &names[..names.len().min(SHOWN)]))
}

/// The inputs of a run and the places for its outputs, by position. One binding serves any number of runs, each of
/// which reads the buffers anew. An output may go [`Into`](Destination::Into) an input's buffer, as a cache does.
#[derive(Clone)]
pub struct Binding {
    /// A value for each of [`Session::inputs`]. [`Item::None`] takes the model's default, or is an absent optional.
    pub inputs: Vec<Value>,
    /// A destination for each of [`Session::outputs`].
    pub outputs: Vec<Destination>,
}
