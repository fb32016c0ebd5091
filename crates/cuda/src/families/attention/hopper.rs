//! Chooses and launches the variants of `kernels/attention_hopper.cuh`, for half types.

use sardonyx_compiler::{Group, Strided};
use sardonyx_ir::{DType, Dim, Graph, Sizes};

use super::{Problem, heads};
use crate::codegen::{Geometry, Writer};
use crate::lower::Lowering;
use crate::program::{Target, TensorMap};

/// The columns of a tile's panel, which fill the copy engine's widest swizzle.
const PANEL: u32 = 64;

/// The relative time of a job with 2, 3 and 4 warpgroups, as measured on an H100.
const JOB_TIMES: [i64; 3] = [16, 20, 27];

/// The members of the kernel's configuration that have these names.
#[derive(Clone, Copy)]
pub(super) struct Tiling {
    groups: u32,
    tile_keys: u32,
    stages: u32,
    query_stages: u32,
}

impl Tiling {
    pub fn choose(problem: &Problem, graph: &Graph, target: Target) -> Option<Self> {
        let (operands, sizes) = (&problem.operands, &graph.sizes);
        let suits = target.is_hopper() && problem.dtype.is_half() && problem.head_size == problem.value_size;
        let suits = suits && (operands.spans.is_none() || problem.biases().next().is_none());
        // The copy engine only steps forward.
        let forward = |(view, shape): (&Strided, [Dim; 3])| {
            shape.iter().zip(&view.strides).all(|(&size, &stride)| size == Dim::ONE || sizes.less(0, stride))
        };
        let mappable = || shaped_operands(problem).into_iter().all(forward);
        if !suits
            || !mappable()
            || problem.has_few_queries()
            || problem.is_short_prompt(sizes, target)
            || problem.splits_keys(sizes, target)
        {
            return None;
        }
        let panels = problem.head_size.div_ceil(PANEL);
        // A tiled bias is held in registers while the scores are computed.
        let is_tiled = operands.tiled_bias.is_some();
        let most = if panels == 1 && problem.attention.causal.is_none() { 4 - u32::from(is_tiled) } else { 2 };
        let groups = groups(problem, most, sizes, target);
        let (tile_keys, stages, query_stages) = match (panels, groups) {
            (2, _) if is_tiled && problem.bias_type(graph) == DType::F32 => (64, 2, 1),
            (1 | 2, 1) => (128, 2, 1),
            (1, 3 | 4) if is_tiled || groups == 4 => (64, 4, 2),
            (1, _) => (128, 4, 2),
            (2, _) => (128, 2, 2),
            _ => (64, 2, 1),
        };
        Some(Self { groups, tile_keys, stages, query_stages })
    }

    pub fn lower(self, lowering: &mut Lowering, group: &Group, problem: &Problem) {
        let Self { groups, tile_keys, stages, query_stages } = self;
        let (rows, row_bytes) = (64 * groups, 2 * problem.head_size.next_multiple_of(PANEL));
        let tiles = (query_stages * rows + 2 * stages * tile_keys) * row_bytes + rows * 2 * PANEL;
        let shared_bytes = tiles + 4 * stages * tile_keys + 512;
        let members =
            [("groups", groups), ("tile_keys", tile_keys), ("stages", stages), ("query_stages", query_stages)];
        let declaration = problem.declare(lowering.graph, "GroupAttention", &members, shared_bytes);

        let mut writer = Writer::new(lowering, group);
        writer.include("attention_hopper.cuh");
        writer.flops = problem.flops();
        let mut arguments = Vec::new();
        for ((view, shape), tile_rows) in shaped_operands(problem).into_iter().zip([rows, tile_keys, tile_keys]) {
            let stride = |axis: usize| if shape[axis] == Dim::ONE { 16.into() } else { view.strides[axis] * 2 };
            let map = TensorMap {
                pointer: writer.lowering.start(view),
                dtype: problem.dtype,
                tf32: false,
                sizes: vec![i64::from(problem.head_size).into(), shape[2], shape[1], shape[0]],
                strides: vec![stride(2), stride(1), stride(0)],
                tile: vec![PANEL, tile_rows, 1, 1],
                swizzle_bytes: 2 * PANEL,
                windows: Vec::new(),
            };
            arguments.push(writer.tensor_map(map));
        }
        let output = writer.pointer(problem.result);
        arguments.extend([
            problem.bias(&mut writer),
            problem.spans(&mut writer),
            heads(&mut writer, &output, &problem.output.strides),
        ]);
        arguments.push(problem.sizes(&mut writer));
        let blocks = i64::from(writer.lowering.target.multiprocessors).into();
        let geometry = Geometry { shared_bytes, resident_blocks: 1, ..Geometry::new(blocks, 128 * (groups + 1)) };
        let body = format!("{declaration}Kernel::run_block(\n    {});", arguments.join(",\n    "));
        writer.launch("attention_wgmma", geometry, &body);
    }
}

/// How many warpgroups of a block compute. More keep a multiprocessor busier, but waste more on a head's last queries.
fn groups(problem: &Problem, most: u32, sizes: &Sizes, target: Target) -> u32 {
    let multiprocessors = i64::from(target.multiprocessors);
    if sizes.at_most(problem.pieces(64), multiprocessors) {
        return 1;
    }
    let cost = |groups: u32| {
        let rounds = problem.pieces(64 * groups).div_ceil(multiprocessors).as_constant();
        let jobs = rounds.or(problem.queries.div_ceil(i64::from(64 * groups)).as_constant())?;
        Some((jobs * JOB_TIMES[groups as usize - 2], groups))
    };
    match (2..=most).filter_map(cost).min() {
        Some((_, groups)) => groups,
        None if most > 2 && sizes.less(256, problem.queries) => 3,
        None => 2,
    }
}

/// The query, key and value with their batches, heads and rows.
fn shaped_operands(problem: &Problem) -> [(&Strided, [Dim; 3]); 3] {
    let (operands, keys) = (&problem.operands, [problem.batches, problem.heads.div_floor(problem.group), problem.keys]);
    [
        (&operands.query, [problem.batches, problem.heads, problem.queries]),
        (&operands.key, keys),
        (&operands.value, keys),
    ]
}
