//! Running sums and products (`kernels/scan.cuh`). A long row takes three steps: its tiles' totals, their scan, and the
//! tiles themselves.

use sardonyx_compiler::Group;
use sardonyx_ir::{Binary, Dim, Op, Value};

use crate::codegen::{Geometry, Writer, function, literal, stored_type};
use crate::lower::Lowering;
use crate::program::Pointer;

/// The elements of one thread, as `kScanItems`.
const ITEMS: usize = 8;
/// How many threads may share a row that is one tile.
const SHARING: [usize; 5] = [1, 4, 32, 256, 1024];
const THREADS: usize = 256;

#[derive(Clone, Copy)]
struct Scan<'a> {
    group: &'a Group,
    anchor: Value,
    op: Binary,
    rows: Dim,
    columns: Dim,
    from: Pointer,
}

pub(super) fn lower(lowering: &mut Lowering, group: &Group, anchor: Value, op: Binary) {
    let node = &lowering.graph[anchor];
    let (rows, columns) = (Dim::product(&node.shape[..node.shape.len() - 1]), node.columns());
    let (from, to) = (lowering.pointer(node.inputs[0]), lowering.pointer(anchor));
    Scan { group, anchor, op, rows, columns, from }.lower(lowering, to);
}

impl Scan<'_> {
    fn lower(self, lowering: &mut Lowering, to: Pointer) {
        let graph = lowering.graph;
        // A few rows of varying length are not worth a plan for each short class.
        let is_few = self.columns.as_constant().is_none() && graph.sizes.at_most(self.rows, THREADS);
        let mut choices = SHARING.iter().filter(|&&sharing| !is_few || sharing >= THREADS);
        if let Some(&sharing) = choices.find(|&&sharing| graph.sizes.at_most(self.columns, sharing * ITEMS)) {
            return self.launch(lowering, sharing, Dim::ONE, Pass::Scan { to, ends: None });
        }
        let tiles = self.columns.div_ceil(THREADS * ITEMS);
        let [totals, ends] = [(); 2].map(|()| lowering.scratch(self.rows * tiles * graph[self.anchor].dtype.bytes(1)));
        self.launch(lowering, THREADS, tiles, Pass::Totals(totals));
        Self { columns: tiles, from: totals, ..self }.lower(lowering, ends);
        self.launch(lowering, THREADS, tiles, Pass::Scan { to, ends: Some(ends) });
    }

    fn launch(self, lowering: &mut Lowering, sharing: usize, tiles: Dim, pass: Pass) {
        let mut writer = Writer::new(lowering, self.group);
        let (dtype, threads) = (writer.graph[self.anchor].dtype, sharing.max(THREADS));
        // Only a fixed length is asked about, so that one which varies needs no plan for each remainder.
        let whole = (16 / dtype.bytes(1)).min(ITEMS);
        let lanes = if self.columns.mod_floor(whole) == Dim::ZERO { whole } else { 1 };
        let element = stored_type(dtype);
        let (to, ends, totals_only) = match pass {
            Pass::Totals(to) => (to, None, true),
            Pass::Scan { to, ends } => (to, ends, false),
        };
        let [from, to] = [self.from, to].map(|pointer| writer.memory(&element, pointer));
        let ends = ends.map_or_else(|| "nullptr".into(), |ends| writer.memory(&element, ends));
        let [rows, columns, tiles_per_row] = [self.rows, self.columns, tiles].map(|size| writer.long(size));
        let body = format!(
            "scan_tiles<{threads}, {sharing}, {lanes}, {totals_only}, {element}>({from}, {to}, {ends}, {rows}, \
             {columns}, {tiles_per_row}, {}, {});",
            literal(dtype, self.op.identity()),
            combiner(self.op),
        );
        writer.include("scan.cuh");
        writer.launch("scan", Geometry::new((self.rows * tiles).div_ceil(threads / sharing), threads as u32), &body);
    }
}

enum Pass {
    Totals(Pointer),
    Scan { to: Pointer, ends: Option<Pointer> },
}

/// A C++ lambda for `op`.
pub(super) fn combiner(op: Binary) -> String {
    format!("[](auto a, auto b) {{ return {}(a, b); }}", function(&Op::Binary(op)))
}
