//! A stream with the pinned memory through which pageable data reaches and leaves the device.

use parking_lot::Mutex;
use rayon::{ThreadPool, ThreadPoolBuilder};
use sardonyx_driver::{self as driver, Context, Event, PinnedMemory, Stream};
use sardonyx_ir::Result;

use super::{failed, in_parallel};

/// One thread copies to pinned memory at a fraction of the bus's speed, so a large transfer is shared among several.
const COURIERS: usize = 8;
const CHUNK_BYTES: usize = 1 << 20;

pub(super) struct Link {
    context: &'static Context,
    pub stream: Stream,
    couriers: Vec<Courier>,
    /// Kept, since starting a thread takes as long as copying a chunk.
    threads: Option<ThreadPool>,
}

/// Two pinned chunks: one is filled while the other travels.
struct Courier {
    chunks: PinnedMemory,
    sent: [Event; 2],
    turn: usize,
}

impl Link {
    pub fn new(context: &'static Context) -> driver::Result<Self> {
        Ok(Self { context, stream: Stream::new(context)?, couriers: Vec::new(), threads: None })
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
        let bytes = copies.iter().map(|(_, data)| data.len()).sum();
        self.share(chunks, bytes, |courier, stream, chunks| {
            // SAFETY: the caller's promise.
            chunks.into_iter().try_for_each(|(to, data)| unsafe { courier.send(stream, to, data) })
        })
    }

    /// Copies device memory to pageable host memory, after what is queued, and waits for that.
    ///
    /// # Safety
    /// The device range must be valid.
    pub unsafe fn download(&mut self, to: &mut [u8], from: u64) -> driver::Result<()> {
        let bytes = to.len();
        let chunks = (from..).step_by(CHUNK_BYTES).zip(to.chunks_mut(CHUNK_BYTES));
        // SAFETY: the caller's promise.
        self.share(chunks, bytes, |courier, stream, chunks| unsafe { courier.fetch(stream, chunks) })
    }

    /// Deals the chunks of a transfer of `bytes` out to couriers, each on a thread of its own.
    fn share<T: Send>(
        &mut self,
        chunks: impl Iterator<Item = T>,
        bytes: usize,
        carry: impl Fn(&mut Courier, &Stream, Vec<T>) -> driver::Result<()> + Sync,
    ) -> driver::Result<()> {
        let count = bytes.div_ceil(2 * CHUNK_BYTES).min(COURIERS);
        while self.couriers.len() < count {
            let (chunks, event) = (PinnedMemory::new(self.context, 2 * CHUNK_BYTES)?, || Event::new(self.context));
            self.couriers.push(Courier { chunks, sent: [event()?, event()?], turn: 0 });
        }
        let mut loads: Vec<_> =
            self.couriers[..count].iter_mut().map(|courier| Mutex::new((courier, Vec::new()))).collect();
        chunks.zip((0..count).cycle()).for_each(|(chunk, courier)| loads[courier].get_mut().1.push(chunk));
        let deliver = |load: &Mutex<(&mut Courier, Vec<T>)>| {
            let (_entered, mut load) = (self.context.enter()?, load.lock());
            let chunks = std::mem::take(&mut load.1);
            carry(load.0, &self.stream, chunks)
        };
        // A thread of Rayon's must not wait for a pool: `in_parallel` says why.
        let can_pool = count > 1 && rayon::current_thread_index().is_none();
        if can_pool && self.threads.is_none() {
            self.threads = ThreadPoolBuilder::new().num_threads(COURIERS - 1).build().ok();
        }
        let Some(threads) = self.threads.as_ref().filter(|_| can_pool) else {
            return in_parallel(&loads, count, deliver).into_iter().collect();
        };
        let mut outcomes: Vec<_> = loads[1..].iter().map(|_| Ok(())).collect();
        let own = threads.in_place_scope(|scope| {
            loads[1..]
                .iter()
                .zip(&mut outcomes)
                .for_each(|(load, outcome)| scope.spawn(move |_| *outcome = deliver(load)));
            deliver(&loads[0])
        });
        own.and(outcomes.into_iter().collect())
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

    /// # Safety
    /// The device ranges must be valid, and each must fit a chunk.
    unsafe fn fetch(&mut self, stream: &Stream, mut copies: Vec<(u64, &mut [u8])>) -> driver::Result<()> {
        let chunk = |turn: usize| self.chunks.pointer().wrapping_add(turn % 2 * CHUNK_BYTES);
        for turn in 0..=copies.len() {
            if let Some((from, to)) = copies.get(turn) {
                // SAFETY: the caller's promise; the chunk was emptied two turns ago, and the stream keeps order.
                unsafe { stream.download(chunk(turn), *from, to.len()) }?;
                stream.record(&self.sent[turn % 2])?;
            }
            if let Some(last) = turn.checked_sub(1) {
                self.sent[last % 2].synchronize()?;
                let to = &mut *copies[last].1;
                // SAFETY: the chunk's copy is over.
                to.copy_from_slice(unsafe { std::slice::from_raw_parts(chunk(last), to.len()) });
            }
        }
        Ok(())
    }
}
