//! The schedule of a kernel with reductions: a few threads share each row, and pass over it once for each reduction
//! that needs an earlier one. A row that fits stays in registers, so a norm or a softmax reads its input once.

use rustc_hash::FxHashMap;
use sardonyx_ir::{Binary, Dim, Op, Term, Value};

use super::block::{Block, Stage};
use super::evaluate::{Element, Position};
use super::formulas::{computed_type, function, literal};
use super::indices::Condition;
use super::writer::indented;
use super::{Geometry, Writer};

/// A row of at most this many elements belongs to one thread.
const SHORT_ROW: i64 = 16;

/// How many vectors of a row a thread holds by choice, and at most.
const HELD: usize = 4;
const MOST_HELD: usize = 8;

const MOST_SHARING: usize = 512;

/// How a block's threads divide rows between them.
#[derive(Clone, Copy)]
struct Layout {
    rows: Dim,
    columns: Dim,
    lanes: usize,
    /// The threads of one row, and how far apart their numbers lie.
    sharing: usize,
    apart: usize,
    threads: usize,
    /// How many vectors each thread holds in registers, or `None` if it loops over the row in every pass.
    held: Option<usize>,
}

/// One pass over the row: reductions that don't need each other, or at last the stores of whole rows.
enum Pass {
    Reduce(Vec<(Value, Binary)>),
    Store(Vec<Value>),
}

