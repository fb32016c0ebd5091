//! Copies for a host program that owns the memory on both sides.

use sardonyx_ir::Result;

use super::Gpu;
use super::link::Link;

/// The driver sends this much from pageable memory with the command itself, which is quicker than pinning it.
const MOST_INLINE_BYTES: usize = 64 << 10;

/// One copy. Addresses are the device's.
pub enum Transfer<'a> {
    Upload { to: u64, from: &'a [u8] },
    Download { to: &'a mut [u8], from: u64 },
    OnDevice { to: u64, from: u64, bytes: usize },
}

impl Gpu {
    /// Makes the copies in order, and waits for them.
    ///
    /// # Safety
    /// Every device range must be valid memory that nothing else uses meanwhile, and a copy's two must not overlap.
    pub unsafe fn transfer(&self, transfers: Vec<Transfer>) -> Result<()> {
        Link::borrow(self.0.context, |link| {
            // SAFETY: the caller's promise, and the link waits before the host's slices are given back.
            transfers.into_iter().try_for_each(|transfer| unsafe {
                match transfer {
                    Transfer::Upload { from: [], .. }
                    | Transfer::Download { to: [], .. }
                    | Transfer::OnDevice { bytes: 0, .. } => Ok(()),
                    Transfer::Upload { to, from } if from.len() <= MOST_INLINE_BYTES => {
                        link.stream.upload(to, from.as_ptr(), from.len())
                    }
                    Transfer::Upload { to, from } => link.upload(&[(to, from)]),
                    Transfer::Download { to, from } => link.download(to, from),
                    Transfer::OnDevice { to, from, bytes } => link.stream.copy(to, from, bytes),
                }
            })
        })
    }
}
