//! Convolutions of large images with few channels, through `kernels/conv_patch.cuh`.

use sardonyx_ir::{Dim, Graph};

use super::{PANEL_BYTES, Product, VECTOR_BYTES, Workload};
use crate::codegen::{Geometry, Writer};
use crate::families::conv::Windows;
use crate::program::Target;

/// A patch's windows, and those of one of its lines if it has several.
const WINDOWS: usize = 128;
const WIDTH: usize = 16;

/// Up to this much shared memory, one block loads while another on its multiprocessor multiplies.
const MOST_BYTES: usize = 112 << 10;

/// How many blocks share a multiprocessor, which leaves each thread 128 registers.
const RESIDENT_BLOCKS: usize = 4;

#[derive(Clone, Copy)]
pub(super) struct Patch {
    width: usize,
    columns: usize,
    shared_bytes: usize,
}

impl Patch {
    /// The most filters that fill the GPU, if a product would spend its time on gathering windows. A stem has no other
    /// kernel.
    pub fn choose(graph: &Graph, windows: &Windows, work: Workload, target: Target) -> Option<Self> {
        let (line, outer) = windows.slides.split_last()?;
        let width = if outer.is_empty() { WINDOWS } else { WIDTH };
        let [taps, channels] = [windows.taps(), windows.depth()].map(|size| graph.sizes.fix(size) as usize);
        let words = windows.dtype.bytes(channels).div_ceil(4);
        let span = graph.sizes.fix(line.taps) as usize * words;
        let depth = taps * words / span * if windows.is_stem { span.next_multiple_of(8) } else { span };
        let lines = outer.last().map_or(Dim::ONE, |lines| lines.reach((WINDOWS / width).into()));
        let planes = if let [planes, _] = outer { planes.taps } else { Dim::ONE };
        let reaches = [planes, lines, line.reach(width.into())];
        let patch = |columns: usize| {
            let pixels: usize =
                reaches.iter().map(|&reach| graph.sizes.fix(reach).min(MOST_BYTES as i64) as usize).product();
            let columns = columns.min(work.n.next_multiple_of(16));
            let all_words =
                pixels * if windows.is_stem { words } else { words | 4 } + columns * (depth.next_multiple_of(8) + 4);
            Self { width, columns, shared_bytes: (4 * all_words).next_multiple_of(VECTOR_BYTES) }
        };
        let fits = |patch: &Self| {
            let fills = work.tiles(WINDOWS, patch.columns) >= target.multiprocessors as usize;
            fills && patch.shared_bytes <= MOST_BYTES && (!work.is_exact || patch.columns <= 32)
        };
        if windows.is_stem {
            return Some([64, 32].map(patch).into_iter().find(fits).unwrap_or(patch(16)));
        }
        let is_narrow = 4 * words < PANEL_BYTES || work.n <= 32;
        let is_wide = graph.sizes.usual(windows.counts[outer.len()])? >= 3 * width as i64;
        let is_plain = work.group.is_none() && !work.is_exact && line.taps != Dim::ONE;
        (is_narrow && is_wide && is_plain).then(|| patch(64)).filter(fits)
    }

    pub fn launch(self, mut writer: Writer, product: &Product, windows: &Windows, work: Workload) {
        let (Self { width, columns, shared_bytes }, target) = (self, writer.lowering.target);
        let lanes = product.most_lanes(&writer).min(1 << (work.n | (columns / 4)).trailing_zeros());
        let body = format!(
            "{}{}using Conv = PatchConv<{}, {}, {}, {}, {}, {width}, {columns}, {lanes}, Geometry>;\n\
             static_assert(sizeof(Conv::Shared) == {shared_bytes});\n\
             Conv{{windows, {}, u32({}), {}}}.run({}, {}, epilogue);",
            product.prelude(&mut writer, "conv_patch.cuh", lanes),
            windows.declaration(&mut writer),
            product.element(),
            windows.is_stem,
            work.is_exact,
            windows.depth(),
            WINDOWS / width,
            writer.long(windows.channel_pitch()),
            writer.int(windows.shape[0]),
            work.n,
            writer.operand(&windows.view),
            writer.operand(&product.b.view),
        );
        let (threads, parts) = (WINDOWS, work.n.div_ceil(columns));
        let resident = RESIDENT_BLOCKS.min(target.shared_bytes as usize / shared_bytes);
        let blocks = (resident * target.multiprocessors as usize).next_multiple_of(parts);
        let geometry = Geometry::new(blocks.into(), threads as u32);
        let geometry = Geometry { shared_bytes: shared_bytes as u32, resident_blocks: resident as u32, ..geometry };
        writer.launch("conv_patch", geometry, &body);
    }
}
