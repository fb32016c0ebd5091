//! Chooses how threads divide the rows of a kernel with reductions between them.

use sardonyx_compiler::VECTOR_BYTES;
use sardonyx_ir::{Dim, Term, Value};

use super::Writer;
use super::block::Block;

/// A row of at most this many elements belongs to one thread.
const SHORT_ROW: i64 = 16;

/// How many vectors of a row a thread holds by choice, and at most.
const HELD: usize = 4;
const MOST_HELD: usize = 8;

/// In a large kernel a thread holds this many elements by choice, however narrow its vectors must be, or twice as many.
const HELD_ELEMENTS: usize = 16;

/// In a large kernel a block should take this many elements, or else blocks can't be started quickly enough.
const BLOCK_ELEMENTS: usize = 2048;

/// A bound on a kernel's members times the elements that a thread holds across memory, which keeps its source short.
const MOST_UNROLLED: usize = 1024;

const LEAST_THREADS: usize = 128;
const MOST_THREADS: usize = 512;
const MOST_CLUSTER: usize = 8;

#[derive(Clone, Copy)]
pub(super) struct Layout {
    /// As in the kernel's domain.
    pub rows: Dim,
    pub columns: Dim,
    pub inner: Dim,
    pub lanes: usize,
    /// The threads of one row, and how far apart their numbers lie.
    pub sharing: usize,
    pub apart: usize,
    pub threads: usize,
    /// The blocks of one row.
    pub cluster: usize,
    /// How many vectors each thread holds in registers, or `None` if it loops over the row in every pass.
    pub held: Option<usize>,
}

/// The length of rows that one thread takes alone.
pub(super) fn short_length(columns: Dim) -> Option<usize> {
    columns.as_constant().filter(|&columns| columns <= SHORT_ROW).map(|columns| columns as usize)
}

impl Layout {
    /// `first_read` has the operands of the reductions that need no other.
    pub fn choose(writer: &mut Writer, rows: Dim, columns: Dim, inner: Dim, first_read: &[Value]) -> Self {
        let plain = Self {
            rows,
            columns,
            inner,
            lanes: 1,
            sharing: 1,
            apart: 1,
            threads: LEAST_THREADS,
            cluster: 1,
            held: None,
        };
        let short = short_length(columns);
        let is_across =
            inner != Dim::ONE || short.is_none() && rows != Dim::ONE && plain.lies_across(writer, first_read);
        let mut lanes = if is_across { 1 } else { writer.lanes() };
        if lanes == VECTOR_BYTES {
            // Whole vectors of bytes would leave a row to few threads, each with much arithmetic.
            lanes /= if writer.is_bulky() { 2 } else { 4 };
        }
        while !writer.is_multiple(columns, lanes) {
            lanes /= 2;
        }
        let layout = match short {
            Some(short) => Self { lanes, held: Some(short / lanes), ..plain },
            None if is_across => plain.across(writer),
            None => Self { lanes, ..plain }.along(writer),
        };
        let enough = layout.held.map_or(0, |held| (1 << (BLOCK_ELEMENTS / (held * lanes)).ilog2()).min(MOST_THREADS));
        // Asking whether the kernel is bulky may leave a guard, so it comes last, here and below.
        if enough > layout.threads && writer.is_bulky() { Self { threads: enough, ..layout } } else { layout }
    }

    /// Neighbouring threads take neighbouring rows.
    fn across(self, writer: &Writer) -> Self {
        let (sizes, members) = (&writer.graph.sizes, writer.group.members.len());
        if let Some(columns) = self.columns.as_constant().map(|columns| columns as usize) {
            let choice = if writer.is_bulky() { HELD_ELEMENTS } else { HELD };
            let sharing = columns.div_ceil(choice).next_power_of_two().min(32);
            let (held, apart) = (columns.div_ceil(sharing), (MOST_THREADS / sharing).min(32));
            if held <= 2 * HELD_ELEMENTS && held * members <= MOST_UNROLLED {
                return Self {
                    sharing,
                    apart,
                    threads: (sharing * apart).max(LEAST_THREADS),
                    held: Some(held),
                    ..self
                };
            }
        }
        let is_known = sizes.usual(self.columns).is_some() || writer.is_bulky();
        let sharing = if is_known && !sizes.usually_reaches(self.columns, 256) { 4 } else { 32 };
        Self { sharing, apart: 32, threads: 32 * sharing, ..self }
    }

    /// Neighbouring threads take neighbouring vectors of one row.
    fn along(self, writer: &Writer) -> Self {
        let (sizes, lanes) = (&writer.graph.sizes, self.lanes);
        // Lengths that vary fall into a few classes, each with one kernel.
        let classes = || (if writer.is_bulky() { 0 } else { 2 }..4).map(|class| 32 << (2 * class));
        let class = || classes().find(|&vectors| sizes.at_most(self.columns, vectors * lanes));
        let looping = Self { sharing: MOST_THREADS, threads: MOST_THREADS, ..self };
        let Some(vectors) = self.columns.as_constant().map(|columns| columns as usize / lanes).or_else(class) else {
            return looping;
        };
        let is_fixed = self.columns.as_constant().is_some();
        let choice =
            if is_fixed && lanes * HELD < HELD_ELEMENTS && writer.is_bulky() { HELD_ELEMENTS / lanes } else { HELD };
        let capacity = MOST_THREADS * MOST_HELD.max(2 * HELD_ELEMENTS / lanes);
        let blocks = if vectors > capacity && writer.lowering.target.is_hopper() { MOST_CLUSTER } else { 1 };
        if vectors > capacity * blocks {
            return looping;
        }
        let least_held = if choice > HELD { 4 } else { 2 };
        let coalescing = 1 << (vectors / least_held).clamp(1, 32).ilog2();
        // Each further block makes the cluster's barriers slower.
        let choice = if blocks > 1 { capacity / MOST_THREADS } else { choice };
        let sharing = vectors.div_ceil(choice).next_power_of_two().clamp(coalescing, MOST_THREADS * blocks);
        let threads = sharing.clamp(LEAST_THREADS, MOST_THREADS);
        Self { sharing, threads, cluster: sharing.div_ceil(threads), held: Some(vectors.div_ceil(sharing)), ..self }
    }

    /// Whether neighbouring rows, not a row's own elements, are neighbours in memory, as when a leading axis is reduced.
    fn lies_across(self, writer: &mut Writer, operands: &[Value]) -> bool {
        let (row, column) = (Dim::index(0, self.rows), Dim::index(2, self.columns));
        let mut probe = Block::new(writer, 1);
        for &operand in operands {
            let position = probe.in_row(operand, row, column, self.columns);
            probe.evaluate(operand, &position, &Vec::new());
        }
        // One element for each row or for each column, such as an index or a weight, says nothing of how the rows lie.
        let is_bulk =
            |&(value, _): &(Value, Dim)| ![self.rows, self.columns].contains(&probe.writer.graph[value].count());
        let positions: Vec<Vec<Term>> = probe.loaded().filter(is_bulk).map(|(_, position)| position.terms()).collect();
        let follows = |index: Dim| positions.iter().any(|terms| terms.contains(&index.terms()[0]));
        follows(row) && !follows(column)
    }
}