pub(crate) fn rows(mut writer: Writer, rows: Dim, columns: Dim) {
    let (graph, group) = (writer.graph, writer.group);
    let (per_row, whole): (Vec<Value>, Vec<Value>) =
        group.stores.iter().partition(|&&stored| graph.sizes.equal(graph[stored].count(), rows));
    let levels = levels(&writer);
    let layout = Layout::choose(&mut writer, rows, columns, &levels[0]);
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
    // Threads past the last row repeat it, and so take part in every barrier.
    let Layout { sharing, apart, threads, .. } = layout;
    let body = format!(
        "release_dependents();\nconst Index i1 = threadIdx.x / {apart} % {sharing};\n\
         const Index i0 = op::min<Index>((Index(blockIdx.x) * {} + threadIdx.x / {}) * {apart} + threadIdx.x % {apart}, \
         {last_row});\n{}",
        threads / sharing / apart,
        sharing * apart,
        block.finish_with("wait_for_inputs();\n")
    );
    writer.include("reduce.cuh");
    writer.launch("rows", Geometry::new(rows.div_ceil(threads / sharing), threads as u32), &body);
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
    fn choose(writer: &mut Writer, rows: Dim, columns: Dim, first_level: &[(Value, Binary)]) -> Self {
        let sizes = &writer.graph.sizes;
        let short = columns.as_constant().filter(|&columns| columns <= SHORT_ROW);
        if short.is_none() && rows != Dim::ONE && lies_across(writer, rows, columns, first_level) {
            let is_known = sizes.usual(columns).is_some() || writer.is_bulky();
            let sharing = if is_known && !sizes.usually_reaches(columns, 256) { 4 } else { 32 };
            return Self { rows, columns, lanes: 1, sharing, apart: 32, threads: 32 * sharing, held: None };
        }
        let mut lanes = writer.lanes();
        while !writer.is_multiple(columns, lanes) {
            lanes /= 2;
        }
        let along = Self { rows, columns, lanes, sharing: 1, apart: 1, threads: 128, held: None };
        if let Some(short) = short {
            return Self { held: Some(short as usize / lanes), ..along };
        }
        // Lengths that vary fall into a few classes, each with one kernel.
        let classes = || (if writer.is_bulky() { 0 } else { 2 }..4).map(|class| 32 << (2 * class));
        let class = || classes().find(|&vectors| sizes.at_most(columns, vectors * lanes));
        match columns.as_constant().map(|columns| columns as usize / lanes).or_else(class) {
            Some(vectors) if vectors <= MOST_SHARING * MOST_HELD => {
                let coalescing = (vectors / 2).clamp(1, 32).ilog2();
                let sharing = vectors.div_ceil(HELD).next_power_of_two().clamp(1 << coalescing, MOST_SHARING);
                Self { sharing, threads: sharing.max(128), held: Some(vectors.div_ceil(sharing)), ..along }
            }
            _ => Self { sharing: MOST_SHARING, threads: MOST_SHARING, ..along },
        }
    }

    fn row(self) -> Dim {
        Dim::index(0, self.rows)
    }

    /// The thread's number among those of its row.
    fn part(self) -> Dim {
        Dim::index(1, self.sharing.into())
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
                let ((end, _), step) = (inner.index(vectors), self.sharing);
                let body = indented(&inner.finish_with(""));
                block.line(
                    Stage::Arithmetic,
                    format!("#pragma unroll 4\nfor (Index i2 = i1; i2 < {end}; i2 += {step}) {{\n{body}}}"),
                );
            }
        }
        for (&(value, op), total) in reductions.iter().zip(totals) {
            let Self { threads, sharing, apart, .. } = self;
            let combine = format!("[](auto a, auto b) {{ return {}(a, b); }}", function(&Op::Binary(op)));
            block.line(
                Stage::Arithmetic,
                format!("{total} = reduce_row<{threads}, {sharing}, {apart}>({total}, {combine});"),
            );
            block.provided.insert(value, Element::computed(total, graph[value].dtype));
        }
    }

    /// Does a pass's work on the vector at `column`.
    fn visit(self, block: &mut Block, pass: &Pass, totals: &[String], column: Dim, inside: &Condition) {
        let elements = |block: &mut Block, value: Value| -> Vec<Element> {
            let element = |lane: usize| {
                let position = block.in_row(value, self.row(), column + lane, self.columns);
                block.evaluate(value, &position, inside)
            };
            (0..self.lanes).map(element).collect()
        };
        match pass {
            Pass::Reduce(reductions) => {
                for (&(value, op), total) in reductions.iter().zip(totals) {
                    let (input, combine) = (block.writer.graph[value].inputs[0], function(&Op::Binary(op)));
                    let mut terms: Vec<String> =
                        elements(block, input).into_iter().map(|element| element.text).collect();
                    while terms.len() > 1 {
                        terms = terms.chunks(2).map(|pair| format!("{combine}({})", pair.join(", "))).collect();
                    }
                    let guard =
                        if inside.is_empty() { String::new() } else { format!("if ({}) ", block.test(inside).0) };
                    block.line(Stage::Arithmetic, format!("{guard}{total} = {combine}({total}, {});", terms[0]));
                }
            }
            Pass::Store(values) => {
                for &value in values {
                    let elements = elements(block, value);
                    block.store(value, self.row() * self.columns + column, &elements, inside);
                }
            }
        }
    }
}

/// Whether neighbouring rows, not a row's own elements, are neighbours in memory, as when a leading axis is reduced.
fn lies_across(writer: &mut Writer, rows: Dim, columns: Dim, reductions: &[(Value, Binary)]) -> bool {
    let (row, column) = (Dim::index(0, rows), Dim::index(2, columns));
    let mut probe = Block::new(writer, 1);
    for &(value, _) in reductions {
        let input = probe.writer.graph[value].inputs[0];
        let position = probe.in_row(input, row, column, columns);
        probe.evaluate(input, &position, &Vec::new());
    }
    // One element for each row, such as the index of an embedding, says nothing of how the rows lie.
    let is_bulk = |&(value, _): &(Value, Dim)| probe.writer.graph[value].count() != rows;
    let positions: Vec<Vec<Term>> = probe.loaded().filter(is_bulk).map(|(_, position)| position.terms()).collect();
    let follows = |index: Dim| positions.iter().any(|terms| terms.contains(&index.terms()[0]));
    follows(row) && !follows(column)
}
