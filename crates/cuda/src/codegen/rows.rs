//! The schedule of a kernel with reductions: a few threads share each row, and pass over it once for each reduction
//! that needs an earlier one. A row that fits stays in registers, so a norm or a softmax reads its input once.

use rustc_hash::FxHashMap;
use sardonyx_ir::{Binary, Dim, Op, Value, index};

use super::block::{Block, Stage};
use super::evaluate::{Element, Position};
use super::formulas::{combiner, computed_type, function, literal};
use super::indices::Condition;
use super::patch::Patch;
use super::row_layout::{Layout, short_length};
use super::writer::indented;
use super::{Geometry, Writer};

/// One pass over the row: reductions that don't need each other, or at last the stores of whole rows.
enum Pass {
    Reduce(Vec<(Value, Binary)>),
    Store(Vec<Value>),
}

pub(crate) fn rows(mut writer: Writer, rows: Dim, columns: Dim, inner: Dim) {
    let (graph, group) = (writer.graph, writer.group);
    let (per_row, whole): (Vec<Value>, Vec<Value>) =
        group.stores.iter().partition(|&&stored| graph.sizes.equal(graph[stored].count(), rows));
    let levels = levels(&writer);
    if whole.is_empty()
        && levels.len() == 1
        && inner == Dim::ONE
        && short_length(columns).is_some()
        && let Some(patch) = Patch::of_gathers(&mut writer)
    {
        return patch.write(writer);
    }
    let first_read: Vec<Value> = levels[0].iter().map(|&(reduction, _)| graph[reduction].inputs[0]).collect();
    let layout = Layout::choose(&mut writer, rows, columns, inner, &first_read);
    let passes = levels.into_iter().map(Pass::Reduce).chain((!whole.is_empty()).then_some(Pass::Store(whole)));

    let mut block = Block::new(&mut writer, layout.lanes);
    let (last_row, _) = block.index(rows - 1);
    for pass in passes {
        layout.emit(&mut block, &pass);
    }
    for stored in per_row {
        let element = block.evaluate(stored, &Position::flat(layout.row()), &Vec::new());
        block.store(stored, layout.row(), &[element], &vec![-layout.part()]);
    }
    let Layout { sharing, apart, threads, cluster, .. } = layout;
    let per_cluster = threads * cluster / sharing;
    // Threads past the last row repeat it, and so take part in every barrier.
    let body = format!(
        "release_dependents();\nconst Index t = blockIdx.x % {cluster} * {threads} + threadIdx.x, \
         i1 = t / {apart} % {sharing};\nconst Index i0 = op::min<Index>(Index(blockIdx.x / {cluster}) * {per_cluster} \
         + t / {} * {apart} + t % {apart}, {last_row});\n{}",
        sharing * apart,
        block.finish_with("wait_for_inputs();\n")
    );
    writer.include(if cluster > 1 { "reduce_hopper.cuh" } else { "reduce.cuh" });
    let geometry = Geometry::new(rows.div_ceil(per_cluster) * cluster, threads as u32);
    writer.launch("rows", Geometry { cluster: cluster as u32, ..geometry }, &body);
}

/// The group's reductions, each after all those that it needs.
fn levels(writer: &Writer) -> Vec<Vec<(Value, Binary)>> {
    let mut depths: FxHashMap<Value, usize> = FxHashMap::default();
    let mut levels: Vec<Vec<(Value, Binary)>> = Vec::new();
    for &member in &writer.group.members {
        let node = &writer.graph[member];
        let mut depth = node.inputs.iter().filter_map(|input| depths.get(input).copied()).max().unwrap_or(0);
        if let Op::Reduce(op) = node.op {
            levels.resize(levels.len().max(depth + 1), Vec::new());
            levels[depth].push((member, op));
            depth += 1;
        }
        depths.insert(member, depth);
    }
    levels
}

impl Layout {
    fn row(self) -> Dim {
        Dim::index(0, self.rows)
    }

    /// The thread's number among those of its row.
    fn part(self) -> Dim {
        Dim::index(1, self.sharing.into())
    }

