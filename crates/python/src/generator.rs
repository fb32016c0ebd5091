//! Text generation, with Python's lock released while the model runs.

use std::cell::Cell;
use std::path::PathBuf;

use parking_lot::Mutex;
use pyo3::prelude::*;
use sardonyx::{Options, Sampling};

use crate::errors::Raise;
use crate::session::{LOADING, named_device, slowly};

#[pyclass(frozen, module = "sardonyx._native")]
pub struct Generator(sardonyx::Generator);

#[pymethods]
impl Generator {
    #[new]
    #[pyo3(signature = (folder, *, device, device_id = 0, use_tf32 = 0, gpu_mem_limit = None))]
    fn new(
        py: Python<'_>,
        folder: PathBuf,
        device: &str,
        device_id: usize,
        use_tf32: u8,
        gpu_mem_limit: Option<usize>,
    ) -> PyResult<Self> {
        let options = Options {
            device: named_device(device, device_id),
            use_tf32: use_tf32 != 0,
            memory_limit: gpu_mem_limit,
            ..Options::default()
        };
        slowly(py, LOADING, || sardonyx::Generator::open(folder, &options)).map(Self).raise()
    }

    #[getter]
    fn warning(&self) -> Option<&str> {
        self.0.session().warning()
    }

    fn encode(&self, text: &str) -> PyResult<Vec<u32>> {
        self.0.encode(text).raise()
    }

    fn encode_chat(&self, messages: Vec<(String, String)>) -> PyResult<Vec<u32>> {
        self.0.encode_chat(&messages.iter().map(|(role, text)| (&role[..], &text[..])).collect::<Vec<_>>()).raise()
    }

    fn generate(
        &self,
        py: Python<'_>,
        prompt: Vec<u32>,
        sampling: (usize, f32, usize, f32, u64, Vec<u32>),
    ) -> PyResult<Generation> {
        let (max_tokens, temperature, top_k, top_p, seed, stop_tokens) = sampling;
        let sampling = Sampling { max_tokens, temperature, top_k, top_p, seed, stop_tokens };
        py.detach(|| self.0.generate(&prompt, &sampling)).map(|tokens| Generation(Mutex::new(tokens))).raise()
    }
}

#[pyclass(frozen, module = "sardonyx._native")]
pub struct Generation(Mutex<sardonyx::Generation>);

#[pymethods]
impl Generation {
    /// A long prompt takes the lock back now and then, to see signals such as Ctrl-C.
    fn advance(&self, py: Python<'_>) -> PyResult<Option<(u32, String)>> {
        let token = py.detach(|| {
            let raised = Cell::new(None);
            let cancelled =
                || Python::attach(|py| py.check_signals()).map_err(|error| raised.set(Some(error))).is_err();
            let token = self.0.lock().next_until(&cancelled).transpose();
            raised.take().map_or_else(|| token.raise(), Err)
        });
        Ok(token?.map(|token| (token.id, token.text)))
    }

    /// The seconds to the first token, and the tokens a second since.
    fn timing(&self, py: Python<'_>) -> (f64, Option<f64>) {
        let timing = py.detach(|| self.0.lock().timing());
        (timing.first_token.as_secs_f64(), timing.tokens_per_second())
    }
}
