//! Convolutions as products: a row for each window, a column for each filter.

use std::collections::BTreeSet;

use sardonyx_compiler::{Group, Strided};
use sardonyx_ir::{DType, Dim, Graph, Value};

use super::{Operand, PANEL_BYTES, Product, Workload, gemv, hopper, mma, patch, usual_rows};
use crate::codegen::Writer;
use crate::families::conv::Windows;
use crate::lower::Lowering;

/// The widest tile for an epilogue with several residuals, or with so many steps that it takes longer than the
/// product.
const BUSY_COLUMNS: usize = 64;
const MANY_STEPS: usize = 30;

/// Adds the kernel for windows whose channels are whole vectors, and for dense `weights`.
pub(in crate::families) fn lower_windows(
    lowering: &mut Lowering,
    group: &Group,
    anchor: Value,
    windows: Windows,
    weights: Strided,
) {
    let (graph, target, dtype) = (lowering.graph, lowering.target, windows.dtype);
    let (n, k, leading) = (graph[anchor].columns(), windows.taps() * windows.depth(), windows.leading());
    let [taps, channels, filters, stored] =
        [windows.taps(), windows.depth(), n, graph[weights.base].count()].map(|size| graph.sizes.fix(size) as usize);
    let steps = group.members.iter().filter(|&&member| graph[member].op.is_elementwise()).count();
    let work = Workload {
        m: if windows.slides.is_empty() { usual_rows(graph, windows.count()) } else { windows.usual_count(graph) },
        n: filters,
        readable: stored / (taps * channels),
        group: (windows.groups != Dim::ONE).then(|| filters / graph.sizes.fix(windows.groups) as usize),
        widest: if residuals(graph, group, anchor) > 1 || steps > MANY_STEPS { BUSY_COLUMNS } else { usize::MAX },
        panels: dtype.bytes(taps * channels).div_ceil(PANEL_BYTES),
        is_exact: dtype == DType::F32 && !target.use_tf32,
        is_gated: false,
        is_gathered: leading.is_none(),
    };
    let by_taps = Workload { panels: taps * dtype.bytes(channels).div_ceil(PANEL_BYTES), ..work };
    let has_whole_steps = work.group.is_none() || dtype.bytes(channels).is_multiple_of(PANEL_BYTES);
    let fits_hopper = target.is_hopper() && has_whole_steps && (leading.is_some() || windows.gathered(graph).is_some());
    let operand = |view, row_major, leading| Operand { view, row_major, leading, batch_stride: Dim::ZERO };
    let (m, a, b) =
        (windows.count(), operand(windows.view.clone(), true, leading.unwrap_or(k)), operand(weights, false, k));
    let windows = leading.is_none().then_some(windows);
    let product = &Product { value: anchor, dtype, batch: Dim::ONE, m, n, k, a, b, windows, gated: None };

    let writer = Writer::new(lowering, group);
    if dtype.is_float() && product.windows.is_none() && gemv::suits(product) {
        gemv::launch(writer, product);
    } else if let Some(windows) = &product.windows
        && let Some(patch) = patch::Patch::choose(graph, windows, work, target)
    {
        patch.launch(writer, product, windows, work);
    } else if let Some(tile) = fits_hopper.then(|| hopper::Tile::choose(by_taps, target)).flatten() {
        tile.launch(writer, product, by_taps);
    } else {
        mma::Tile::choose(work, target).launch(writer, product, work);
    }
}

/// How many tensors with at least the result's elements the epilogue loads.
fn residuals(graph: &Graph, group: &Group, anchor: Value) -> usize {
    let read = group.members.iter().filter(|&&member| member != anchor).flat_map(|&member| &graph[member].inputs);
    let is_whole = |value: &Value| (graph[*value].count() - graph[anchor].count()).is_nonnegative();
    read.copied().filter(|value| !group.members.contains(value) && is_whole(value)).collect::<BTreeSet<_>>().len()
}

impl Product {
    /// The template arguments `Channels, Filters`.
    fn group(&self, windows: &Windows) -> String {
        let filters = if windows.groups == Dim::ONE { Dim::ZERO } else { self.n.div_floor(windows.groups) };
        format!("{}, {filters}", windows.depth())
    }

    /// C++ that defines `a`, the rows that `kernels/product_mma.cuh` reads.
    pub(super) fn rows(&self, writer: &mut Writer) -> String {
        let (element, from) = (self.element(), writer.operand(&self.a.view));
        let Some(windows) = &self.windows else {
            return format!("const DenseRows<{element}> a{{{from}, {}}};\n", writer.long(self.a.leading));
        };
        let (declaration, group) = (windows.declaration(writer), self.group(windows));
        format!("{declaration}const WindowRows<{element}, {group}, Geometry> a{{{from}, windows}};\n")
    }

    /// C++ that defines `a`, the tiles that `kernels/product_hopper.cuh` reads through `map`.
    pub(super) fn tiles(&self, writer: &mut Writer, map: &str) -> String {
        let element = self.element();
        let Some(windows) = &self.windows else { return format!("const DenseTiles<{element}> a{{{map}}};\n") };
        writer.include("windows_hopper.cuh");
        let (declaration, group, rank) = (windows.declaration(writer), self.group(windows), windows.slides.len());
        format!("{declaration}const WindowTiles<{element}, {group}, {rank}, Geometry> a{{{map}, windows}};\n")
    }
}
