//! Decides where the kernels of a run find each input and output, and how the data gets there and back.

use sardonyx_driver::WORKSPACE_BYTES;
use sardonyx_ir::{Result, ensure};

use super::executable::Loaded;
use super::host_tensors::LEAST_PINNED_BYTES;
use super::layout::ALIGNMENT;
use crate::program::Role;

/// A lane's pinned memory for small tensors. It starts with the fault word.
pub(super) const TRAY_BYTES: usize = 1 << 20;
/// Kernels write outputs up to this size over the bus themselves, which saves a copy's latency.
const MOST_MAPPED_BYTES: usize = 4 << 10;

/// What the caller gave for an input or output.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Given {
    Host,
    Device(u64),
    Nothing,
}

/// How an input or output travels. Offsets are into the lane's tray or arena.
#[derive(Clone, Copy)]
pub(super) enum Route {
    /// Kernels use the caller's memory.
    Direct(u64),
    /// Kernels write to the tray.
    Mapped { tray: usize },
    /// Through the tray, to or from the arena.
    Tray { tray: usize, arena: usize },
    /// Straight between the caller's memory and the arena.
    Staged { arena: usize },
}

/// The arena holds cuBLASLt's workspace, then the scratch buffers, then what is staged.
#[derive(Clone, Default)]
pub(super) struct Placement {
    /// For each port, as are the routes.
    pub given: Vec<Given>,
    pub routes: Vec<Route>,
    pub arena_bytes: usize,
    /// The arena's address when the steps were bound.
    pub arena: Option<u64>,
    /// The inputs in the tray lie there as in the arena, for one copy: the tray offset, arena offset and size.
    pub packed: (usize, usize, usize),
}

/// Where the scratch buffers start in the arena.
pub(super) fn scratch_start(loaded: &Loaded) -> usize {
    if loaded.uses.has_blas { WORKSPACE_BYTES } else { 0 }
}

impl Placement {
    pub fn new(loaded: &Loaded, bytes: &[usize], scratch_bytes: usize, given: &[Given]) -> Result<Self> {
        let (program, uses) = (&loaded.program, &loaded.uses);
        let size = |port: usize| bytes[uses.ports[port]];
        let role = |port: usize| &program.buffers[uses.ports[port]].role;
        let (mut tray_end, mut arena_end) = (ALIGNMENT, scratch_start(loaded) + scratch_bytes);
        let take = |end: &mut usize, port| std::mem::replace(end, *end + size(port).next_multiple_of(ALIGNMENT));
        let inputs = (0..given.len()).take_while(|&port| matches!(role(port), Role::Input(_))).count();

        let mut routes = vec![None; given.len()];
        let mut packed = (tray_end, arena_end, 0);
        for port in (0..given.len()).filter(|&port| given[port] == Given::Host) {
            let room = if port < inputs { TRAY_BYTES / 2 } else { TRAY_BYTES };
            if tray_end + size(port) > room || port >= inputs && size(port) >= LEAST_PINNED_BYTES {
                continue;
            }
            let tray = take(&mut tray_end, port);
            let mapped = port >= inputs && size(port) <= MOST_MAPPED_BYTES && uses.single_kernel[uses.ports[port]];
            routes[port] = Some(if mapped {
                Route::Mapped { tray }
            } else {
                Route::Tray { tray, arena: take(&mut arena_end, port) }
            });
            if port < inputs {
                packed.2 = tray + size(port) - packed.0;
            }
        }

        let range = |port: usize| match given[port] {
            Given::Device(address) => (address, address + size(port) as u64),
            Given::Host | Given::Nothing => (0, 0),
        };
        let ranges: Vec<_> = (0..given.len()).map(range).collect();
        let in_place = |output: usize, input: usize| match (role(output), role(input)) {
            (&Role::Output(o), &Role::Input(i)) => given[output] == given[input] && program.in_place.allows(o, i),
            _ => false,
        };
        for (port, &(start, end)) in ranges.iter().enumerate() {
            let earlier = if port < inputs || start == end { &[] } else { &ranges[..port] };
            let mut clashes = false;
            for (other, _) in earlier.iter().enumerate().filter(|(_, other)| start.max(other.0) < end.min(other.1)) {
                ensure!(other < inputs, Input, "two outputs are bound to overlapping GPU memory");
                clashes |= !in_place(port, other);
            }
            routes[port].get_or_insert_with(|| match given[port] {
                Given::Device(address) if address % 16 == 0 && !clashes => Route::Direct(address),
                _ => Route::Staged { arena: take(&mut arena_end, port) },
            });
        }
        let routes = routes.into_iter().flatten().collect();
        Ok(Self { given: given.to_vec(), routes, arena_bytes: arena_end, arena: None, packed })
    }
}
