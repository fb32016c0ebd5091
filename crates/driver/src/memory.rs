//! Allocations on the device, and pinned ones on the host. Freeing either waits for the whole device.

use std::sync::atomic::Ordering;

use cudarc::driver::sys::{CU_MEMHOSTALLOC_DEVICEMAP, CU_MEMHOSTALLOC_PORTABLE, CU_MEMHOSTREGISTER_PORTABLE};
use memmap2::{Advice, MmapMut};

use crate::api::FORKS;
use crate::library::call;
use crate::{Context, Error, Result};

/// For less, the fence after non-temporal stores takes longer than they save.
const LEAST_STREAMED_BYTES: usize = 16 << 10;

/// Uninitialized device memory, aligned to at least 256 bytes.
pub struct DeviceMemory {
    context: &'static Context,
    address: u64,
    bytes: usize,
}

impl DeviceMemory {
    /// Allocates it.
    pub fn new(context: &'static Context, bytes: usize) -> Result<Self> {
        let mut address = 0;
        // SAFETY: writes one address.
        unsafe { call!(context.api, cuMemAlloc_v2(&mut address, bytes.max(1))) }?;
        Ok(Self { context, address, bytes })
    }

    /// Where it starts on the device.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Its size.
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        // SAFETY: we own the allocation.
        self.context.release(|api| unsafe { (api.cuMemFree_v2)(self.address) });
    }
}

/// Uninitialized host memory that the copy engines and kernels reach directly.
pub struct PinnedMemory {
    context: &'static Context,
    pointer: *mut u8,
    address: u64,
    bytes: usize,
}

// SAFETY: the allocation belongs to no thread, and is only reached through raw pointers.
unsafe impl Send for PinnedMemory {}
// SAFETY: as above.
unsafe impl Sync for PinnedMemory {}

impl PinnedMemory {
    /// Allocates it.
    pub fn new(context: &'static Context, bytes: usize) -> Result<Self> {
        let (api, mut pointer) = (context.api, std::ptr::null_mut());
        let flags = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
        // SAFETY: writes one pointer.
        unsafe { call!(api, cuMemHostAlloc(&mut pointer, bytes.max(1), flags)) }?;
        let mut memory = Self { context, pointer: pointer.cast(), address: 0, bytes };
        // SAFETY: the pointer is a mapped allocation's.
        unsafe { call!(api, cuMemHostGetDevicePointer_v2(&mut memory.address, pointer, 0)) }?;
        Ok(memory)
    }

    /// Where the host sees the memory.
    pub fn pointer(&self) -> *mut u8 {
        self.pointer
    }

    /// Copies `data` to `offset`, a multiple of 16, past the processor's caches if it is large. A large upload then takes
    /// about half as long.
    ///
    /// # Safety
    /// The device must not be using that range.
    pub unsafe fn write(&mut self, offset: usize, data: &[u8]) {
        assert!(offset.is_multiple_of(16) && offset + data.len() <= self.bytes);
        // SAFETY: the range is aligned and inside the allocation, and the caller promises the rest.
        unsafe {
            let to = self.pointer.add(offset);
            let rest = if data.len() < LEAST_STREAMED_BYTES { data } else { stream_vectors(to, data) };
            to.add(data.len() - rest.len()).copy_from_nonoverlapping(rest.as_ptr(), rest.len());
        }
    }

    /// Where kernels see the memory.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Its size.
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

/// Writes the whole vectors of `data` with non-temporal stores, and gives the rest.
///
/// # Safety
/// `to` must be a multiple of 16, with room for `data`.
#[cfg(target_arch = "x86_64")]
unsafe fn stream_vectors(to: *mut u8, data: &[u8]) -> &[u8] {
    use std::arch::x86_64::{_MM_HINT_T0, _mm_loadu_si128, _mm_prefetch, _mm_sfence, _mm_stream_si128};
    let (vectors, rest) = data.as_chunks::<16>();
    // SAFETY: the caller's promise. The fence orders the stores before whatever tells the device of them.
    unsafe {
        for (number, vector) in vectors.iter().enumerate() {
            // The processor's own prefetching stops at the end of each page.
            if number % 4 == 0 {
                _mm_prefetch::<_MM_HINT_T0>(vector.as_ptr().wrapping_add(2048).cast());
            }
            _mm_stream_si128(to.add(16 * number).cast(), _mm_loadu_si128(vector.as_ptr().cast()));
        }
        _mm_sfence();
    }
    rest
}

#[cfg(not(target_arch = "x86_64"))]
unsafe fn stream_vectors(_: *mut u8, data: &[u8]) -> &[u8] {
    data
}

impl Drop for PinnedMemory {
    fn drop(&mut self) {
        // SAFETY: we own the allocation.
        self.context.release(|api| unsafe { (api.cuMemFreeHost)(self.pointer.cast()) });
    }
}

/// Ordinary pages that are pinned for the copy engines. Unlike [`PinnedMemory`] they are fit to hand to a user: a
/// forked child gets its own copy.
pub struct PinnedPages {
    context: &'static Context,
    pages: MmapMut,
    forks: usize,
}

impl PinnedPages {
    /// Maps and pins zeroed pages.
    pub fn new(context: &'static Context, bytes: usize) -> Result<Self> {
        let forks = FORKS.load(Ordering::Relaxed);
        let mut pages = MmapMut::map_anon(bytes).map_err(|_| Error::OutOfMemory { call: "mmap" })?;
        // Huge pages are quicker to pin, where the system has them.
        let _ = pages.advise(Advice::HugePage);
        let flags = CU_MEMHOSTREGISTER_PORTABLE;
        // SAFETY: the pages stay mapped until they are unregistered.
        unsafe { call!(context.api, cuMemHostRegister_v2(pages.as_mut_ptr().cast(), bytes, flags)) }?;
        Ok(Self { context, pages, forks })
    }

    /// After a fork, Linux before 5.9 may move the pages from under the copy engines, which must then leave them be.
    pub fn is_still_pinned(&self) -> bool {
        self.forks == FORKS.load(Ordering::Relaxed)
    }

    /// Their contents.
    pub fn bytes(&self) -> &[u8] {
        &self.pages
    }

    /// Where they start.
    pub fn pointer(&mut self) -> *mut u8 {
        self.pages.as_mut_ptr()
    }
}

impl Drop for PinnedPages {
    fn drop(&mut self) {
        // SAFETY: we registered the pages.
        self.context.release(|api| unsafe { (api.cuMemHostUnregister)(self.pages.as_mut_ptr().cast()) });
    }
}
