//! Carries a run's inputs and outputs along the routes of their placement.

use sardonyx_driver as driver;
use sardonyx_ir::{Error, Result, Tensor};

use super::failed;
use super::host_tensors::Landing;
use super::instance::Instance;
use super::lane::Lane;
use super::placement::{Placement, Route};
use super::run::{Input, Output, Run};
use crate::program::Role;

impl Lane {
    /// # Safety
    /// The instance must have been bound for `run`, which must live until the stream is done.
    pub unsafe fn send_inputs(&mut self, run: &Run, instance: &Instance) -> driver::Result<()> {
        let tray = self.tray.pointer();
        let mut large = Vec::new();
        for (role, route, address, bytes) in instance.indirect_ports() {
            let Role::Input(number) = *role else { break };
            // SAFETY: `bind` checked the sizes and made room, and nothing is queued that uses the tray.
            unsafe {
                match (run.inputs[number], route) {
                    (Input::Host(tensor), Route::Tray { tray: offset, .. }) => {
                        self.tray.write(offset, &tensor.bytes()[..bytes]);
                    }
                    (Input::Host(tensor), _) => large.push((address, &tensor.bytes()[..bytes])),
                    (Input::Device(tensor), _) => self.link.stream.copy(address, tensor.address(), bytes)?,
                    (Input::Unused, _) => {}
                }
            }
        }
        let Placement { packed: (from, to, bytes), arena, .. } = instance.placement;
        // SAFETY: as above.
        unsafe {
            if bytes > 0 {
                self.link.stream.upload(arena.unwrap_or(0) + to as u64, tray.add(from), bytes)?;
            }
            if large.is_empty() { Ok(()) } else { self.link.upload(&large) }
        }
    }

    /// # Safety
    /// As for [`Self::send_inputs`].
    pub unsafe fn fetch_outputs(&mut self, run: &mut Run, instance: &Instance) -> Result<()> {
        let (stream, tray) = (&self.link.stream, self.tray.pointer());
        for (role, route, address, bytes) in instance.indirect_ports() {
            let Role::Output(number) = *role else { continue };
            // SAFETY: `bind` checked the sizes and made room, and `run` keeps the landing.
            let queued = unsafe {
                match (run.outputs[number], route) {
                    (Output::Host(..), Route::Tray { tray: offset, .. }) => {
                        stream.download(tray.add(offset), address, bytes)
                    }
                    (Output::Host(..), Route::Staged { .. }) => {
                        let mut landing = Landing::new(run.gpu.0.context, bytes)?;
                        let queued = landing.download(stream, address);
                        run.landings.push((number, landing));
                        queued
                    }
                    (Output::Device(tensor), _) => stream.copy(tensor.address(), address, bytes),
                    _ => Ok(()),
                }
            };
            queued.map_err(failed)?;
        }
        Ok(())
    }

    /// The results of a run whose stream is done.
    pub fn collect(&self, run: Run, instance: &Instance) -> Result<Vec<Tensor>> {
        let tray = self.tray.pointer();
        if let Some(stopwatch) = run.stopwatch {
            stopwatch.report(run.gpu.properties(), instance, &mut run.gpu.0.profile.lock()).map_err(failed)?;
        }
        // SAFETY: the tray starts with the fault word.
        if let Some(fault) = unsafe { tray.cast::<u32>().read_volatile() }.checked_sub(1) {
            let message = instance.loaded.program.faults.get(fault as usize).cloned();
            return Err(
                message.map_or_else(|| Error::Internal(format!("a kernel reported fault {fault}")), Error::Input)
            );
        }
        let (mut tensors, mut landings) = (Vec::new(), run.landings.into_iter().peekable());
        for (role, route, _, bytes) in instance.ports() {
            let Role::Output(number) = *role else { continue };
            let Output::Host(dtype, shape) = run.outputs[number] else { continue };
            let tensor = match (landings.next_if(|landing| landing.0 == number), route) {
                (Some((_, landing)), _) => landing.into_tensor(dtype, shape),
                (None, Route::Mapped { tray: offset } | Route::Tray { tray: offset, .. }) => {
                    // SAFETY: the placement is inside the tray, which the stream has filled.
                    let data = unsafe { std::slice::from_raw_parts(tray.add(offset), bytes) };
                    Tensor::from_storage(dtype, shape, data.to_vec())
                }
                (None, _) => Tensor::from_storage(dtype, shape, []),
            };
            tensors.push((number, tensor?));
        }
        tensors.sort_by_key(|&(number, _)| number);
        Ok(tensors.into_iter().map(|(_, tensor)| tensor).collect())
    }
}