    /// Where a stored value has the element of this row at `column`.
    fn stored_at(self, block: &Block, value: Value, column: Dim) -> Position {
        if self.inner == Dim::ONE {
            return block.in_row(value, self.row(), column, self.columns);
        }
        let outer = block.divide(self.row(), self.inner);
        let at = [outer, column, self.row() - outer * self.inner];
        let shape = [self.rows.div_floor(self.inner), self.columns, self.inner];
        let coordinates = index::reshape(&at, &shape, &block.writer.graph[value].shape, |a, b| block.divide(a, b));
        Position { flat: index::flatten(&at, &shape), coordinates: Some(coordinates) }
    }

    fn emit(self, block: &mut Block, pass: &Pass) {
        let graph = block.writer.graph;
        let reductions = if let Pass::Reduce(reductions) = pass { &reductions[..] } else { &[] };
        let mut totals = Vec::new();
        for &(value, op) in reductions {
            let (total, dtype) = (format!("v{}", block.fresh()), graph[value].dtype);
            block.line(
                Stage::Arithmetic,
                format!("{} {total} = {};", computed_type(dtype), literal(dtype, op.identity())),
            );
            totals.push(total);
        }
        match self.held {
            Some(held) => {
                for vector in 0..held {
                    let column = (self.part() + vector * self.sharing) * self.lanes;
                    let is_whole =
                        self.columns.as_constant() >= Some(((vector + 1) * self.sharing * self.lanes) as i64);
                    let inside = if is_whole { Vec::new() } else { vec![self.columns - 1 - column] };
                    self.visit(block, pass, &totals, column, &inside);
                }
            }
            None => {
                let (vectors, provided) = (self.columns.div_floor(self.lanes), block.provided.clone());
                let mut inner = Block::new(block.writer, self.lanes);
                inner.provided = provided;
                self.visit(&mut inner, pass, &totals, Dim::index(2, vectors) * self.lanes, &Vec::new());
                let ((end, _), step, unrolled) = (inner.index(vectors), self.sharing, (8 / self.lanes).max(4));
                let body = indented(&inner.finish_with(""));
                block.line(
                    Stage::Arithmetic,
                    format!("#pragma unroll {unrolled}\nfor (Index i2 = i1; i2 < {end}; i2 += {step}) {{\n{body}}}"),
                );
            }
        }
        for (&(value, op), total) in reductions.iter().zip(totals) {
            let function = match self {
                Self { cluster: 1, threads, sharing, apart, .. } => {
                    format!("reduce_row<{threads}, {sharing}, {apart}>")
                }
                Self { cluster, threads, .. } => format!("reduce_cluster<{threads}, {cluster}>"),
            };
            block.line(Stage::Arithmetic, format!("{total} = {function}({total}, {});", combiner(op)));
            block.provided.insert(value, Element::computed(total, graph[value].dtype));
        }
    }

    /// Does a pass's work on the vector at `column`.
    fn visit(self, block: &mut Block, pass: &Pass, totals: &[String], column: Dim, inside: &Condition) {
        match pass {
            Pass::Reduce(reductions) => {
                for (&(value, op), total) in reductions.iter().zip(totals) {
                    let input = block.writer.graph[value].inputs[0];
                    let at = |lane: usize| block.in_row(input, self.row(), column + lane, self.columns);
                    let terms = block.combined(op, input, &(0..self.lanes).map(at).collect::<Vec<_>>(), inside);
                    let combine = function(&Op::Binary(op));
                    let guard =
                        if inside.is_empty() { String::new() } else { format!("if ({}) ", block.test(inside).0) };
                    block.line(Stage::Arithmetic, format!("{guard}{total} = {combine}({total}, {terms});"));
                }
            }
            Pass::Store(values) => {
                for &value in values {
                    let positions: Vec<Position> =
                        (0..self.lanes).map(|lane| self.stored_at(block, value, column + lane)).collect();
                    let elements: Vec<Element> =
                        positions.iter().map(|position| block.evaluate(value, position, inside)).collect();
                    block.store(value, positions[0].flat, &elements, inside);
                }
            }
        }
    }
}
