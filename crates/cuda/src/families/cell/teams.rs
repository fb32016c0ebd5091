//! Recurrent layers whose weights stay in the registers of a team of blocks, through `kernels/cell.cuh`.

use sardonyx_compiler::Group;
use sardonyx_ir::DType;

use super::Layers;
use crate::codegen::{Geometry, Writer};
use crate::lower::Lowering;
use crate::program::Target;

const MOST_THREADS: usize = 512;
/// The most threads of a block that each have as many registers as a thread can.
const ROOMY_THREADS: usize = 256;
/// The largest cluster that every Hopper GPU can launch.
const MOST_CLUSTERED: usize = 8;
/// The fewest threads that share the sums of one unit, and so the most sequences of one team.
const LEAST_SPLIT: usize = 8;
/// The products and the units in a tile of the tensor cores.
const TILE: usize = 4;
/// The elements between two sequences' states, which a tile loads together, that put them in different banks.
const TILED_GAP: usize = 16;
/// The least registers of a thread that hold anything but weights, and the most that hold weights.
const WORKING_REGISTERS: usize = 80;
const MOST_WEIGHT_REGISTERS: usize = 144;
/// With fewer weights than this, teams are quicker than matrix products at any batch. With more, for this many turns.
const FEW_WEIGHT_BYTES: usize = 256 << 10;
const MOST_TURNS: usize = 2;
/// Shared memory that every supported GPU has.
const MOST_SHARED_BYTES: usize = 96 << 10;

/// How a layer's work is shared out, as the parameters of the kernels' `Cell`.
#[derive(Clone, Copy)]
struct Team {
    blocks: usize,
    /// Whether the blocks lie all over the GPU, rather than in a cluster.
    is_grid: bool,
    split: usize,
    threads: usize,
    rounds: usize,
    /// A thread's vectors of weights for each product, and how many of them stay in registers.
    terms: usize,
    held: usize,
}

impl Team {
    /// The fewest blocks whose registers hold the weights, or else as many as can work together.
    fn choose(dtype: DType, products: usize, hidden: usize, target: Target) -> Self {
        let of = |blocks: usize, split: usize, is_grid: bool| {
            let (wanted, terms) = (hidden.div_ceil(blocks) * split, dtype.bytes(hidden).div_ceil(16 * split));
            let rounds = wanted.div_ceil(MOST_THREADS);
            let threads = wanted.div_ceil(rounds).next_multiple_of(32);
            // Each quarter of a multiprocessor has a quarter of its registers.
            let spare = (65536 / threads.next_multiple_of(128) - WORKING_REGISTERS).min(MOST_WEIGHT_REGISTERS);
            let held = if rounds == 1 { terms.min(spare / (4 * products)) } else { 0 };
            Self { blocks, is_grid, split, threads, rounds, terms, held }
        };
        if !target.is_hopper() {
            return of(1, LEAST_SPLIT, false);
        }
        let clusters = (0..=MOST_CLUSTERED.ilog2()).map(|power| of(1 << power, LEAST_SPLIT, false));
        let grid = |split: usize| {
            of((hidden * split).div_ceil(ROOMY_THREADS).min(target.multiprocessors as usize), split, true)
        };
        let mut teams = clusters.chain([LEAST_SPLIT, 2 * LEAST_SPLIT].map(grid));
        teams.find(|team| team.held == team.terms).unwrap_or_else(|| grid(32))
    }

    /// The two copies of the hidden state of one sequence, each with a `gap` after it.
    fn shared_bytes(&self, dtype: DType, gap: usize) -> usize {
        let units = self.blocks * self.rounds * self.threads / self.split;
        dtype.bytes(2 * (units.next_multiple_of(4 * self.split) + gap))
    }

    /// How many teams run at once. Large clusters leave some multiprocessors over.
    fn at_once(&self, target: Target) -> usize {
        let eighths = if self.is_grid || self.blocks <= 2 { 8 } else { 7 };
        target.multiprocessors as usize * eighths / 8 / self.blocks
    }

    /// The C++ type, and the file that defines it.
    fn source(&self) -> (String, &'static str) {
        match self.blocks {
            blocks if self.is_grid => (format!("GridTeam<{blocks}, {}>", self.split), "cell_grid.cuh"),
            1 => ("OneBlock".into(), "cell.cuh"),
            blocks => (format!("ClusterTeam<{blocks}>"), "cell_hopper.cuh"),
        }
    }
}

