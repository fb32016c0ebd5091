//! Projections of many rows on Hopper, through `kernels/projection_hopper.cuh`, whose parameters a [`Tile`] holds.

use sardonyx_compiler::{Strided, VECTOR_BYTES};
use sardonyx_ir::{DType, Dim, Value, Weights};

use super::Problem;
use crate::codegen::{Geometry, Writer};
use crate::program::{Target, TensorMap};

/// The bytes of a row in a stage of either ring.
const ROW_BYTES: usize = 128;
const BARRIER_BYTES: usize = 768;
/// What the driver keeps of a multiprocessor's shared memory for each block.
const RESERVED_BYTES: usize = 1024;

/// The warpgroups, slabs and tokens of a block, and how many blocks share a multiprocessor.
const SHAPES: [[usize; 4]; 9] = [
    [1, 1, 16, 2],
    [2, 1, 16, 2],
    [1, 1, 32, 2],
    [2, 1, 32, 2],
    [1, 1, 64, 2],
    [2, 1, 64, 2],
    [2, 1, 96, 1],
    [2, 1, 128, 1],
    [2, 1, 256, 1],
];

/// The tokens that a block with several tiles finishes at a time.
const ROUND: usize = 64;

#[derive(Debug, Clone, Copy)]
struct Tile {
    groups: usize,
    slabs: usize,
    tokens: usize,
    resident: usize,
    splits: usize,
    is_persistent: bool,
}

impl Tile {
    /// The tile that should finish first.
    fn choose(problem: &Problem, rows: usize, target: Target) -> Self {
        let key = format!("SX_Q{}x{}", problem.matrix_rows(), problem.k);
        if let Ok(spec) = std::env::var(key) {
            let v: Vec<usize> = spec.split('-').map(|x| x.parse().unwrap()).collect();
            let [groups, slabs, tokens, resident, splits, persistent] = v[..] else { panic!() };
            return Self { groups, slabs, tokens, resident, splits, is_persistent: persistent > 0 };
        }
        let tiles = SHAPES.into_iter().flat_map(|[groups, slabs, tokens, resident]| {
            [1, 2, 4, 8].map(|splits| Self { groups, slabs, tokens, resident, splits, is_persistent: false })
        });
        let possible = tiles.filter(|tile| tile.splits <= problem.stages());
        let tile = possible.min_by_key(|tile| tile.cycles(problem, rows, target)).expect("every k has a stage");
        let has_waves = tile.splits == 1 && tile.blocks(problem, rows) > target.multiprocessors as usize;
        Self { is_persistent: has_waves && tile.tokens >= 2 * ROUND, ..tile }
    }

    fn blocks(self, problem: &Problem, rows: usize) -> usize {
        rows.div_ceil(self.tokens) * problem.matrix_rows().div_ceil(self.rows()) * self.splits
    }

    /// The figures are fitted to chains of products on an H100.
    fn cycles(self, problem: &Problem, rows: usize, target: Target) -> usize {
        let (blocks, slabs) = (self.blocks(problem, rows), self.groups * self.slabs);
        let in_turn = blocks.div_ceil(target.multiprocessors_for(self.splits.div_ceil(self.resident)));
        let together = in_turn.min(self.resident);
        let loading = together * (self.tokens * ROW_BYTES + self.rows() * problem.bits * 8) / 40;
        let step = (together * slabs * (2 * self.tokens).max(110) + 70).max(loading).max(200);
        let steps = problem.stages().div_ceil(self.splits) * problem.steps();
        let finishing = 1500 + self.rows() * self.tokens / 10 + if self.splits > 1 { 1200 } else { 0 };
        in_turn * (steps * step + finishing) / together
    }

    /// How many products of 16 elements are issued together. A stage takes an even number of batches.
    fn batch(self, problem: &Problem) -> usize {
        if problem.steps() > 1 && self.slabs * self.tokens <= 128 { 4 } else { 2 }
    }

    fn round(self) -> usize {
        if self.is_persistent { ROUND / self.slabs } else { self.tokens }
    }

    fn rows(self) -> usize {
        64 * self.groups * self.slabs
    }

    /// The registers that the multiplying threads get from a whole loading warpgroup, or 0 if they need none.
    fn registers(self, problem: &Problem) -> usize {
        let each = |warps: usize| 512 / (warps * self.resident).div_ceil(4) / 8 * 8;
        if self.slabs * (self.tokens / 2 + 8 * self.batch(problem)) + 32 <= each(4 * self.groups + 1) {
            return 0;
        }
        ((each(4 * self.groups + 4) * (self.groups + 1) - 24) / self.groups / 8 * 8).min(240)
    }

