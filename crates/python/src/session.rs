//! Sessions and bindings: the calls that are made for every run, with Python's lock released while the model runs.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::{IntoPyDict, PyBytes, PyDict, PyList, PyString};
use sardonyx::{Data, Destination, Device, Item, Options, Value};

use crate::device::{DeviceTensor, follow_stream};
use crate::errors::{InvalidArgument, Raise};
use crate::values;

/// Does slow work with Python's lock released, and says so on a terminal once a second has gone by.
pub fn slowly<T: Send>(py: Python<'_>, activity: &'static str, work: impl FnOnce() -> T + Send) -> T {
    py.detach(|| sardonyx::command::with_progress(activity, Duration::from_secs(1), work))
}

pub const LOADING: &str = "sardonyx: loading the model";

pub fn named_device(device: &str, device_id: usize) -> Device {
    match device {
        "cpu" => Device::Cpu,
        "cuda" => Device::Cuda(device_id),
        "cuda_or_cpu" => Device::CudaOrCpu(device_id),
        _ => Device::Auto,
    }
}

/// A session, and whether its first run, which compiles, has begun.
#[pyclass(frozen, module = "sardonyx._native")]
pub struct Session(sardonyx::Session, AtomicBool);

#[pymethods]
impl Session {
    #[new]
    #[pyo3(signature = (
        model, *, device, sizes, external_data, profile, cpu_threads,
        device_id = 0, use_tf32 = 0, gpu_mem_limit = None, user_compute_stream = None,
    ))]
    #[allow(clippy::too_many_arguments, reason = "Python names each of them")]
    fn new(
        model: &Bound<PyAny>,
        device: &str,
        sizes: HashMap<String, usize>,
        external_data: Option<PathBuf>,
        profile: bool,
        cpu_threads: usize,
        device_id: usize,
        use_tf32: u8,
        gpu_mem_limit: Option<usize>,
        user_compute_stream: Option<usize>,
    ) -> PyResult<Self> {
        let device = named_device(device, device_id);
        let sizes = sizes.into_iter().collect();
        let options =
            Options { device, use_tf32: use_tf32 != 0, memory_limit: gpu_mem_limit, cpu_threads, sizes, external_data };
        let session = if let Ok(bytes) = model.cast::<PyBytes>().map(PyBytesMethods::as_bytes) {
            slowly(model.py(), LOADING, || sardonyx::Session::from_bytes(bytes.to_vec(), &options)).raise()?
        } else {
            let path: PathBuf = model.extract()?;
            slowly(model.py(), LOADING, || sardonyx::Session::open(path, &options)).raise()?
        };
        if let Some((gpu, stream)) = session.gpu().zip(user_compute_stream) {
            follow_stream(gpu, stream)?;
        }
        if profile {
            session.start_profile();
        }
        Ok(Self(session, false.into()))
    }

    #[getter]
    fn device_id(&self) -> Option<usize> {
        self.0.gpu().map(|gpu| gpu.properties().ordinal)
    }

    #[getter]
    fn warning(&self) -> Option<&str> {
        self.0.warning()
    }

    fn inputs<'py>(&self, py: Python<'py>, with_default: bool) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let ports = self.0.inputs().iter().filter(|port| port.default.is_some() == with_default);
        ports.map(|port| values::describe(py, port)).collect()
    }

    fn outputs<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        self.0.outputs().iter().map(|port| values::describe(py, port)).collect()
    }

    fn metadata<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let about = self.0.metadata();
        let texts = [
            ("producer_name", &about.producer),
            ("graph_name", &about.graph_name),
            ("graph_description", &about.graph_description),
            ("domain", &about.domain),
            ("description", &about.description),
        ];
        let fields = texts.into_py_dict(py)?;
        fields.set_item("version", about.version)?;
        fields.set_item("custom_metadata_map", about.properties.iter().cloned().into_py_dict(py)?)?;
        Ok(fields)
    }

    /// With `follow_inputs`, the outputs stay on the GPU if an input is there.
    fn run<'py>(
        &self,
        names: Option<Vec<PyBackedStr>>,
        feed: &Bound<'py, PyAny>,
        options: Option<&Bound<PyAny>>,
        follow_inputs: bool,
    ) -> PyResult<Bound<'py, PyList>> {
        let (py, session, mut binding) = (feed.py(), &self.0, self.0.binding());
        let feed = match feed.cast::<PyDict>() {
            Ok(dict) => dict.clone(),
            Err(_) => PyDict::from_sequence(&feed.call_method0("items")?)?,
        };
        for (name, given) in feed {
            let index = session.input_index(name.cast::<PyString>()?.to_str()?).raise()?;
            binding.inputs[index] = values::to_input(&given, &session.inputs()[index])?.0;
        }
        let order: Vec<_> = match names.filter(|names| !names.is_empty()) {
            Some(names) => names.iter().map(|name| session.output_index(name)).collect::<Result<_, _>>().raise()?,
            None => (0..session.outputs().len()).collect(),
        };
        let on_device = |value: &Value| matches!(value, Item::Tensor(Data::Device(_)));
        let stay = follow_inputs && session.gpu().is_some() && binding.inputs.iter().any(on_device);
        for &index in &order {
            binding.outputs[index] = if stay { Destination::Device } else { Destination::Host };
        }
        let results = self.run_detached(py, &binding, options)?;
        let wanted: Vec<_> = order.iter().map(|&index| results[index].clone()).collect();
        drop(results);
        PyList::new(py, wanted.into_iter().map(|value| values::from_output(py, value)).collect::<PyResult<Vec<_>>>()?)
    }

    fn binding(this: &Bound<Self>) -> Binding {
        let bound = this.get().0.binding();
        Binding { session: this.clone().unbind(), bound, unshared: Vec::new(), order: Vec::new(), results: None }
    }

    fn run_bound(this: &Bound<Self>, binding: &Bound<Binding>, options: Option<&Bound<PyAny>>) -> PyResult<()> {
        let busy = |_| InvalidArgument::new_err("the binding is in use by another thread; give each thread its own");
        let (py, binding) = (this.py(), &mut *binding.try_borrow_mut().map_err(busy)?);
        if !binding.session.is(this) {
            return Err(InvalidArgument::new_err("the binding belongs to another session"));
        }
        if binding.order.is_empty() {
            return Err(InvalidArgument::new_err("no output is bound"));
        }
        for (index, given) in &binding.unshared {
            binding.bound.inputs[*index] = values::to_input(given.bind(py), &this.get().0.inputs()[*index])?.0;
        }
        binding.results = None;
        let mut results = this.get().run_detached(py, &binding.bound, options)?;
        let mut converted = Vec::with_capacity(binding.order.len());
        for (index, buffer) in &binding.order {
            converted.push(match buffer {
                Some(buffer) => buffer.clone_ref(py).into_any(),
                None => values::from_output(py, std::mem::replace(&mut results[*index], Item::None))?.unbind(),
            });
        }
        binding.results = Some(converted);
        Ok(())
    }

    fn end_profiling(&self) -> Option<String> {
        self.0.finish_profile().map(|profile| profile.trace())
    }
}

