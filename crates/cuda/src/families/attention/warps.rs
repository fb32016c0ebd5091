//! Chooses and launches the variants of `kernels/attention.cuh`, which run on every GPU.

use sardonyx_compiler::{Group, Strided};
use sardonyx_ir::{DType, Dim, Sizes};

use super::{Problem, heads, operand};
use crate::codegen::{Geometry, Writer, stored_type};
use crate::lower::Lowering;
use crate::program::Target;

const KEY_BLOCKS: u32 = 16;
const MERGE_THREADS: u32 = 128;

/// The members of the kernel's configuration that have these names.
#[derive(Clone, Copy)]
pub(super) struct Tiling {
    row_warps: u32,
    row_tiles: u32,
    key_warps: u32,
    warp_keys: u32,
    key_blocks: u32,
}

impl Tiling {
    pub fn choose(problem: &Problem, sizes: &Sizes, target: Target) -> Self {
        let key_blocks = if problem.splits_keys(sizes, target) { KEY_BLOCKS } else { 1 };
        let is_split = problem.dtype == DType::F32 && !target.use_tf32;
        let narrow = problem.head_size.max(problem.value_size) <= if is_split { 32 } else { 64 };
        let is_crowded = || sizes.less(i64::from(target.multiprocessors), problem.pieces(16));
        let (row_warps, row_tiles, key_warps, warp_keys) = if key_blocks == 1 && problem.is_short_prompt(sizes, target)
        {
            (1, 1, 8, 32)
        } else if problem.has_few_queries() && problem.dtype == DType::F32 && is_crowded() {
            // Shorter tiles let a multiprocessor hold several blocks.
            (1, 1, 4, 16)
        } else if key_blocks > 1 || problem.has_few_queries() {
            (1, 1, 4, 32)
        } else if sizes.at_most(problem.pieces(16), i64::from(4 * target.multiprocessors)) {
            (2, 1, 2, 64)
        } else if narrow && problem.attention.causal.is_none() {
            (4, 2, 1, 64)
        } else {
            (4, 1, 1, 64)
        };
        let mut tiling = Self { row_warps, row_tiles, key_warps, warp_keys, key_blocks };
        // Wide heads leave fewer registers for scores.
        if problem.value_size * problem.dtype.bytes(1) as u32 * row_tiles > 256 {
            tiling.warp_keys = tiling.warp_keys.min(32);
        }
        // The last step, two warps by 16 keys, fits on every GPU.
        while tiling.shared_bytes(problem) > target.shared_bytes {
            match tiling {
                Self { warp_keys: 32.., .. } => tiling.warp_keys /= 2,
                Self { key_warps: 2.., .. } => {
                    (tiling.key_warps, tiling.row_warps) = (tiling.key_warps / 2, tiling.row_warps * 2)
                }
                Self { row_warps: 4.., .. } => tiling.row_warps /= 2,
                _ => break,
            }
        }
        tiling
    }

    fn rows(self) -> u32 {
        16 * self.row_tiles * self.row_warps
    }

    fn keys(self) -> u32 {
        self.key_warps * self.warp_keys
    }

    fn shared_bytes(self, problem: &Problem) -> u32 {
        let pitch = |size: u32| size.next_multiple_of(16) * problem.dtype.bytes(1) as u32 + 16;
        let (key, value) = (pitch(problem.head_size), pitch(problem.value_size));
        let operands = self.rows() * key + 2 * self.keys() * (key + value + 4);
        operands.max(self.key_warps * self.rows() * partial_bytes(problem))
    }

    pub fn lower(self, lowering: &mut Lowering, group: &Group, problem: &Problem) {
        let Self { row_warps, row_tiles, key_warps, warp_keys, key_blocks } = self;
        let (operands, shared_bytes) = (&problem.operands, self.shared_bytes(problem));
        let tf32 = problem.dtype == DType::F32 && lowering.target.use_tf32;
        let is_given = |view: &Strided| lowering.graph.is_given(view.base);
        let is_early = is_given(&operands.key) && is_given(&operands.value) && operands.spans.is_none();
        let members = [
            ("tf32", tf32.into()),
            ("early", is_early.into()),
            ("row_warps", row_warps),
            ("row_tiles", row_tiles),
            ("key_warps", key_warps),
            ("warp_keys", warp_keys),
            ("key_blocks", key_blocks),
        ];
        let declaration = problem.declare(lowering.graph, "WarpAttention", &members)
            + &format!("static_assert(Kernel::shared_bytes <= {shared_bytes});\n");
        let output_rows = problem.batches * problem.heads * problem.queries;
        let partials =
            (key_blocks > 1).then(|| lowering.scratch(output_rows * i64::from(key_blocks * partial_bytes(problem))));

        let mut writer = Writer::new(lowering, group);
        writer.include("attention.cuh");
        writer.flops = problem.flops();
        let [query, key, value] = [&operands.query, &operands.key, &operands.value].map(|x| operand(&mut writer, x));
        let bias = problem.bias(&mut writer);
        let spans = problem.spans(&mut writer);
        let (element, output) = if let Some(partials) = partials {
            let pointer = format!("static_cast<Kernel::Partial*>({})", writer.memory("void", partials));
            let in_partials = |&stride: &Dim| stride.div_floor(i64::from(problem.value_size)) * i64::from(key_blocks);
            let strides: Vec<Dim> = problem.output.strides.iter().map(in_partials).collect();
            ("Kernel::Partial".into(), heads(&mut writer, &pointer, &strides))
        } else {
            let pointer = writer.pointer(problem.result);
            (stored_type(problem.dtype), heads(&mut writer, &pointer, &problem.output.strides))
        };
        let arguments = [query, key, value, bias, spans, output, problem.sizes(&mut writer)].join(",\n    ");
        let mut geometry = Geometry::new(problem.pieces(self.rows()), 32 * row_warps * key_warps);
        (geometry.grid[1], geometry.shared_bytes) = (i64::from(key_blocks).into(), shared_bytes);
        // These come close to the registers that a third block leaves them.
        if tf32 && row_tiles == 2 && problem.head_size.max(problem.value_size) <= 32 {
            geometry.resident_blocks = 3;
        }
        writer.launch("attention", geometry, &format!("{declaration}Kernel::run_block<{element}>(\n    {arguments});"));

        let Some(partials) = partials else { return };
        let mut writer = Writer::new(lowering, group);
        writer.include("attention.cuh");
        let arguments = [writer.memory("void", partials), writer.pointer(problem.result), writer.int(output_rows)];
        let chunks = writer.graph[problem.result].bytes().div_floor(16);
        let geometry = Geometry::new(chunks.div_ceil(i64::from(MERGE_THREADS)), MERGE_THREADS);
        writer.launch(
            "attention_merge",
            geometry,
            &format!("{declaration}Kernel::merge_blocks({});", arguments.join(", ")),
        );
    }
}

fn partial_bytes(problem: &Problem) -> u32 {
    4 * problem.value_size.next_multiple_of(16) + 16
}
