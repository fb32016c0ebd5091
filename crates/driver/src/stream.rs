//! Streams, the copies that they queue, and the events that order and time them.

use std::ptr::null_mut;

use cudarc::driver::sys::{CUevent, CUevent_flags, CUstream, CUstream_flags};

use crate::library::call;
use crate::{Context, Result};

/// A queue of work on a device.
pub struct Stream {
    pub(crate) context: &'static Context,
    pub(crate) raw: CUstream,
    owned: bool,
}

// SAFETY: the driver's streams may be used from any number of threads.
unsafe impl Send for Stream {}
// SAFETY: as above.
unsafe impl Sync for Stream {}

impl Stream {
    /// A stream that does not wait for the default one.
    pub fn new(context: &'static Context) -> Result<Self> {
        let mut raw = null_mut();
        // SAFETY: writes one handle.
        unsafe { call!(context.api, cuStreamCreate(&mut raw, CUstream_flags::CU_STREAM_NON_BLOCKING as u32)) }?;
        Ok(Self { context, raw, owned: true })
    }

    /// # Safety
    /// `handle` must be 0, 1 or 2 (the default streams), or a stream of `context` that outlives the result.
    pub unsafe fn borrowed(context: &'static Context, handle: usize) -> Self {
        Self { context, raw: handle as CUstream, owned: false }
    }

    /// The `CUstream`.
    pub fn handle(&self) -> usize {
        self.raw as usize
    }

    /// Waits for all that is queued.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the handle is live.
        unsafe { call!(self.context.api, cuStreamSynchronize(self.raw)) }
    }

    /// Makes `event` stand for all that is queued so far.
    pub fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: the handles are live.
        unsafe { call!(self.context.api, cuEventRecord(event.raw, self.raw)) }
    }

    /// Holds later work back until `event`, as last recorded, has happened.
    pub fn wait_for(&self, event: &Event) -> Result<()> {
        // SAFETY: the handles are live.
        unsafe { call!(self.context.api, cuStreamWaitEvent(self.raw, event.raw, 0)) }
    }

    /// Holds later work back for a while, so that it can be queued faster than it runs.
    pub fn pause(&self, microseconds: usize) -> Result<()> {
        extern "C" fn sleep(microseconds: usize) {
            std::thread::sleep(std::time::Duration::from_micros(microseconds as u64));
        }
        // SAFETY: the handle is live, and the function gets a number in place of a pointer.
        unsafe { call!(self.context.api, cuLaunchHostFunc(self.raw, sleep, microseconds)) }
    }

    /// # Safety
    /// Both ranges must stay valid, and be left alone by others, until the stream has done the copy.
    pub unsafe fn upload(&self, to: u64, from: *const u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self.context.api, cuMemcpyHtoDAsync_v2(to, from.cast(), bytes, self.raw)) }
    }

    /// # Safety
    /// As for [`Stream::upload`].
    pub unsafe fn download(&self, to: *mut u8, from: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self.context.api, cuMemcpyDtoHAsync_v2(to.cast(), from, bytes, self.raw)) }
    }

    /// # Safety
    /// As for [`Stream::upload`], and the ranges must not overlap.
    pub unsafe fn copy(&self, to: u64, from: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self.context.api, cuMemcpyDtoDAsync_v2(to, from, bytes, self.raw)) }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.owned {
            // SAFETY: we own the handle, and the driver lets queued work finish.
            self.context.release(|api| unsafe { (api.cuStreamDestroy_v2)(self.raw) });
        }
    }
}

/// A point in a stream's work.
pub struct Event {
    context: &'static Context,
    raw: CUevent,
}

// SAFETY: the driver's events may be used from any number of threads.
unsafe impl Send for Event {}
// SAFETY: as above.
unsafe impl Sync for Event {}

impl Event {
    /// An event for ordering only.
    pub fn new(context: &'static Context) -> Result<Self> {
        Self::with_flags(context, CUevent_flags::CU_EVENT_DISABLE_TIMING)
    }

    /// An event that also notes when it happens.
    pub fn timed(context: &'static Context) -> Result<Self> {
        Self::with_flags(context, CUevent_flags::CU_EVENT_DEFAULT)
    }

    fn with_flags(context: &'static Context, flags: CUevent_flags) -> Result<Self> {
        let mut raw = null_mut();
        // SAFETY: writes one handle.
        unsafe { call!(context.api, cuEventCreate(&mut raw, flags as u32)) }?;
        Ok(Self { context, raw })
    }

    /// Returns at once if the event was never recorded.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the handle is live.
        unsafe { call!(self.context.api, cuEventSynchronize(self.raw)) }
    }

    /// Both events must be timed ones that have happened.
    pub fn seconds_since(&self, earlier: &Self) -> Result<f64> {
        let mut milliseconds = 0.0;
        // SAFETY: the handles are live.
        unsafe { call!(self.context.api, cuEventElapsedTime(&mut milliseconds, earlier.raw, self.raw)) }?;
        Ok(f64::from(milliseconds) / 1e3)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: we own the handle.
        self.context.release(|api| unsafe { (api.cuEventDestroy_v2)(self.raw) });
    }
}