impl Session {
    /// A long run takes the lock back now and then, to see `RunOptions.terminate` and signals such as Ctrl-C.
    fn run_detached(
        &self,
        py: Python<'_>,
        binding: &sardonyx::Binding,
        options: Option<&Bound<PyAny>>,
    ) -> PyResult<Vec<Value>> {
        const BETWEEN_LOOKS: Duration = Duration::from_millis(50);
        let options = options.map(Bound::as_unbound);
        let terminate =
            |py: Python<'_>| options.map_or(Ok(false), |it| it.getattr(py, intern!(py, "terminate"))?.is_truthy(py));
        let terminated = terminate(py)?;
        let run = || {
            let (last_look, raised) = (Cell::new(Instant::now()), RefCell::new(None));
            let cancelled = || {
                if terminated || last_look.get().elapsed() < BETWEEN_LOOKS {
                    return terminated;
                }
                let answer = Python::attach(|py| py.check_signals().and_then(|()| terminate(py)));
                last_look.set(Instant::now());
                answer.map_err(|error| raised.replace(Some(error))).unwrap_or(true)
            };
            let results = self.0.run_until(binding, &cancelled);
            raised.take().map_or_else(|| results.raise(), Err)
        };
        let has_run = self.1.swap(true, Ordering::Relaxed);
        if has_run { py.detach(run) } else { slowly(py, "sardonyx: compiling and running", run) }
    }
}

/// Names are resolved and objects converted when they are bound, so that a run has nothing left to look up.
#[pyclass(module = "sardonyx._native")]
pub struct Binding {
    session: Py<Session>,
    bound: sardonyx::Binding,
    /// The inputs that had to be copied, which each run copies again.
    unshared: Vec<(usize, Py<PyAny>)>,
    /// The outputs in the order in which they were bound, with the caller's buffers.
    order: Vec<(usize, Option<Py<DeviceTensor>>)>,
    results: Option<Vec<Py<PyAny>>>,
}

#[pymethods]
impl Binding {
    fn bind_input(&mut self, name: &str, given: &Bound<PyAny>) -> PyResult<()> {
        let session = &self.session.get().0;
        let index = session.input_index(name).raise()?;
        let (value, shared) = values::to_input(given, &session.inputs()[index])?;
        self.bound.inputs[index] = value;
        self.unshared.retain(|(other, _)| *other != index);
        self.unshared.extend((!shared).then(|| (index, given.clone().unbind())));
        Ok(())
    }

    /// `place` is a buffer, the number of the GPU that gets a new one in each run, or `None` for the host.
    fn bind_output(&mut self, name: &str, place: Option<&Bound<PyAny>>) -> PyResult<()> {
        let session = self.session.get();
        let index = session.0.output_index(name).raise()?;
        let buffer = place.and_then(|place| place.cast::<DeviceTensor>().ok());
        self.bound.outputs[index] = match (place, buffer) {
            (None, _) => Destination::Host,
            (_, Some(buffer)) => Destination::Into(buffer.get().0.clone()),
            (Some(ordinal), None) if session.device_id() == Some(ordinal.extract()?) => Destination::Device,
            (Some(ordinal), None) => {
                let reason = format!("output {name:?} is bound to GPU {ordinal}, but the session does not run there");
                return Err(InvalidArgument::new_err(reason));
            }
        };
        let entry = (index, buffer.map(|buffer| buffer.clone().unbind()));
        match self.order.iter_mut().find(|(other, _)| *other == index) {
            Some(earlier) => *earlier = entry,
            None => self.order.push(entry),
        }
        self.results = None;
        Ok(())
    }

    fn outputs<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let Some(results) = &self.results else {
            return Err(InvalidArgument::new_err("the model has not run since these outputs were bound"));
        };
        let ports = self.session.get().0.outputs();
        self.order.iter().map(|(index, _)| &ports[*index].name).zip(results).into_py_dict(py)
    }

    fn synchronize_device(&self, py: Python<'_>) -> PyResult<()> {
        self.session.get().0.gpu().map_or(Ok(()), |gpu| py.detach(|| gpu.synchronize()).raise())
    }

    fn clear_inputs(&mut self) {
        self.bound.inputs.fill(Item::None);
        self.unshared.clear();
    }

    fn clear_outputs(&mut self) {
        self.bound.outputs.fill(Destination::Skip);
        self.order.clear();
        self.results = None;
    }
}
