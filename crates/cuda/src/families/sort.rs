//! Stable sorting of rows (`kernels/sort*.cuh`), for [`sardonyx_ir::Op::Sort`] and for scatters.

use sardonyx_compiler::Group;
use sardonyx_ir::{Dim, Sizes, Value};

use crate::codegen::{Geometry, Writer, computed_type};
use crate::lower::Lowering;
use crate::program::{Argument, Pointer};

/// The lengths that one block sorts, where the rows' length varies.
const RUNS: [i64; 5] = [4, 32, 128, 512, LONGEST_RUN];
const LONGEST_RUN: i64 = 2048;

/// How many runs one pass merges. More ways take more work but fewer passes, which is better for few elements.
const WAYS: i64 = 4;
const MOST_WAYS: i64 = 16;
const FEW: i64 = 1 << 17;

const THREADS: u32 = 256;

pub(super) struct Sort<'a> {
    pub group: &'a Group,
    pub rows: Dim,
    pub columns: Dim,
    /// Of a key and of a position: 32 or 64.
    pub bits: usize,
}

pub(super) fn lower(lowering: &mut Lowering, group: &Group, anchor: Value, descending: bool) {
    let (graph, node) = (lowering.graph, &lowering.graph[anchor]);
    let (input, columns) = (node.inputs[0], graph[node.inputs[0]].columns());
    let bits = if graph[input].dtype.bits() <= 32 && graph.sizes.less(columns, 1i64 << 31) { 32 } else { 64 };
    let sort = Sort { group, rows: Dim::product(&node.shape[..node.shape.len() - 1]), columns, bits };
    let key = |writer: &mut Writer| {
        let (flip, computed) = (if descending { "~" } else { "" }, computed_type(graph[input].dtype));
        let (values, columns) = (writer.pointer(input), writer.long(columns));
        format!(
            "[&](i64 row, i64 column) {{ return {flip}sort_key<u{bits}>(+{computed}({values}[row * {columns} + column])); }}"
        )
    };
    if node.columns() == columns {
        let positions = lowering.pointer(anchor);
        return sort.lower(lowering, ("i64", positions), key);
    }
    let run = run_for(&graph.sizes, node.columns());
    let (threads, mut writer) = (THREADS.max(run as u32 / 2), Writer::new(lowering, group));
    let (key, to) = (key(&mut writer), writer.pointer(anchor));
    let [columns, count] = [columns, node.columns()].map(|size| writer.int(size));
    let body = format!("sort_leaders<{threads}, {run}>({to}, {columns}, {count}, {key});");
    writer.include("sort_leaders.cuh");
    writer.launch("leaders", Geometry::new(sort.rows, threads), &body);
}

/// The length of the runs that a block sorts of so many entries.
fn run_for(sizes: &Sizes, count: Dim) -> i64 {
    match count.as_constant() {
        Some(count) => ((count as u64).next_power_of_two() as i64).clamp(2, LONGEST_RUN),
        None => sizes.class(count, &RUNS),
    }
}

impl Sort<'_> {
    /// The C++ type of a key with its position.
    pub fn entry(&self) -> String {
        format!("Entry<u{}>", self.bits)
    }

    pub fn entries(&self, lowering: &mut Lowering) -> Pointer {
        lowering.scratch(self.rows * self.columns * (self.bits / 4))
    }

    /// Sorts into `result`, whose elements are entries or `i64` positions. `key` is a lambda of a row and a column.
    pub fn lower(&self, lowering: &mut Lowering, result: (&str, Pointer), key: impl FnOnce(&mut Writer) -> String) {
        let (sizes, entry) = (&lowering.graph.sizes, self.entry());
        let is_enough = |run: i64| sizes.at_most(self.columns, run);
        let destination =
            |lowering: &mut Lowering, run| if is_enough(run) { result } else { (&*entry, self.entries(lowering)) };

        let mut run = run_for(sizes, self.columns);
        let runs_per_row = if is_enough(run) { Dim::ONE } else { self.columns.div_ceil(run) };
        let (mut sorted, threads) = (destination(lowering, run), THREADS.max(run as u32 / 2));
        let mut writer = Writer::new(lowering, self.group);
        let (key, to) = (key(&mut writer), writer.memory(sorted.0, sorted.1));
        let [rows, columns, runs] = [self.rows, self.columns, runs_per_row].map(|size| writer.long(size));
        let body = format!("sort_runs<{threads}, {run}, u{}>({to}, {rows}, {columns}, {runs}, {key});", self.bits);
        writer.include("sort.cuh");
        let blocks = (self.rows * runs_per_row).div_ceil(2 * i64::from(threads) / run);
        writer.launch("sort", Geometry::new(blocks, threads), &body);

        while !is_enough(run) {
            let most = if sizes.at_most(self.rows * self.columns, FEW) { MOST_WAYS } else { WAYS };
            let ways = self.columns.div_ceil(run).as_constant().map_or(most, |runs| runs.min(most));
            let ways = (ways as u64).next_power_of_two() as i64;
            let merged = destination(lowering, ways * run);
            let mut writer = Writer::new(lowering, self.group);
            let [from, to] = [sorted, merged].map(|(element, pointer)| writer.memory(element, pointer));
            let [rows, columns] = [self.rows, self.columns].map(|size| writer.long(size));
            // As a parameter, the length lets all the merges share a kernel.
            let length = writer.parameter("i64", Argument::I64(run.into()));
            writer.include("sort.cuh");
            let blocks = (self.rows * self.columns).div_ceil(THREADS as usize);
            let body = format!("merge_runs<{ways}, u{}>({from}, {to}, {rows}, {columns}, {length});", self.bits);
            writer.launch("merge", Geometry::new(blocks, THREADS), &body);
            (sorted, run) = (merged, ways * run);
        }
    }
}
