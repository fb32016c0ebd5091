//! Host memory for what is read from the device. Large tensors keep the pinned pages that they were copied into.

use parking_lot::Mutex;
use sardonyx_driver::{self as driver, Context, PinnedPages, Stream};
use sardonyx_ir::{DType, Error, Result, Tensor};

/// Smaller tensors cost less to copy once more than to pin.
pub(super) const LEAST_PINNED_BYTES: usize = 64 << 10;
/// Bounds on the process's pinned pages, which a caller who keeps every result soon reaches.
const MOST_PINNED_BYTES: usize = 1 << 30;
const MOST_PINNED_BLOCKS: usize = 128;
const MOST_BYTES_PINNED_AHEAD: usize = 8 << 20;

struct Stock {
    spare: Vec<PinnedPages>,
    /// Of the pages that tensors hold.
    lent_bytes: usize,
    lent_blocks: usize,
}

static STOCK: Mutex<Stock> = Mutex::new(Stock { spare: Vec::new(), lent_bytes: 0, lent_blocks: 0 });

/// The storage of a tensor that comes from the device.
pub(super) struct Landing {
    pinned: Option<PinnedPages>,
    pageable: Vec<u8>,
    bytes: usize,
}

impl Landing {
    pub fn new(context: &'static Context, bytes: usize) -> Result<Self> {
        let mut landing = Self { pinned: pinned_pages(context, bytes), pageable: Vec::new(), bytes };
        if landing.pinned.is_none() {
            let no_room = |_| Error::Memory(format!("out of host memory for a result of {bytes} bytes"));
            landing.pageable.try_reserve_exact(bytes).map_err(no_room)?;
            landing.pageable.resize(bytes, 0);
        }
        Ok(landing)
    }

    /// `None` unless pinned pages are to be had.
    pub fn pinned(context: &'static Context, bytes: usize) -> Option<Self> {
        Some(Self { pinned: Some(pinned_pages(context, bytes)?), pageable: Vec::new(), bytes })
    }

    pub fn pointer(&mut self) -> *mut u8 {
        self.pinned.as_mut().map_or(self.pageable.as_mut_ptr(), PinnedPages::pointer)
    }

    /// # Safety
    /// The device range must be valid, and this must be neither read nor dropped, until the stream has done the copy.
    pub unsafe fn download(&mut self, stream: &Stream, from: u64) -> driver::Result<()> {
        // SAFETY: the caller's promise, and either storage holds `bytes`.
        if self.bytes == 0 { Ok(()) } else { unsafe { stream.download(self.pointer(), from, self.bytes) } }
    }

    pub fn into_tensor(self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        Tensor::from_storage(dtype, shape, self)
    }
}

impl AsRef<[u8]> for Landing {
    fn as_ref(&self) -> &[u8] {
        self.pinned.as_ref().map_or(&self.pageable, |pages| &pages.bytes()[..self.bytes])
    }
}

impl Drop for Landing {
    fn drop(&mut self) {
        if let Some(pages) = self.pinned.take() {
            let mut stock = STOCK.lock();
            stock.lent_bytes -= pages.bytes().len();
            stock.lent_blocks -= 1;
            stock.spare.push(pages);
        }
    }
}

/// Pins pages for results of every size up to `bytes`, so that no run waits for that.
pub(super) fn pin_ahead(context: &'static Context, bytes: usize) {
    let sizes = std::iter::successors(Some(LEAST_PINNED_BYTES), |size| Some(2 * size));
    for size in sizes.take_while(|&size| size <= bytes.min(MOST_BYTES_PINNED_AHEAD).next_power_of_two()) {
        drop(Landing { pinned: pinned_pages(context, size), pageable: Vec::new(), bytes: size });
    }
}

fn pinned_pages(context: &'static Context, bytes: usize) -> Option<PinnedPages> {
    if bytes < LEAST_PINNED_BYTES {
        return None;
    }
    let size = bytes.next_power_of_two();
    let mut stock = STOCK.lock();
    if stock.lent_bytes + size > MOST_PINNED_BYTES || stock.lent_blocks == MOST_PINNED_BLOCKS {
        return None;
    }
    stock.spare.retain(PinnedPages::is_still_pinned);
    let pages = match stock.spare.iter().rposition(|pages| pages.bytes().len() == size) {
        Some(position) => stock.spare.remove(position),
        None => {
            let spare: usize = stock.spare.iter().map(|pages| pages.bytes().len()).sum();
            if stock.lent_bytes + spare + size > MOST_PINNED_BYTES {
                stock.spare.clear();
            }
            // Where the system won't pin, pageable memory gives the same result.
            PinnedPages::new(context, size).inspect_err(|error| tracing::debug!("{error}")).ok()?
        }
    };
    stock.lent_bytes += size;
    stock.lent_blocks += 1;
    Some(pages)
}
