//! A table of new grids and arguments for a graph's kernels, which the graph's first kernel applies on the device.
//! That costs the host a store for each changed word, where the driver takes microseconds to patch each node.

use std::num::NonZeroU32;

use crate::{Arguments, Context, Error, Geometry, Kernel, PinnedMemory, Result, Stream};

/// The threads of the applying kernel for each node, which seldom has more entries.
const THREADS_PER_NODE: usize = 10;
const THREADS_PER_BLOCK: usize = 32;

/// As in `kernels/amend.cuh`.
#[derive(Clone, Copy, Default)]
#[repr(C, align(32))]
struct Amendment {
    node: u64,
    value: u64,
    offset: u32,
    bytes: u32,
}

/// A node's grid, or a word of its arguments.
struct Word {
    offset: u16,
    bytes: u16,
    /// Its place in the table, counted from 1, once it has had another value than the captured one.
    entry: Option<NonZeroU32>,
}

struct Node {
    /// The device's name for it.
    handle: u64,
    grid: [u32; 3],
    /// The position of its grid among the words. Its arguments follow.
    first_word: usize,
}

pub struct Amendments {
    table: PinnedMemory,
    entries: u32,
    /// Of the applying kernel.
    blocks: u32,
    /// The words that the table has room for.
    room: usize,
    /// In the order of their capture.
    nodes: Vec<Node>,
    words: Vec<Word>,
}

impl Amendments {
    /// An empty table for kernels with these arguments. It can't be allocated during a capture.
    pub fn new(context: &'static Context, kernels: &[&Arguments]) -> Result<Self> {
        let room = kernels.iter().map(|arguments| 1 + arguments.word_count()).sum();
        let blocks = (kernels.len() * THREADS_PER_NODE).div_ceil(THREADS_PER_BLOCK);
        let table = PinnedMemory::new(context, (room + blocks * THREADS_PER_BLOCK) * size_of::<Amendment>())?;
        // SAFETY: the memory is ours.
        unsafe { table.pointer().write_bytes(0, table.bytes()) };
        Ok(Self { table, entries: 0, blocks: blocks as u32, room, nodes: Vec::new(), words: Vec::new() })
    }

    /// Captures the launch of the kernel that applies the table, which comes before all others.
    ///
    /// # Safety
    /// `amend` must be the kernel of `kernels/amend.cuh`. When it runs, the graph must be uploaded and the table alive.
    pub unsafe fn apply(&self, stream: &Stream, amend: &Kernel) -> Result<()> {
        let geometry = Geometry { grid: [self.blocks, 1, 1], threads: THREADS_PER_BLOCK as u32, ..Geometry::default() };
        let mut arguments = Arguments::new([1].into_iter());
        arguments.set(0, &[self.table.address()]);
        // SAFETY: the caller's promise.
        unsafe { amend.launch(stream, &geometry, &arguments, false) }
    }

    /// Captures a launch that can be amended.
    ///
    /// # Safety
    /// As for [`Kernel::launch`], on the stream that is being captured.
    pub unsafe fn launch(
        &mut self,
        stream: &Stream,
        kernel: &Kernel,
        geometry: &Geometry,
        arguments: &mut Arguments,
    ) -> Result<()> {
        let (first_word, word) = (self.words.len(), |offset: usize, bytes: usize| Word {
            offset: offset as u16,
            bytes: bytes as u16,
            entry: None,
        });
        self.words.push(word(0, 0));
        for (offset, bytes) in kernel.parameters(arguments.count())? {
            self.words.extend((0..bytes).step_by(8).map(|at| word(offset + at, bytes.min(8))));
        }
        assert!(self.words.len() <= self.room, "the table was made for these arguments");
        arguments.take_changes(|_, _| ());
        // SAFETY: the caller's promise. The first kernel must not start before the amendments are made.
        let handle = unsafe { kernel.launch_with(stream, geometry, arguments, !self.nodes.is_empty(), true) }?;
        if handle == 0 {
            return Err(Error::Call { call: "cuLaunchKernelEx", reason: "the device can't update the node".into() });
        }
        self.nodes.push(Node { handle, grid: geometry.grid, first_word });
        Ok(())
    }

    /// Gives the kernel that was captured as this number another grid, and the changes to the arguments that it was
    /// captured with.
    ///
    /// # Safety
    /// No launch of the graph may be under way.
    pub unsafe fn amend(&mut self, number: usize, geometry: &Geometry, arguments: &mut Arguments) {
        let node = &mut self.nodes[number];
        let (handle, words) = (node.handle, &mut self.words[node.first_word..]);
        let mut write = |position: usize, value: u64| {
            let word = &mut words[position];
            let entry = word.entry.get_or_insert_with(|| {
                self.entries += 1;
                NonZeroU32::MIN.saturating_add(self.entries - 1)
            });
            let place = entry.get() as usize - 1;
            let amendment = Amendment { node: handle, value, offset: word.offset.into(), bytes: word.bytes.into() };
            // SAFETY: the table has room for every word, and by the caller's promise nothing reads it now.
            unsafe { self.table.pointer().cast::<Amendment>().add(place).write(amendment) };
        };
        if std::mem::replace(&mut node.grid, geometry.grid) != geometry.grid {
            let [x, y, z] = geometry.grid.map(u64::from);
            write(0, x | y << 32 | z << 48);
        }
        arguments.take_changes(|position, value| write(1 + position, value));
    }
}