    /// The stages of weights and of tokens, and the shared memory with them.
    fn memory(self, problem: &Problem, target: Target) -> (usize, usize, usize) {
        let planes = usize::from(problem.bits < 16) + usize::from(problem.zero.is_none());
        let weights = self.rows() * (ROW_BYTES + planes * 2 * problem.stage_blocks());
        let (input, sums) = (self.tokens * ROW_BYTES, self.round() * (self.rows() + 4) * 4);
        let beside = BARRIER_BYTES + if self.is_persistent { sums } else { 0 };
        let room = (target.shared_bytes as usize + RESERVED_BYTES) / self.resident - RESERVED_BYTES - beside;
        let knob = std::env::var("SX_ROOM").ok().filter(|_| self.resident > 1);
        let room = knob.map_or(room, |room| room.parse::<usize>().unwrap() << 10);
        // The weights come from further away, so their ring reaches twice as far along k.
        let needed = if self.is_persistent { 8 } else { problem.stages().div_ceil(self.splits).clamp(2, 8) };
        let least = (room / (weights + problem.steps().div_ceil(2) * input)).clamp(2, needed);
        let input_stages = ((room - least * weights) / input).min(least * problem.steps()).min(12);
        let weight_stages = ((room - input_stages * input) / weights).min(needed);
        let rings = weight_stages * weights + input_stages * input;
        (weight_stages, input_stages, (rings + beside).max(sums + BARRIER_BYTES))
    }
}

impl Problem {
    fn stages(&self) -> usize {
        (self.k * self.bits).div_ceil(8 * ROW_BYTES)
    }

    /// The steps of 64 elements in a stage.
    fn steps(&self) -> usize {
        16 / self.bits
    }

    /// How many scales of a row come with a stage.
    fn stage_blocks(&self) -> usize {
        (8 * ROW_BYTES / self.bits / self.block).max(VECTOR_BYTES / 2)
    }
}

/// The tensor copy engine reads only rows of whole vectors.
pub(super) fn suits(writer: &Writer, problem: &Problem) -> bool {
    let is_aligned = |scales: Value| {
        let distances = [Strided::of(writer.graph, scales).offset, writer.graph[scales].columns()];
        distances.into_iter().all(|distance| writer.graph.sizes.divisible(distance, VECTOR_BYTES / 2))
    };
    writer.lowering.target.is_hopper()
        && problem.n.is_multiple_of(4)
        && problem.operands.matrices.iter().filter_map(|matrix| matrix.blocks).all(|[scales, _]| is_aligned(scales))
}

/// The parameter that loads `tile`, a number of rows by a number of bytes or halves, from the dense matrix at `view`.
fn map(writer: &mut Writer, matrix: Value, view: &Strided, dtype: DType, tile: [usize; 2]) -> String {
    let node = &writer.graph[matrix];
    let row_bits = node.columns() * node.dtype.bits();
    let map = TensorMap {
        pointer: writer.lowering.start(view),
        dtype,
        tf32: false,
        sizes: vec![row_bits.div_floor(dtype.bits()), node.shape[0]],
        strides: vec![row_bits.div_floor(8)],
        tile: vec![tile[1] as u32, tile[0] as u32],
        swizzle_bytes: if dtype.bytes(tile[1]) == ROW_BYTES { ROW_BYTES as u32 } else { 0 },
        windows: Vec::new(),
    };
    writer.tensor_map(map)
}

pub(super) fn launch(mut writer: Writer, problem: &Problem) {
    let (graph, &Problem { m, n, k, ref operands, .. }) = (writer.graph, problem);
    let target = writer.lowering.target;
    let tile @ Tile { groups, slabs, tokens, resident, splits, .. } =
        Tile::choose(problem, problem.usual_rows(graph), target);
    let (weight_stages, input_stages, shared_bytes) = tile.memory(problem, target);
    let (batch, registers, round) = (tile.batch(problem), tile.registers(problem), tile.round());

    let input = map(&mut writer, operands.input, &Strided::dense(graph, operands.input), DType::U16, [tokens, 64]);
    let [first, second] = problem.pair().map(|Weights { values, blocks }| {
        let mut map = |part: Value, dtype: DType, length: usize| {
            map(&mut writer, part, &Strided::of(graph, part), dtype, [tile.rows() / 2, length])
        };
        // A map that the kernel doesn't use repeats the one before it.
        let values = map(values, DType::U8, ROW_BYTES);
        let mut factors = |part: Option<Value>| part.map(|part| map(part, DType::U16, problem.stage_blocks()));
        let scales = factors(blocks.map(|[scales, _]| scales)).unwrap_or(values.clone());
        let zeros = factors(blocks.map(|[_, zeros]| zeros).filter(|_| problem.zero.is_none()));
        format!("{{{values}, {scales}, {}}}", zeros.unwrap_or(scales.clone()))
    });
    let body = format!(
        "{}using Kernel = HopperProjection<Matrix, {groups}, {slabs}, {tokens}, {weight_stages}, {input_stages}, {}, \
         {batch}, {registers}, {round}>;\n\
         static_assert(sizeof(Kernel::Shared) <= {shared_bytes});\n\
         Kernel{{{}, {n}, {k}, {splits}}}.run({input}, {first}, {second}, epilogue);",
        problem.prelude(&mut writer, "projection_hopper.cuh", 4),
        problem.op.is_gated,
        writer.int(m),
    );
    let blocks: Dim = m.div_ceil(tokens) * (problem.matrix_rows().div_ceil(tile.rows()) * splits);
    let blocks = if tile.is_persistent { (target.multiprocessors as usize).into() } else { blocks };
    let geometry = Geometry {
        shared_bytes: shared_bytes as u32,
        cluster: splits as u32,
        resident_blocks: resident as u32,
        ..Geometry::new(blocks, (128 * groups + if registers > 0 { 128 } else { 32 }) as u32)
    };
    writer.launch("projection_hopper", geometry, &body);
}
