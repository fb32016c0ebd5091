//! An operand of a tuned kernel, as a function that it calls for a few elements at a time.

use sardonyx_ir::{Dim, Value};

use super::Writer;
use super::block::Block;
use super::formulas::computed_type;
use super::writer::indented;

impl Writer<'_, '_> {
    /// A C++ lambda for `lanes` neighbouring elements of `operand`, seen as rows of its last axis, whose length `lanes`
    /// must divide. The operand is one that the anchor [computes](sardonyx_compiler::Opaque::computes), and
    /// `kernels/decoder.cuh` says how the lambda is called.
    pub fn reader(&mut self, operand: Value, lanes: usize) -> String {
        let node = &self.graph[operand];
        let columns = node.columns();
        let row = Dim::index(0, node.count().div_floor(columns));
        let column = Dim::index(1, columns.div_floor(lanes)) * lanes;
        let mut block = Block::new(self, lanes);
        let element = |lane: usize| {
            let position = block.in_row(operand, row, column + lane, columns);
            format!("Element({})", block.evaluate(operand, &position, &Vec::new()).text)
        };
        let elements = (0..lanes).map(element).collect::<Vec<_>>().join(", ");
        let [weights, inputs, arithmetic] = block.finish();
        let result = format!(
            "{arithmetic}using Element = {};\nreturn Vector<Element, {lanes}>{{{{{elements}}}}};",
            computed_type(node.dtype)
        );
        let later = |now: &str, then: &str| format!("{now}return [=] {{\n{}}};", indented(then));
        let body = later(&weights, &later(&inputs, &result));
        format!("[=](Index i0, Index column) {{\n  const Index i1 = column / {lanes};\n{}}}", indented(&body))
    }
}
