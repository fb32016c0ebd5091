//! Times each launch of a run.
#![warn(missing_docs)]

use sardonyx_driver::{self as driver, Context, Event, Properties, Stream};
use sardonyx_ir::Origin;

use super::instance::{Instance, name};

/// More than the host needs to queue a launch and an event.
const MICROSECONDS_TO_QUEUE: usize = 20;

/// One launch of a profiled run.
#[derive(Debug, Clone)]
pub struct LaunchProfile {
    /// The kernel's name, or `cuBLASLt`.
    pub name: String,
    /// The model's nodes that it computes.
    pub origins: Vec<Origin>,
    /// The sum of the earlier launches' times.
    pub start: f64,
    /// Between events on either side. That includes a few microseconds of latency, which a graph's replay hides.
    pub seconds: f64,
    /// The sizes of the buffers that it names, whether or not it touches all of each.
    pub bytes: usize,
    /// The arithmetic of its matrix products.
    pub flops: u64,
    /// The most that the tensor cores could do in a second with its type of operands, where that is known.
    pub peak_flops: Option<f64>,
}

/// The events before the first launch and after each.
pub(super) struct Stopwatch(Vec<Event>);

impl Stopwatch {
    /// # Safety
    /// As for [`Instance::launch`].
    pub unsafe fn launch(context: &'static Context, instance: &mut Instance, stream: &Stream) -> driver::Result<Self> {
        let events = (0..=instance.steps.len()).map(|_| Event::timed(context)).collect::<driver::Result<Vec<_>>>()?;
        // Otherwise the GPU would wait for the host between small kernels, and the events would time that.
        stream.pause(MICROSECONDS_TO_QUEUE * events.len())?;
        stream.record(&events[0])?;
        for ((step, launch), event) in
            instance.steps.iter_mut().zip(&instance.loaded.program.launches).zip(&events[1..])
        {
            // Shows the model's nodes in Nsight. The text becomes a C string.
            nvtx::range_push!("{}", launch.origins.join(", ").replace('\0', " "));
            // SAFETY: the caller's promise.
            let launched = unsafe { step.launch(stream, false) };
            nvtx::range_pop!();
            launched?;
            stream.record(event)?;
        }
        Ok(Self(events))
    }

    /// Appends the launches to `profile`, once the stream is done.
    pub fn report(
        &self,
        properties: &Properties,
        instance: &Instance,
        profile: &mut Vec<LaunchProfile>,
    ) -> driver::Result<()> {
        let launches = instance.loaded.program.launches.iter().zip(&instance.loaded.uses.buffers);
        for ((launch, buffers), events) in launches.zip(self.0.windows(2)) {
            profile.push(LaunchProfile {
                name: name(launch).into(),
                origins: launch.origins.clone(),
                start: profile.last().map_or(0.0, |last| last.start + last.seconds),
                seconds: events[1].seconds_since(&events[0])?,
                bytes: buffers.iter().map(|&id| instance.bytes[id]).sum(),
                flops: launch.flops.eval(&instance.sizes.symbols) as u64,
                peak_flops: launch.operands.and_then(|dtype| properties.peak_flops(dtype.bits() as u32)),
            });
        }
        Ok(())
    }
}