/// How a batch is shared out among teams.
pub(super) struct Schedule {
    team: Team,
    /// Those that a team takes together.
    sequences: usize,
    /// Whether the products run on tensor cores.
    is_tiled: bool,
}

impl Schedule {
    /// Sequences share a team only when there are too few multiprocessors to give each its own.
    pub fn choose(all: &Layers, target: Target) -> Self {
        let &Layers { graph, dtype, products, hidden, batch, layers, .. } = all;
        let fits = |team: &Team, sequences: usize| {
            graph.sizes.at_most(batch.div_ceil(sequences) * layers, team.at_once(target))
        };
        let [plain, tiled] = [products, TILE].map(|products| Team::choose(dtype, products, hidden, target));
        let is_enough = |&sequences: &usize| {
            2 * sequences * plain.shared_bytes(dtype, 0) > MOST_SHARED_BYTES
                || fits(&plain, sequences)
                || graph.sizes.at_most(batch, sequences)
        };
        let sequences = (0..LEAST_SPLIT.ilog2()).map(|power| 1 << power).find(is_enough).unwrap_or(LEAST_SPLIT);
        let fills_tiles = (TILE - 1..=TILE).contains(&products) && sequences >= LEAST_SPLIT / 2;
        let holds_tiles = tiled.held == tiled.terms && tiled.threads.is_multiple_of(TILE * tiled.split);
        let is_tiled = all.use_tf32 && dtype == DType::F32 && fills_tiles && holds_tiles;
        let (mut team, sequences) = if is_tiled { (tiled, LEAST_SPLIT) } else { (plain, sequences) };
        // A grid's steps take longer than a cluster's, but more teams run at once.
        team.is_grid |= team.blocks == MOST_CLUSTERED && !fits(&team, sequences);
        Self { team, sequences, is_tiled }
    }

    /// Whether steps would be shorter as matrix products: if the teams take many turns, or load most of their weights
    /// in every step.
    pub fn is_slow(&self, all: &Layers, target: Target) -> bool {
        let (Team { held, terms, .. }, jobs) = (self.team, all.batch.div_ceil(self.sequences) * all.layers);
        let turns = if held < terms { 1 } else { MOST_TURNS };
        all.weight_bytes() >= FEW_WEIGHT_BYTES
            && (4 * held < terms || all.graph.sizes.less(turns * self.team.at_once(target), jobs))
    }

    pub fn launch(self, lowering: &mut Lowering, group: &Group, all: &Layers) {
        let (Self { team, sequences, is_tiled }, target) = (self, lowering.target);
        let Team { blocks, is_grid, threads, rounds, held, .. } = team;
        let (multiplier, gap) = if is_tiled { ("TensorProducts", TILED_GAP) } else { ("PlainProducts", 0) };
        let (kind, header) = team.source();
        if is_grid {
            let mut writer = Writer::new(lowering, group);
            writer.include(header);
            let result = writer.pointer(all.value);
            let count = writer.long(all.steps * all.batch * all.layers * all.hidden);
            let geometry = Geometry::new((target.multiprocessors as usize).into(), MOST_THREADS as u32);
            writer.launch("cell_marks", geometry, &format!("mark_missing({result}, {count});"));
        }
        let mut writer = Writer::new(lowering, group);
        writer.include(header);
        if is_tiled {
            writer.include("cell_mma.cuh");
        }
        let body = format!(
            "{}Cell<Layers, {kind}, {multiplier}, {threads}, {rounds}, {sequences}, {held}, {gap}> cell{{layers}};\n{}",
            all.declaration(&mut writer),
            all.run(&mut writer)
        );
        let teams = if is_grid { team.at_once(target).into() } else { all.batch.div_ceil(sequences) * all.layers };
        let geometry = Geometry {
            shared_bytes: (sequences * team.shared_bytes(all.dtype, gap)) as u32,
            cluster: if is_grid { 1 } else { blocks as u32 },
            is_cooperative: is_grid,
            resident_blocks: 1,
            ..Geometry::new(teams * blocks, threads as u32)
        };
        writer.launch("cell", geometry, &body);
    }
}
