//! Chooses and launches the variants of `kernels/attention_hopper.cuh` and `attention_floats_hopper.cuh`.

use sardonyx_compiler::{Group, Strided};
use sardonyx_ir::{DType, Dim, Graph, Sizes};

use super::{Problem, heads};
use crate::codegen::{Geometry, Writer};
use crate::lower::Lowering;
use crate::program::{Target, TensorMap};

/// A tile's panel fills the copy engine's widest swizzle.
const PANEL_BYTES: u32 = sardonyx_compiler::PANEL_BYTES as u32;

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
        let suits = target.is_hopper() && problem.head_size == problem.value_size;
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
        if problem.dtype.is_half() {
            Some(Self::for_halves(problem, graph, target))
        } else {
            Self::for_floats(problem, sizes, target)
        }
    }

    fn for_halves(problem: &Problem, graph: &Graph, target: Target) -> Self {
        let (panels, sizes) = (panels(problem), &graph.sizes);
        // A tiled bias is held in registers while the scores are computed.
        let is_tiled = problem.operands.tiled_bias.is_some();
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
        Self { groups, tile_keys, stages, query_stages }
    }

    fn for_floats(problem: &Problem, sizes: &Sizes, target: Target) -> Option<Self> {
        let panels = panels(problem);
        // Wider heads, rests and a tiled bias each take registers.
        let most = match (panels, target.use_tf32, problem.operands.tiled_bias.is_some()) {
            (5.., ..) => return None,
            _ if problem.attention.causal.is_some() => 2,
            (1, true, false) => 4,
            (1 | 2, true, _) | (1, false, false) => 3,
            _ => 2,
        };
        let groups = groups(problem, most, sizes, target);
        let tile_keys = match panels {
            3.. => 32,
            _ if groups == 1 && target.use_tf32 => 128,
            _ => 64,
        };
        let mut tilings = [(4, 2), (3, 2), (2, 2), (2, 1)].into_iter().map(|(stages, query_stages)| Self {
            groups,
            tile_keys,
            stages,
            query_stages,
        });
        tilings.find(|tiling| tiling.shared_bytes(problem, target) <= target.shared_bytes)
    }

    fn shared_bytes(self, problem: &Problem, target: Target) -> u32 {
        let (rows, keys) = (64 * self.groups, self.stages * self.tile_keys);
        // Halves pass through a panel on their way out. Floats have turned values, and rests unless they are rounded.
        let (results, copies) = match (problem.dtype.is_half(), target.use_tf32) {
            (true, _) => (rows, 2),
            (false, true) => (0, 3),
            (false, false) => (0, 5),
        };
        ((self.query_stages * rows + copies * keys) * panels(problem) + results) * PANEL_BYTES + 4 * keys + 512
    }

    pub fn lower(self, lowering: &mut Lowering, group: &Group, problem: &Problem) {
        let Self { groups, tile_keys, stages, query_stages } = self;
        let (rows, shared_bytes) = (64 * groups, self.shared_bytes(problem, lowering.target));
        let (element_bytes, tf32) = (problem.dtype.bytes(1), problem.dtype == DType::F32 && lowering.target.use_tf32);
        let members = [
            ("tf32", tf32.into()),
            ("groups", groups),
            ("tile_keys", tile_keys),
            ("stages", stages),
            ("query_stages", query_stages),
        ];
        let (kernel, header) = match problem.dtype {
            DType::F32 => ("FloatAttention", "attention_floats_hopper.cuh"),
            _ => ("HalfAttention", "attention_hopper.cuh"),
        };
        let declaration = problem.declare(lowering.graph, kernel, &members);

        let mut writer = Writer::new(lowering, group);
        writer.include(header);
        writer.flops = problem.flops();
        let mut maps = Vec::new();
        for ((view, shape), tile_rows) in shaped_operands(problem).into_iter().zip([rows, tile_keys, tile_keys]) {
            let stride =
                |axis: usize| if shape[axis] == Dim::ONE { 16.into() } else { view.strides[axis] * element_bytes };
            let map = TensorMap {
                pointer: writer.lowering.start(view),
                dtype: problem.dtype,
                tf32,
                sizes: vec![i64::from(problem.head_size).into(), shape[2], shape[1], shape[0]],
                strides: vec![stride(2), stride(1), stride(0)],
                tile: vec![PANEL_BYTES / element_bytes as u32, tile_rows, 1, 1],
                swizzle_bytes: PANEL_BYTES,
                windows: Vec::new(),
            };
            maps.push(writer.tensor_map(map));
        }
        let output = writer.pointer(problem.result);
        let arguments = [
            format!("{{{}}}", maps.join(", ")),
            problem.bias(&mut writer),
            problem.spans(&mut writer),
            heads(&mut writer, &output, &problem.output.strides),
            problem.sizes(&mut writer),
        ];
        let blocks = i64::from(writer.lowering.target.multiprocessors).into();
        let geometry = Geometry { shared_bytes, resident_blocks: 1, ..Geometry::new(blocks, 128 * (groups + 1)) };
        let body = format!(
            "{declaration}static_assert(sizeof(Kernel) <= {shared_bytes});\nrun_attention<Kernel>(\n    {});",
            arguments.join(",\n    ")
        );
        writer.launch("attention_wgmma", geometry, &body);
    }
}

fn panels(problem: &Problem) -> u32 {
    (problem.head_size * problem.dtype.bytes(1) as u32).div_ceil(PANEL_BYTES)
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
    let fills_four =
        || sizes.at_most(multiprocessors, problem.batches * problem.heads) && sizes.less(128, problem.queries);
    match (2..=most).filter_map(cost).min() {
        Some((_, groups)) => groups,
        None if most > 2 && sizes.less(256, problem.queries) => 3,
        None if most == 4 && problem.dtype == DType::F32 && fills_four() => 4,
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
