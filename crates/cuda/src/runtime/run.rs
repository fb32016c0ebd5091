//! One run of an [`Executable`]: its arguments, and the lane that it borrows.

use sardonyx_ir::{DType, Error, Result, Tensor, bail, ensure};

use super::host_tensors::Landing;
use super::lane::Lane;
use super::placement::Given;
use super::pool::Block;
use super::profile::Stopwatch;
use super::{DeviceTensor, Executable, Gpu, failed};
use crate::program::Role;

#[derive(Clone, Copy)]
pub enum Input<'a> {
    Host(&'a Tensor),
    Device(&'a DeviceTensor),
    /// One that the program does not read.
    Unused,
}

#[derive(Clone, Copy)]
pub enum Output<'a> {
    /// To be returned as a tensor of this type and shape.
    Host(DType, &'a [usize]),
    Device(&'a DeviceTensor),
}

/// A run's arguments, and what must live until its stream is done.
pub(super) struct Run<'a> {
    pub gpu: &'a Gpu,
    pub inputs: &'a [Input<'a>],
    pub outputs: &'a [Output<'a>],
    /// By the outputs' numbers.
    pub landings: Vec<(usize, Landing)>,
    pub isolated: Vec<Block>,
    pub stopwatch: Option<Stopwatch>,
}

impl Executable {
    /// Runs the program for these values of its symbols and waits for it. Returns the [`Output::Host`] tensors.
    pub fn run(&self, symbols: &[i64], inputs: &[Input], outputs: &[Output]) -> Result<Vec<Tensor>> {
        let run = Run { gpu: &self.gpu, inputs, outputs, landings: vec![], isolated: vec![], stopwatch: None };
        self.on_a_lane(|lane| lane.run(run, &self.loaded, symbols))
    }

    /// Makes the graphs and memory that new sizes like these will need, so that their first run waits for neither.
    pub fn rehearse(&self, symbols: &[i64]) -> Result<()> {
        if self.gpu.saves_memory() {
            return Ok(());
        }
        self.on_a_lane(|lane| lane.rehearse(&self.gpu, &self.loaded, symbols))
    }

    fn on_a_lane<T>(&self, work: impl FnOnce(&mut Lane) -> Result<T>) -> Result<T> {
        let shared = &self.gpu.0;
        let _entered = shared.context.enter().map_err(failed)?;
        let idle = shared.idle_lanes.lock().pop();
        let mut lane = idle.map_or_else(|| Lane::new(shared.context), Ok).map_err(failed)?;
        let outcome = work(&mut lane);
        // After a device's error the lane's state is unknown.
        if !matches!(outcome, Err(Error::Device(_))) {
            shared.idle_lanes.lock().push(lane);
        }
        outcome
    }
}

impl Run<'_> {
    /// What the caller gave for the port with this role, once it is known to hold `bytes`.
    pub fn given(&self, role: &Role, bytes: usize) -> Result<Given> {
        let on_device = |tensor: &DeviceTensor| {
            let here = self.gpu.properties().ordinal;
            ensure!(tensor.ordinal() == here, Input, "a tensor is {tensor:?}, but the session runs on GPU {here}");
            Ok((Given::Device(tensor.address()), tensor.bytes()))
        };
        let found = match *role {
            Role::Input(number) => self.inputs.get(number).map(|input| match input {
                Input::Host(tensor) => Ok((Given::Host, tensor.bytes().len())),
                Input::Device(tensor) => on_device(tensor),
                Input::Unused => Ok((Given::Nothing, 0)),
            }),
            Role::Output(number) => self.outputs.get(number).map(|output| match output {
                Output::Host(..) => Ok((Given::Host, bytes)),
                Output::Device(tensor) => on_device(tensor),
            }),
            Role::Weight(_) | Role::Scratch => None,
        };
        let Some((given, held)) = found.transpose()? else { bail!(Internal, "a run was not given {role:?}") };
        ensure!(held >= bytes, Internal, "{role:?} of a run takes {bytes} bytes, but was given {held}");
        Ok(given)
    }
}
