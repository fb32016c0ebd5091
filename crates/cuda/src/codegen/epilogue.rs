//! The nodes after a tuned kernel's own, as a function that it calls with its results.

use sardonyx_ir::{Dim, Value};

use super::Writer;
use super::block::Block;
use super::evaluate::Element;
use super::formulas::computed_type;
use super::writer::indented;

impl Writer<'_, '_> {
    /// A C++ lambda that finishes and stores `lanes` neighbouring elements of `anchor`, seen as rows of its last axis,
    /// whose length `lanes` must divide. `epilogue(row, column)` issues the loads, so it must follow `wait_for_inputs`,
    /// and returns a function that takes the elements as an array of their computed type.
    pub fn epilogue(&mut self, anchor: Value, lanes: usize) -> String {
        let (node, stores) = (&self.graph[anchor], &self.group.stores);
        let columns = node.columns();
        let row = Dim::index(0, node.count().div_floor(columns));
        let column = Dim::index(1, columns.div_floor(lanes)) * lanes;
        let mut block = Block::new(self, lanes);
        let mut results = vec![Vec::new(); stores.len()];
        for lane in 0..lanes {
            block.provided.insert(anchor, Element::computed(format!("results[{lane}]"), node.dtype));
            for (&stored, elements) in stores.iter().zip(&mut results) {
                let position = block.in_row(stored, row, column + lane, columns);
                elements.push(block.evaluate(stored, &position, &Vec::new()));
            }
        }
        for (&stored, elements) in stores.iter().zip(&results) {
            block.store(stored, row * columns + column, elements, &Vec::new());
        }
        let [weights, inputs, arithmetic] = block.finish();
        format!(
            "[=](Index i0, Index column) {{\n  const Index i1 = column / {lanes};\n{}  \
             return [=](const {} (&results)[{lanes}]) {{\n{}  }};\n}}",
            indented(&(weights + &inputs)),
            computed_type(node.dtype),
            indented(&indented(&arithmetic))
        )
    }
}
