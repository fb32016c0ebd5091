//! A stream with the pinned memory through which host data reaches the device.

use parking_lot::Mutex;
use sardonyx_driver::{self as driver, Context, Event, PinnedMemory, Stream};
use sardonyx_ir::Result;

use super::{failed, in_parallel};

/// One thread copies to pinned memory at a fraction of the bus's speed, so a large upload is shared among several.
const COURIERS: usize = 4;
const CHUNK_BYTES: usize = 1 << 20;

pub(super) struct Link {
    context: &'static Context,
    pub stream: Stream,
    couriers: Vec<Mutex<Courier>>,
}

/// Two pinned chunks: one is filled while the other travels.
struct Courier {
    chunks: PinnedMemory,
    sent: [Event; 2],
    turn: usize,
}

impl Link {
    pub fn new(context: &'static Context) -> driver::Result<Self> {
        Ok(Self { context, stream: Stream::new(context)?, couriers: Vec::new() })
    }

    /// Lends a link for copies outside runs, and waits for what `copy` queued on it.
    pub fn borrow<T>(context: &'static Context, copy: impl FnOnce(&mut Self) -> driver::Result<T>) -> Result<T> {
        static IDLE: Mutex<Vec<Link>> = Mutex::new(Vec::new());
        let _entered = context.enter().map_err(failed)?;
        let idle = IDLE.lock().extract_if(.., |link| std::ptr::eq(link.context, context)).next();
        let mut link = idle.map_or_else(|| Self::new(context), Ok).map_err(failed)?;
        let outcome = copy(&mut link);
        link.stream.synchronize().map_err(failed)?;
        IDLE.lock().push(link);
        outcome.map_err(failed)
    }

    /// Queues copies of host data to device addresses. The data has been read when this returns.
    ///
    /// # Safety
    /// The device ranges must stay valid until the stream has done the copies.
    pub unsafe fn upload(&mut self, copies: &[(u64, &[u8])]) -> driver::Result<()> {
        let chunks = copies.iter().flat_map(|&(to, data)| (to..).step_by(CHUNK_BYTES).zip(data.chunks(CHUNK_BYTES)));
        let chunks: Vec<_> = chunks.collect();
        let bytes: usize = copies.iter().map(|(_, data)| data.len()).sum();
        let count = bytes.div_ceil(2 * CHUNK_BYTES).min(COURIERS);
        while self.couriers.len() < count {
            let (chunks, event) = (PinnedMemory::new(self.context, 2 * CHUNK_BYTES)?, || Event::new(self.context));
            self.couriers.push(Mutex::new(Courier { chunks, sent: [event()?, event()?], turn: 0 }));
        }
        let outcomes = in_parallel(&Vec::from_iter(0..count), count, |&first| {
            let _entered = self.context.enter()?;
            let mut courier = self.couriers[first].lock();
            // SAFETY: the caller's promise.
            chunks[first..]
                .iter()
                .step_by(count)
                .try_for_each(|&(to, data)| unsafe { courier.send(&self.stream, to, data) })
        });
        outcomes.into_iter().collect()
    }
}

impl Courier {
    /// # Safety
    /// As for [`Link::upload`], and `data` must fit a chunk.
    unsafe fn send(&mut self, stream: &Stream, to: u64, data: &[u8]) -> driver::Result<()> {
        self.turn ^= 1;
        self.sent[self.turn].synchronize()?;
        // SAFETY: the chunk's last copy is over, and the caller promises the rest.
        unsafe {
            let chunk = self.chunks.pointer().add(self.turn * CHUNK_BYTES);
            chunk.copy_from_nonoverlapping(data.as_ptr(), data.len());
            stream.upload(to, chunk, data.len())?;
        }
        stream.record(&self.sent[self.turn])
    }
}
