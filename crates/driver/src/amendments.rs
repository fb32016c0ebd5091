//! A table of new grids and arguments for a graph's kernels, which the graph's first kernel applies on the device.
//! That costs the host a store for each changed word, where the driver takes microseconds to patch each node.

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
    captured: u64,
    offset: u16,
    bytes: u16,
    /// Its place in the table, from the first time that it has another value.
    entry: Option<u32>,
}

pub struct Amendments {
    table: PinnedMemory,
    entries: u32,
    /// The words that the table still has room for.
    room: usize,
    /// The device's handle and the words of each kernel, in the order of their capture.
    nodes: Vec<(u64, Vec<Word>)>,
}

fn words(geometry: &Geometry, arguments: &Arguments) -> impl Iterator<Item = u64> {
    let [x, y, z] = geometry.grid.map(u64::from);
    [x | y << 32 | z << 48].into_iter().chain(arguments.words())
}

impl Amendments {
    /// Captures the launch of `amend`, with a table for kernels that have these arguments.
    ///
    /// # Safety
    /// The stream must be capturing, `amend` must be that of `kernels/amend.cuh`, and it and the result must outlive
    /// the graph's launches.
    pub unsafe fn capture(stream: &Stream, amend: &Kernel, table: Table) -> Result<Self> {
        let Table { memory, blocks, room } = table;
        let grid = [blocks as u32, 1, 1];
        let geometry = Geometry { grid, threads: THREADS_PER_BLOCK as u32, ..Geometry::default() };
        let mut arguments = Arguments::new(&[false]);
        arguments.set_word(0, memory.address());
        // SAFETY: the caller's promise.
        unsafe { amend.launch(stream, &geometry, &arguments, false) }?;
        Ok(Self { table: memory, entries: 0, room, nodes: Vec::new() })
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
        arguments: &Arguments,
    ) -> Result<()> {
        let mut places = vec![(0, 0)];
        for (offset, bytes) in kernel.parameters(arguments.count())? {
            places.extend((0..bytes).step_by(8).map(|at| ((offset + at) as u16, bytes.min(8) as u16)));
        }
        let word = |(captured, (offset, bytes))| Word { captured, offset, bytes, entry: None };
        let words: Vec<_> = words(geometry, arguments).zip(places).map(word).collect();
        self.room = self.room.checked_sub(words.len()).expect("the table was made for these arguments");
        // SAFETY: the caller's promise. The first kernel must not start before the amendments are made.
        let node = unsafe { kernel.launch_with(stream, geometry, arguments, !self.nodes.is_empty(), true) }?;
        if node == 0 {
            return Err(Error::Call { call: "cuLaunchKernelEx", reason: "the device can't update the node".into() });
        }
        self.nodes.push((node, words));
        Ok(())
    }

    /// Gives the kernel that was captured as this number another grid and arguments.
    ///
    /// # Safety
    /// No launch of the graph may be under way.
    pub unsafe fn amend(&mut self, number: usize, geometry: &Geometry, arguments: &Arguments) {
        let (node, known) = &mut self.nodes[number];
        for (word, value) in known.iter_mut().zip(words(geometry, arguments)) {
            if word.entry.is_some() || word.captured != value {
                let entry = *word.entry.get_or_insert_with(|| {
                    self.entries += 1;
                    self.entries - 1
                });
                let amendment = Amendment { node: *node, value, offset: word.offset.into(), bytes: word.bytes.into() };
                // SAFETY: the table has room for every word, and by the caller's promise nothing reads it now.
                unsafe { self.table.pointer().cast::<Amendment>().add(entry as usize).write(amendment) };
            }
        }
    }
}

/// The memory of [`Amendments`], which can't be allocated during a capture.
pub struct Table {
    memory: PinnedMemory,
    blocks: usize,
    room: usize,
}

impl Table {
    /// An empty table for kernels with these arguments.
    pub fn new(context: &'static Context, kernels: &[&Arguments]) -> Result<Self> {
        let room = kernels.iter().map(|arguments| 1 + arguments.words().count()).sum();
        let blocks = (kernels.len() * THREADS_PER_NODE).div_ceil(THREADS_PER_BLOCK);
        let memory = PinnedMemory::new(context, (room + blocks * THREADS_PER_BLOCK) * size_of::<Amendment>())?;
        // SAFETY: the memory is ours.
        unsafe { memory.pointer().write_bytes(0, memory.bytes()) };
        Ok(Self { memory, blocks, room })
    }
}
