//! Compiles and runs one segment, on the CPU or on a GPU.

use sardonyx_compiler::{Folder, optimize_for_cpu};
use sardonyx_cuda::program::{Program, Target};
use sardonyx_cuda::{DeviceTensor, Executable, Foresee, Gpu, Input, Output};
use sardonyx_ir::{DType, Error, Graph, Result, bail};

use super::plan::{Choice, Plan};
use super::values::{HostCopies, Register, Registers, joined};
use super::{Data, Destination, List};
use crate::Options;

/// Host tensors up to this size travel with each launch for next to nothing.
const MOST_RESENT_BYTES: usize = 16 << 10;

/// A kernel writes up to this much straight to the host.
const MOST_HOST_LAYER_BYTES: usize = 4 << 10;

pub(super) struct Backend {
    gpu: Option<(Gpu, Target)>,
    folder: Folder,
    cpu_threads: usize,
}

pub(super) enum Compiled {
    /// The segment only hands values on.
    Nothing,
    Cpu(sardonyx_cpu::Plan),
    Gpu(Executable),
}

impl Backend {
    pub fn new(gpu: Option<Gpu>, options: &Options) -> Self {
        let target = gpu.as_ref().map(|gpu| gpu.target(options.use_tf32));
        Self { gpu: gpu.zip(target), folder: Folder::default(), cpu_threads: options.cpu_threads }
    }

    /// The kernels of the programs that `foresee` gives are compiled meanwhile.
    pub fn compile(&self, graph: &Graph, foresee: Foresee) -> Result<Compiled> {
        Ok(match self.lower(graph) {
            Some(program) => self.load_all(vec![program?], foresee)?.remove(0),
            None if graph.outputs.is_empty() => Compiled::Nothing,
            None => Compiled::Cpu(sardonyx_cpu::Plan::new(&optimize_for_cpu(graph, &self.folder)?)?),
        })
    }

    /// As [`Gpu::save_memory`].
    pub fn save_memory(&self) {
        self.gpu.iter().for_each(|(gpu, _)| gpu.save_memory());
    }

    pub fn compiles_kernels(&self) -> bool {
        self.gpu.is_some()
    }

    /// The first half of compiling, which settles the guards. `None` if the graph needs no GPU program.
    pub fn lower(&self, graph: &Graph) -> Option<Result<Program>> {
        let (_, target) = self.gpu.as_ref().filter(|_| !graph.outputs.is_empty())?;
        Some(sardonyx_cuda::lower(graph, *target, &self.folder))
    }

    /// The second half, for several programs at once.
    pub fn load_all(&self, programs: Vec<Program>, foresee: Foresee) -> Result<Vec<Compiled>> {
        let Some((gpu, _)) = &self.gpu else { bail!(Internal, "a GPU program has no GPU") };
        Ok(gpu.compile_all(programs, foresee)?.into_iter().map(Compiled::Gpu).collect())
    }

    /// Where values stay between segments.
    pub fn own_memory(&self) -> Destination {
        if self.gpu.is_some() { Destination::Device } else { Destination::Host }
    }

    /// Moves the large inputs of a plan to the GPU for good, so that later segments don't send them again.
    pub fn bring_near(&self, plan: &Plan, inputs: &mut Registers) -> Result<()> {
        let Some((gpu, _)) = &self.gpu else { return Ok(()) };
        for &number in &plan.reads {
            if let Some(Data::Host(tensor)) = inputs[number].data()
                && tensor.bytes().len() > MOST_RESENT_BYTES
            {
                inputs[number] = Register::Made(Data::Device(DeviceTensor::upload(gpu, tensor)?));
            }
        }
        Ok(())
    }

    /// Where a layer of a pile goes. One on the host needs no allocation on the GPU, and may end within a byte.
    pub fn memory_for_layer(&self, dtype: DType, count: usize) -> Destination {
        if dtype.bits() < 8 || dtype.bytes(count) <= MOST_HOST_LAYER_BYTES {
            Destination::Host
        } else {
            self.own_memory()
        }
    }

    /// The tensor of a register that has none yet.
    fn make(&self, register: &Register) -> Result<Data> {
        match (register, &self.gpu) {
            (Register::Pile(layers), _) if let [only] = &layers[..] => Ok(only.clone()),
            (Register::Pile(layers), Some((gpu, _))) if layers.iter().any(|layer| matches!(layer, Data::Device(_))) => {
                let ((dtype, shape), parts) = (joined(layers)?, layers.iter().map(Data::as_input));
                DeviceTensor::join(gpu, dtype, &shape, &parts.collect::<Vec<_>>()).map(Data::Device)
            }
            _ => register.to_host().map(Data::Host),
        }
    }

    /// Runs a plan and waits for it. There is a destination, and then a tensor, for each output of its graph.
    pub fn run(&self, choice: &Choice, inputs: &mut Registers, destinations: &[&Destination]) -> Result<List<Data>> {
        for &number in &choice.plan.reads {
            if inputs[number].data().is_none() {
                inputs[number] = Register::Made(self.make(&inputs[number])?);
            }
        }
        match (&choice.plan.compiled, &self.gpu) {
            (Compiled::Gpu(executable), Some((gpu, _))) => run_on_gpu(gpu, executable, choice, inputs, destinations),
            (Compiled::Cpu(plan), _) => {
                let inputs = HostCopies::of(inputs).only(&choice.plan.reads)?;
                let tensors = sardonyx_cpu::with_threads(self.cpu_threads, || plan.run(&choice.symbols, &inputs))?;
                let deliver = |(tensor, destination): (_, &&Destination)| match destination {
                    Destination::Into(buffer) => buffer.write(&tensor).map(|()| Data::Device(buffer.clone())),
                    Destination::Device => {
                        bail!(Input, "an output is wanted on the GPU, but the session runs on the CPU")
                    }
                    _ => Ok(Data::Host(tensor)),
                };
                tensors.into_iter().zip(destinations).map(deliver).collect()
            }
            _ => Ok(List::new()),
        }
    }
}

fn run_on_gpu(
    gpu: &Gpu,
    executable: &Executable,
    choice: &Choice,
    inputs: &Registers,
    destinations: &[&Destination],
) -> Result<List<Data>> {
    let mut buffers = List::new();
    for (number, destination) in destinations.iter().enumerate() {
        let (dtype, shape) = choice.output(number);
        buffers.push(match destination {
            Destination::Into(buffer) => Some(buffer.clone()),
            Destination::Device => Some(DeviceTensor::uninit(gpu, dtype, shape)?),
            _ => None,
        });
    }
    let inputs = inputs.iter().map(|register| register.data().map_or(Input::Unused, Data::as_input));
    let outputs = buffers.iter().enumerate().map(|(number, buffer)| {
        let (dtype, shape) = choice.output(number);
        buffer.as_ref().map_or(Output::Host(dtype, shape), Output::Device)
    });
    let mut landed =
        executable.run(&choice.symbols, &inputs.collect::<List<_>>(), &outputs.collect::<List<_>>())?.into_iter();
    let made = buffers.into_iter().map(|buffer| buffer.map(Data::Device).or_else(|| landed.next().map(Data::Host)));
    made.collect::<Option<_>>().ok_or_else(|| Error::Internal("a program lacks an output".into()))
}
