//! A stream with the pinned memory through which pageable data reaches and leaves the device.

use std::ptr::with_exposed_provenance;

use parking_lot::Mutex;
use sardonyx_driver::{self as driver, Context, Event, PinnedMemory, Stream};
use sardonyx_ir::Result;

use super::host_tensors::Landing;
use super::{failed, with_stacks};

/// One thread copies to pinned memory at a fraction of the bus's speed, so a large transfer is shared among several.
const MOST_SENDERS: usize = 8;
const MOST_RECEIVERS: usize = 12;
/// The C library keeps small stacks for the next threads, which then start sooner.
const STACK_BYTES: usize = 256 << 10;
const CHUNK_BYTES: usize = 1 << 20;
/// Threads share a chunk that has arrived, so that the last one takes little time.
const PIECE_BYTES: usize = CHUNK_BYTES / 4;

pub(super) struct Link {
    context: &'static Context,
    pub stream: Stream,
    couriers: Vec<Courier>,
    /// One for each chunk of a download.
    arrivals: Vec<Event>,
}

/// Two pinned chunks: one is filled while the other travels.
struct Courier {
    chunks: PinnedMemory,
    sent: [Event; 2],
    turn: usize,
}

impl Link {
    pub fn new(context: &'static Context) -> driver::Result<Self> {
        Ok(Self { context, stream: Stream::new(context)?, couriers: Vec::new(), arrivals: Vec::new() })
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

    /// Makes the couriers that an upload of `bytes` takes, and says how many that is.
    pub fn make_room(&mut self, bytes: usize) -> driver::Result<usize> {
        let count = threads(bytes, MOST_SENDERS);
        while self.couriers.len() < count {
            let (chunks, event) = (PinnedMemory::new(self.context, 2 * CHUNK_BYTES)?, || Event::new(self.context));
            self.couriers.push(Courier { chunks, sent: [event()?, event()?], turn: 0 });
        }
        Ok(count)
    }

    /// Queues copies of host data to device addresses. The data has been read when this returns.
    ///
    /// # Safety
    /// The device ranges must stay valid until the stream has done the copies.
    pub unsafe fn upload(&mut self, copies: &[(u64, &[u8])]) -> driver::Result<()> {
        let count = self.make_room(copies.iter().map(|(_, data)| data.len()).sum())?;
        let chunks = copies.iter().flat_map(|&(to, data)| (to..).step_by(CHUNK_BYTES).zip(data.chunks(CHUNK_BYTES)));
        let chunks = Mutex::new(chunks);
        let couriers: Vec<_> = self.couriers[..count].iter_mut().map(Mutex::new).collect();
        let outcomes = with_stacks(STACK_BYTES, &couriers, count, |courier| {
            let (_entered, mut courier) = (self.context.enter()?, courier.lock());
            let mut own = std::iter::from_fn(|| chunks.lock().next());
            // SAFETY: the caller's promise.
            own.try_for_each(|(to, data)| unsafe { courier.send(&self.stream, to, data) })
        });
        outcomes.into_iter().collect()
    }

    /// Copies device memory to pageable host memory, after what is queued. A large copy is queued whole into pinned
    /// pages, and threads take each chunk on from there as it arrives.
    ///
    /// # Safety
    /// Both ranges must stay valid until the stream has done the copy.
    pub unsafe fn download(&mut self, to: &mut [u8], from: u64) -> driver::Result<()> {
        let count = threads(to.len(), MOST_RECEIVERS);
        let Some(mut landing) = (count > 1).then(|| Landing::pinned(self.context, to.len())).flatten() else {
            // SAFETY: the caller's promise.
            return unsafe { self.stream.download(to.as_mut_ptr(), from, to.len()) };
        };
        while self.arrivals.len() * CHUNK_BYTES < to.len() {
            self.arrivals.push(Event::new(self.context)?);
        }
        let (start, mut pieces) = (landing.pointer(), Vec::new());
        let mut chunks = (0..).step_by(CHUNK_BYTES).zip(to.chunks_mut(CHUNK_BYTES)).zip(&self.arrivals);
        let queued = chunks.try_for_each(|((offset, chunk), arrival)| {
            // SAFETY: the caller's promise, and the landing is kept until the copy is over.
            unsafe { self.stream.download(start.add(offset), from + offset as u64, chunk.len()) }?;
            let own = (start.expose_provenance() + offset..).step_by(PIECE_BYTES).zip(chunk.chunks_mut(PIECE_BYTES));
            pieces.extend(own.map(|(landed, piece)| (arrival, landed, Mutex::new(piece))));
            self.stream.record(arrival)
        });
        let take_on = |(arrival, landed, piece): &(&Event, usize, Mutex<&mut [u8]>)| {
            let (_entered, mut piece) = (self.context.enter()?, piece.lock());
            arrival.synchronize()?;
            // SAFETY: this piece of the landing has arrived.
            unsafe { piece.as_mut_ptr().copy_from_nonoverlapping(with_exposed_provenance(*landed), piece.len()) };
            Ok(())
        };
        let outcome = queued.and_then(|()| with_stacks(STACK_BYTES, &pieces, count, take_on).into_iter().collect());
        // Copies into the landing may still be under way.
        outcome.inspect_err(|_| drop(self.stream.synchronize()))
    }
}

fn threads(bytes: usize, most: usize) -> usize {
    bytes.div_ceil(2 * CHUNK_BYTES).min(most)
}

impl Courier {
    /// # Safety
    /// As for [`Link::upload`], and `data` must fit a chunk.
    unsafe fn send(&mut self, stream: &Stream, to: u64, data: &[u8]) -> driver::Result<()> {
        self.turn ^= 1;
        self.sent[self.turn].synchronize()?;
        // SAFETY: the chunk's last copy is over, and the caller promises the rest.
        unsafe {
            self.chunks.write(self.turn * CHUNK_BYTES, data);
            stream.upload(to, self.chunks.pointer().add(self.turn * CHUNK_BYTES), data.len())?;
        }
        stream.record(&self.sent[self.turn])
    }
}
