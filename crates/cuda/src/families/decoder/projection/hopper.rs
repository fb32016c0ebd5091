//! Projections of many rows on Hopper, through `kernels/projection_hopper.cuh`, whose parameters a [`Tile`] holds.

use sardonyx_compiler::{Strided, VECTOR_BYTES};
use sardonyx_ir::{DType, Dim, Value, Weights};

use super::Problem;
use crate::codegen::{Geometry, Writer};
use crate::program::{Target, TensorMap};

/// The bytes of a row in a stage of either ring.
const ROW_BYTES: usize = 128;
const BARRIER_BYTES: usize = 768;

#[derive(Debug, Clone, Copy)]
struct Tile {
    groups: usize,
    slabs: usize,
    tokens: usize,
    weight_stages: usize,
    input_stages: usize,
    resident: usize,
    splits: usize,
    batch: usize,
}

impl Tile {
    fn choose(problem: &Problem, rows: usize, target: Target) -> Self {
        let key = format!("SX_Q{}x{}", problem.matrix_rows(), problem.k);
        if let Ok(spec) = std::env::var(key) {
            let v: Vec<usize> = spec.split('-').map(|x| x.parse().unwrap()).collect();
            let [groups, slabs, tokens, weight_stages, input_stages, resident, splits, batch] = v[..] else { panic!() };
            return Self { groups, slabs, tokens, weight_stages, input_stages, resident, splits, batch };
        }
        let multiprocessors = target.multiprocessors as usize;
        let blocks = |groups: usize, tokens: usize| rows.div_ceil(tokens) * problem.matrix_rows().div_ceil(64 * groups);
        let splits = |blocks: usize, room: usize| {
            let fits = |&splits: &usize| blocks * splits <= room && splits <= problem.stages();
            [8, 4, 2].into_iter().find(fits).unwrap_or(1)
        };
        let (slabs, batch) = (1, if problem.bits == 16 { 2 } else { 4 });
        if rows <= 64 {
            let (groups, tokens) = (if blocks(2, 64) >= multiprocessors / 2 { 2 } else { 1 }, rows.max(16));
            let splits = splits(blocks(groups, tokens), 2 * multiprocessors);
            let weight_stages = if problem.bits == 16 { 4 } else { 3 };
            return Self { groups, slabs, tokens, weight_stages, input_stages: 4, resident: 2, splits, batch };
        }
        let tokens = if rows > 128 && blocks(2, 256) >= multiprocessors { 256 } else { 128 };
        let splits = splits(blocks(2, tokens), multiprocessors);
        Self { groups: 2, slabs, tokens, weight_stages: 3, input_stages: 5, resident: 1, splits, batch }
    }

    fn rows(self) -> usize {
        64 * self.groups * self.slabs
    }

    /// The registers that the multiplying threads get from a whole loading warpgroup, or 0 if they need none.
    fn registers(self) -> usize {
        let each = |warps: usize| 512 / (warps * self.resident).div_ceil(4) / 8 * 8;
        if self.slabs * (self.tokens / 2 + 8 * self.batch) + 32 <= each(4 * self.groups + 1) {
            return 0;
        }
        ((each(4 * self.groups + 4) * (self.groups + 1) - 24) / self.groups / 8 * 8).min(240)
    }

    fn shared_bytes(self, problem: &Problem) -> usize {
        let planes = usize::from(problem.bits < 16) + usize::from(problem.zero.is_none());
        let weights = self.weight_stages * self.rows() * (ROW_BYTES + planes * 2 * problem.stage_blocks());
        (self.input_stages * self.tokens * ROW_BYTES + weights).max(self.tokens * (self.rows() + 4) * 4) + BARRIER_BYTES
    }
}

impl Problem {
    fn stages(&self) -> usize {
        (self.k * self.bits).div_ceil(8 * ROW_BYTES)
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
    let tile = Tile::choose(problem, problem.usual_rows(graph), writer.lowering.target);
    let Tile { groups, slabs, tokens, weight_stages, input_stages, resident, splits, batch } = tile;
    let input_stages = input_stages.min(weight_stages * 16 / problem.bits);
    let (shared_bytes, registers) = (Tile { input_stages, ..tile }.shared_bytes(problem), tile.registers());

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
         {batch}, {registers}>;\n\
         static_assert(sizeof(Kernel::Shared) <= {shared_bytes});\n\
         Kernel{{{}, {n}, {k}, {splits}}}.run({input}, {first}, {second}, epilogue);",
        problem.prelude(&mut writer, "projection_hopper.cuh", 4),
        problem.op.is_gated,
        writer.int(m),
    );
    let blocks: Dim = m.div_ceil(tokens) * (problem.matrix_rows().div_ceil(tile.rows()) * splits);
    let geometry = Geometry {
        shared_bytes: shared_bytes as u32,
        cluster: splits as u32,
        resident_blocks: resident as u32,
        ..Geometry::new(blocks, (128 * groups + if registers > 0 { 128 } else { 32 }) as u32)
    };
    writer.launch("projection_hopper", geometry, &body);
}
