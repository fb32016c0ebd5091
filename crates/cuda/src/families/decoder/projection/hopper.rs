//! Projections of many rows by quantized weights on Hopper, through `kernels/projection_hopper.cuh`.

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

/// The warpgroups and tokens of a block.
const SHAPES: [(usize, usize); 10] =
    [(2, 16), (1, 16), (2, 32), (1, 32), (2, 64), (1, 64), (2, 128), (1, 128), (2, 256), (1, 256)];

/// The tokens that a block with several tiles finishes at a time.
const ROUND: usize = 64;

/// As `HopperProjection` names them. A persistent block goes on to further tiles.
#[derive(Debug, Clone, Copy)]
struct Tile {
    groups: usize,
    tokens: usize,
    splits: usize,
    is_persistent: bool,
}

impl Tile {
    /// The tile that should finish first.
    fn choose(problem: &Problem, rows: usize, target: Target) -> Self {
        let mut tiles = Vec::new();
        for (groups, tokens) in SHAPES {
            tiles.extend([1, 2, 4, 8].map(|splits| Self { groups, tokens, splits, is_persistent: false }));
        }
        tiles.retain(|tile| tile.splits <= problem.stages());
        let tile = tiles.into_iter().min_by_key(|tile| tile.cycles(problem, rows, target)).expect("k has a stage");
        let has_waves = tile.splits == 1 && tile.blocks(problem, rows) > target.multiprocessors as usize;
        Self { is_persistent: has_waves && tile.resident() == 1, ..tile }
    }

    fn rows(self) -> usize {
        64 * self.groups
    }

    /// How many blocks share a multiprocessor.
    fn resident(self) -> usize {
        if self.tokens <= ROUND { 2 } else { 1 }
    }

    fn blocks(self, problem: &Problem, rows: usize) -> usize {
        rows.div_ceil(self.tokens) * problem.matrix_rows().div_ceil(self.rows()) * self.splits
    }

    /// The figures are fitted to chains of products on an H100.
    fn cycles(self, problem: &Problem, rows: usize, target: Target) -> usize {
        let usable = target.multiprocessors_for(self.splits.div_ceil(self.resident()));
        let in_turn = self.blocks(problem, rows).div_ceil(usable);
        let steps = problem.stages().div_ceil(self.splits) * problem.steps();
        let wave = |together: usize| {
            // A lone warpgroup has none to hide its dequantizing behind.
            let step = (together * self.groups * (2 * self.tokens + 90)).max(2 * self.tokens + 145).max(240);
            let area = together * self.rows() * self.tokens;
            let gathering = if self.splits > 1 { 1000 + area / 5 } else { 0 };
            steps * step + gathering + 1500 + area / 11
        };
        in_turn / self.resident() * wave(self.resident()) + in_turn % self.resident() * wave(1)
    }

    fn round(self) -> usize {
        if self.is_persistent { ROUND } else { self.tokens }
    }

    fn threads(self) -> usize {
        128 * self.groups + if self.groups > 1 && self.tokens > 128 { 128 } else { 32 }
    }

    /// The stages of weights and of tokens, and the shared memory with them.
    fn memory(self, problem: &Problem, target: Target) -> (usize, usize, usize) {
        let planes = 1 + usize::from(problem.zero.is_none());
        let weights = self.rows() * (ROW_BYTES + planes * 2 * problem.stage_blocks());
        let (input, sums) = (self.tokens * ROW_BYTES, self.round() * (self.rows() + 4) * 4);
        let beside = BARRIER_BYTES + if self.is_persistent { sums } else { 0 };
        let room = (target.shared_bytes as usize + RESERVED_BYTES) / self.resident() - RESERVED_BYTES - beside;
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
    let (graph, &Problem { m, n, ref operands, .. }) = (writer.graph, problem);
    let target = writer.lowering.target;
    let tile @ Tile { groups, tokens, splits, .. } = Tile::choose(problem, problem.usual_rows(graph), target);
    let (weight_stages, input_stages, shared_bytes) = tile.memory(problem, target);

    let input = map(&mut writer, operands.input, &Strided::dense(graph, operands.input), DType::U16, [tokens, 64]);
    let [first, second] = problem.pair().map(|Weights { values, blocks }| {
        let mut map = |part: Value, dtype: DType, length: usize| {
            map(&mut writer, part, &Strided::of(graph, part), dtype, [tile.rows() / 2, length])
        };
        let [scales, zeros] = blocks.expect("the weights are quantized");
        // The kernel doesn't use the map of zero points that are all the same.
        let zeros = if problem.zero.is_none() { zeros } else { scales };
        let [scales, zeros] = [scales, zeros].map(|part| map(part, DType::U16, problem.stage_blocks()));
        format!("{{{}, {scales}, {zeros}}}", map(values, DType::U8, ROW_BYTES))
    });
    let body = format!(
        "{}using Kernel = HopperProjection<Matrix, {groups}, {tokens}, {}, {splits}, {weight_stages}, {input_stages}, {}>;\n\
         static_assert(sizeof(Kernel::Shared) <= {shared_bytes} && Kernel::threads == {});\n\
         Kernel{{{}, {n}}}.run({input}, {first}, {second}, epilogue);",
        problem.prelude(&mut writer, "projection_hopper.cuh", 4),
        tile.round(),
        problem.op.is_gated,
        tile.threads(),
        writer.int(m),
    );
    let blocks: Dim = m.div_ceil(tokens) * (problem.matrix_rows().div_ceil(tile.rows()) * splits);
    let blocks = if tile.is_persistent { (target.multiprocessors as usize).into() } else { blocks };
    let geometry = Geometry {
        shared_bytes: shared_bytes as u32,
        cluster: splits as u32,
        resident_blocks: tile.resident() as u32,
        ..Geometry::new(blocks, tile.threads() as u32)
    };
    writer.launch("projection_hopper", geometry, &body);
}
