//! Memory for results, and the threads that fill it.

use std::cell::RefCell;
use std::mem::take;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use sardonyx_ir::{DType, Result, Tensor};

use crate::memory::Words;
use crate::threads;

/// How many elements are computed at a time: a few such blocks fit in the first-level cache.
pub(crate) const BLOCK: usize = 2048;

/// The least number of elements that is worth handing to another thread.
pub(crate) const GRAIN: usize = 4 * BLOCK;

/// A thread takes up to this many shares of a buffer, so that a slow one leaves little to wait for.
const SHARES_PER_THREAD: usize = 4;

/// How many freed buffers a run keeps for its later results.
const MOST_SPARES: usize = 16;

thread_local! {
    /// The memory that this thread's run has freed, oldest first. Fresh pages from the system cost more to touch than
    /// most operations do.
    static SPARES: RefCell<Option<Vec<Words>>> = const { RefCell::new(None) };
}

/// The memory that the latest run left for the next one, of any plan. It is freed with the last plan that has used it.
#[derive(Default)]
pub(crate) struct LeftOver(Mutex<Vec<Words>>);

impl LeftOver {
    pub fn shared() -> Arc<Self> {
        static SHARED: Mutex<Weak<LeftOver>> = Mutex::new(Weak::new());
        let mut shared = SHARED.lock();
        let left_over = shared.upgrade().unwrap_or_default();
        *shared = Arc::downgrade(&left_over);
        left_over
    }

    /// Does `work` with the memory of the buffers that it drops passed on to those that it fills later.
    pub fn recycling<T>(&self, work: impl FnOnce() -> T) -> T {
        let outer = SPARES.replace(Some(take(&mut *self.0.lock())));
        let result = work();
        *self.0.lock() = SPARES.replace(outer).unwrap_or_default();
        result
    }
}

/// Fills the bytes of some elements, given the position of the first and their number.
type Write<'a> = &'a (dyn Fn(usize, usize, &mut [u8]) -> Result<()> + Sync);

/// The elements of a tensor that is being computed. They are aligned for any type.
pub(crate) struct Buffer {
    dtype: DType,
    count: usize,
    words: Words,
}

impl Buffer {
    /// A buffer of zeros.
    pub fn new(dtype: DType, count: usize) -> Result<Self> {
        Ok(Self { dtype, count, words: Words::zeros(dtype.bytes(count).div_ceil(8))? })
    }

    /// A buffer that holds anything, for a caller that writes all of it.
    pub fn unfilled(dtype: DType, count: usize) -> Result<Self> {
        let length = dtype.bytes(count).div_ceil(8);
        let spare = SPARES.with_borrow_mut(|spares| {
            let spares = spares.as_mut()?;
            let fits = spares.iter().rposition(|spare| (length..=length.saturating_mul(2)).contains(&spare.len()))?;
            Some(spares.remove(fits))
        });
        Ok(Self { dtype, count, words: spare.map_or_else(|| Words::zeros(length), Ok)? })
    }

    /// A buffer filled in parallel, `piece` elements at a time, which must be whole bytes. An element takes as long as
    /// `cost` elementwise operations.
    pub fn filled(dtype: DType, count: usize, piece: usize, cost: usize, write: Write) -> Result<Self> {
        let mut buffer = Self::unfilled(dtype, count)?;
        let least = GRAIN.div_ceil(piece.saturating_mul(cost));
        let pieces = count.div_ceil(piece).div_ceil(SHARES_PER_THREAD * threads::count()).max(least);
        let shares = buffer.elements::<u8>().chunks_mut(dtype.bytes(piece) * pieces);
        threads::share(shares.enumerate(), |(number, share)| {
            let mut pieces = share.chunks_mut(dtype.bytes(piece)).zip((number * pieces * piece..).step_by(piece));
            pieces.try_for_each(|(bytes, start)| write(start, piece.min(count - start), bytes))
        })?;
        Ok(buffer)
    }

    pub fn elements<T: bytemuck::Pod>(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(
            &mut bytemuck::cast_slice_mut::<_, u8>(&mut self.words)[..self.dtype.bytes(self.count)],
        )
    }

    /// The elements as a vector.
    pub fn finish(self) -> Result<Tensor> {
        Tensor::from_storage(self.dtype, &[self.count], self)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // A result may outlive its thread's variables, and is then simply freed.
        let _ = SPARES.try_with(|spares| {
            if let Some(spares) = spares.borrow_mut().as_mut().filter(|_| self.words.len() >= BLOCK) {
                spares.drain(..spares.len().saturating_sub(MOST_SPARES - 1));
                spares.push(take(&mut self.words));
            }
        });
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..self.dtype.bytes(self.count)]
    }
}

#[test]
fn memory_that_cannot_be_had_is_an_error() {
    assert!(matches!(Buffer::new(DType::F64, 1 << 56), Err(sardonyx_ir::Error::Memory(_))));
}
