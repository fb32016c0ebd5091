//! Zeroed host memory, or an error where there is none.

use std::ops::{Deref, DerefMut};

use memmap2::{Advice, MmapMut};
use sardonyx_ir::{Error, Result};

/// From this size on, a mapping holds a whole huge page wherever it starts.
const LEAST_MAPPED_BYTES: usize = 4 << 20;

/// A vector of zeros, or an error if there is no room for it.
pub(crate) fn zeros<T: bytemuck::Zeroable>(count: usize) -> Result<Vec<T>> {
    bytemuck::allocation::try_zeroed_vec(count).map_err(|()| no_room(count * size_of::<T>()))
}

/// Memory that is aligned for any type. Touching small pages for the first time takes longer than rearranging a weight
/// in them does, so large memory asks for huge ones.
pub(crate) enum Words {
    Heap(Vec<u64>),
    Mapped(MmapMut),
}

impl Words {
    pub fn zeros(count: usize) -> Result<Self> {
        let bytes = count.saturating_mul(size_of::<u64>());
        if bytes < LEAST_MAPPED_BYTES {
            return zeros(count).map(Self::Heap);
        }
        let pages = MmapMut::map_anon(bytes).map_err(|_| no_room(bytes))?;
        // Without them, it is only slower.
        let _ = pages.advise(Advice::HugePage);
        Ok(Self::Mapped(pages))
    }
}

impl Default for Words {
    fn default() -> Self {
        Self::Heap(Vec::new())
    }
}

impl Deref for Words {
    type Target = [u64];
    fn deref(&self) -> &[u64] {
        match self {
            Self::Heap(words) => words,
            Self::Mapped(pages) => bytemuck::cast_slice(pages),
        }
    }
}

impl DerefMut for Words {
    fn deref_mut(&mut self) -> &mut [u64] {
        match self {
            Self::Heap(words) => words,
            Self::Mapped(pages) => bytemuck::cast_slice_mut(pages),
        }
    }
}

fn no_room(bytes: usize) -> Error {
    Error::Memory(format!("could not allocate {bytes} bytes of host memory"))
}
