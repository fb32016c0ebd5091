//! A kernel's arguments, laid out once as a row of words and changed in place.

use std::ffi::c_void;
use std::ptr::null_mut;

use smallvec::{SmallVec, smallvec};

/// One word serves any parameter of up to eight bytes.
pub struct Arguments {
    words: Vec<u64>,
    /// A bit for each word that has had another value since [`Self::take_changes`].
    changed: SmallVec<[u64; 2]>,
    /// Into `words`, which never moves. A final null lets the emulator count the arguments.
    pointers: Vec<*mut c_void>,
}

// SAFETY: the pointers lead only into the value's own words.
unsafe impl Send for Arguments {}

impl Arguments {
    /// Zeroed arguments of so many words each.
    pub fn new(lengths: impl Iterator<Item = usize> + Clone) -> Self {
        let mut words = vec![0u64; lengths.clone().sum()];
        let place = |next: &mut *mut u64, length| Some(std::mem::replace(next, next.wrapping_add(length)).cast());
        let pointers = lengths.scan(words.as_mut_ptr(), place).chain([null_mut()]).collect();
        Self { changed: smallvec![0; words.len().div_ceil(64)], words, pointers }
    }

    /// Sets the words from `first` on, counted over all arguments.
    #[inline]
    pub fn set(&mut self, first: usize, values: &[u64]) {
        for (position, &value) in (first..).zip(values) {
            let old = std::mem::replace(&mut self.words[position], value);
            self.changed[position / 64] |= u64::from(old != value) << (position % 64);
        }
    }

    /// Gives `note` the position and value of each word that has changed since the last call.
    pub(crate) fn take_changes(&mut self, mut note: impl FnMut(usize, u64)) {
        for (first, bits) in (0..).step_by(64).zip(&mut self.changed) {
            while *bits != 0 {
                let position = first + bits.trailing_zeros() as usize;
                note(position, self.words[position]);
                *bits &= *bits - 1;
            }
        }
    }

    pub(crate) fn count(&self) -> usize {
        self.pointers.len() - 1
    }

    pub(crate) fn word_count(&self) -> usize {
        self.words.len()
    }

    /// The driver only reads through these, whatever its prototypes say.
    pub(crate) fn pointers(&self) -> *mut *mut c_void {
        self.pointers.as_ptr().cast_mut()
    }
}
