//! Which launches use each buffer, and from that the scratch buffers' places in the arena.

use std::collections::BTreeSet;

use super::symbols::{self, Symbols};
use crate::program::{Argument, BufferId, Pointer, Program, Role, Work};

/// Of everything that the runtime places itself.
pub(super) const ALIGNMENT: usize = 256;

/// The facts about a program that hold for all sizes.
pub(super) struct Uses {
    /// For each launch, the buffers that it names, once each.
    pub buffers: Vec<Vec<BufferId>>,
    /// For each buffer, the launches that name it, in order.
    pub launches: Vec<Vec<usize>>,
    /// For each launch, the symbols in its sizes and offsets.
    pub symbols: Vec<Symbols>,
    /// The inputs and then the outputs.
    pub ports: Vec<BufferId>,
    /// For each buffer, whether just one kernel names it, and only by plain pointers.
    pub single_kernel: Vec<bool>,
    pub has_blas: bool,
    /// When scratch buffers come and go, in order.
    events: Vec<(BufferId, Event)>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Needed,
    Finished,
}

fn pointers(work: &Work) -> Vec<(Pointer, bool)> {
    match work {
        Work::Kernel(kernel) => Vec::from_iter(kernel.arguments.iter().filter_map(|argument| match argument {
            Argument::Pointer(pointer) => Some((*pointer, true)),
            Argument::TensorMap(map) => Some((map.pointer, false)),
            Argument::I32(_) | Argument::I64(_) | Argument::Fault => None,
        })),
        Work::Blas(blas) => {
            let all = [Some(blas.a.pointer), Some(blas.b.pointer), blas.c.map(|c| c.1), Some(blas.d), blas.bias];
            all.into_iter().flatten().map(|pointer| (pointer, false)).collect()
        }
    }
}

impl Uses {
    pub fn new(program: &Program) -> Self {
        let mut launches = vec![Vec::new(); program.buffers.len()];
        let mut single_kernel = vec![true; program.buffers.len()];
        let mut buffers = Vec::new();
        for (position, launch) in program.launches.iter().enumerate() {
            let mut named = BTreeSet::new();
            for (Pointer { buffer, .. }, plain) in pointers(&launch.work) {
                if named.insert(buffer) {
                    launches[buffer].push(position);
                }
                single_kernel[buffer] &= plain && launches[buffer].len() == 1;
            }
            buffers.push(Vec::from_iter(named));
        }
        let with_role =
            |is: fn(&Role) -> bool| (0..program.buffers.len()).filter(move |&id| is(&program.buffers[id].role));
        let scratch = with_role(|role| *role == Role::Scratch)
            .filter_map(|id| Some((id, *launches[id].first()?, *launches[id].last()?)));
        let mut events: Vec<_> =
            scratch.flat_map(|(id, first, last)| [(first, Event::Needed, id), (last, Event::Finished, id)]).collect();
        events.sort();
        let inputs = with_role(|role| matches!(role, Role::Input(_)));
        Self {
            buffers,
            launches,
            symbols: program.launches.iter().map(|launch| symbols::of_work(&launch.work)).collect(),
            ports: inputs.chain(with_role(|role| matches!(role, Role::Output(_)))).collect(),
            single_kernel,
            has_blas: program.launches.iter().any(|launch| matches!(launch.work, Work::Blas(_))),
            events: events.into_iter().map(|(_, event, id)| (id, event)).collect(),
        }
    }

    /// The offset of each scratch buffer that is used, given every buffer's size, and the bytes that they span.
    ///
    /// Buffers take turns in slots. One that fits no free slot widens the largest, so few slots are ever made.
    pub fn lay_out(&self, bytes: &[usize]) -> (Vec<(BufferId, usize)>, usize) {
        let (mut slot_of, mut sizes) = (vec![0; bytes.len()], Vec::new());
        let mut free = BTreeSet::new();
        for &(id, event) in &self.events {
            if event == Event::Finished {
                free.insert((sizes[slot_of[id]], slot_of[id]));
                continue;
            }
            let size = bytes[id].next_multiple_of(ALIGNMENT);
            let best = free.range((size, 0)..).next().or(free.last()).copied();
            let (room, slot) = best.unwrap_or((0, sizes.len()));
            free.remove(&(room, slot));
            sizes.resize(sizes.len().max(slot + 1), 0);
            (sizes[slot], slot_of[id]) = (room.max(size), slot);
        }
        let mut end = 0usize;
        let next_start = |&size: &usize| {
            let start = end;
            end = start.saturating_add(size);
            start
        };
        let starts: Vec<_> = sizes.iter().map(next_start).collect();
        let needed = self.events.iter().filter(|(_, event)| *event == Event::Needed);
        (needed.map(|&(id, _)| (id, starts[slot_of[id]])).collect(), end)
    }
}
