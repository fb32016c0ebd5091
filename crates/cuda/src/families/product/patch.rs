//! Convolutions of large images with few channels, through `kernels/conv_patch.cuh`.

use sardonyx_ir::{Dim, Graph};

use super::{PANEL_BYTES, Product, VECTOR_BYTES, Workload};
use crate::codegen::{Geometry, Writer};
use crate::families::conv::Windows;
use crate::program::Target;

const WIDTH: usize = 16;

/// Up to this much shared memory, one block loads while another on its multiprocessor multiplies.
const MOST_BYTES: usize = 96 << 10;

/// A block's lines of windows and its filters.
#[derive(Clone, Copy)]
pub(super) struct Patch {
    height: usize,
    columns: usize,
    shared_bytes: usize,
}

impl Patch {
    /// The tallest patch that fills the GPU, if a product would spend its time on gathering windows.
    pub fn choose(graph: &Graph, windows: &Windows, work: Workload, target: Target) -> Option<Self> {
        let [lines, line] = windows.slides[..] else { return None };
        let [taps, channels] = [windows.taps(), windows.depth()].map(|size| graph.sizes.fix(size) as usize);
        let (chunks, columns) = (windows.dtype.bytes(channels) / VECTOR_BYTES, work.n.next_multiple_of(16).min(64));
        let is_narrow = chunks * VECTOR_BYTES < PANEL_BYTES || work.n <= 32;
        let is_wide = graph.sizes.usual(windows.counts[1])? >= 3 * WIDTH as i64;
        let suits = is_narrow && is_wide && line.taps != Dim::ONE && work.group.is_none() && !work.is_exact;
        let patch = |height: usize| {
            let reaches = [lines.reach(height.into()), line.reach(WIDTH.into())];
            let pixels = reaches.map(|reach| graph.sizes.fix(reach).min(MOST_BYTES as i64) as usize);
            let vectors = pixels[0] * pixels[1] * (chunks | 1) + columns * ((taps * chunks).next_multiple_of(2) + 1);
            Self { height, columns, shared_bytes: vectors * VECTOR_BYTES }
        };
        let fits = |patch: &Self| {
            let blocks = work.tiles(patch.height * WIDTH, columns);
            patch.shared_bytes <= MOST_BYTES && blocks >= target.multiprocessors as usize
        };
        let knob = std::env::var("SX_PATCH").unwrap_or_default();
        let heights = if knob == "8" { [8, 8] } else { [16, 8] };
        (suits && knob != "0" && work.n.is_multiple_of(2)).then(|| heights.into_iter().map(patch).find(fits))?
    }

    pub fn launch(self, mut writer: Writer, product: &Product, windows: &Windows, work: Workload) {
        let Self { height, columns, shared_bytes } = self;
        let lanes = product.most_lanes(&writer).min(1 << (work.n | (columns / 4)).trailing_zeros());
        let body = format!(
            "{}{}using Conv = PatchConv<{}, {}, {height}, {columns}, {lanes}, Geometry>;\n\
             static_assert(sizeof(Conv::Shared) == {shared_bytes});\n\
             Conv{{windows, {}}}.run({}, {}, epilogue);",
            product.prelude(&mut writer, "conv_patch.cuh", lanes),
            windows.declaration(&mut writer),
            product.element(),
            windows.depth(),
            work.n,
            writer.operand(&windows.view),
            writer.operand(&product.b.view),
        );
        let patches = windows.shape[0] * windows.counts[0].div_ceil(height) * windows.counts[1].div_ceil(WIDTH);
        let geometry = Geometry::new(patches * work.n.div_ceil(columns), (height * WIDTH) as u32);
        writer.launch(
            "conv_patch",
            Geometry { shared_bytes: shared_bytes as u32, resident_blocks: 2, ..geometry },
            &body,
        );
    }
}
