//! The single numbers that a kernel of any schedule stores on the side.

use sardonyx_ir::{Binary, Dim, Op, Value};

use super::Writer;
use super::block::Block;
use super::evaluate::Position;
use super::writer::indented;

impl Writer<'_, '_> {
    /// Pointers to the `Extreme`s that this kernel must show every element of `value` to.
    pub fn extremes(&mut self, value: Value) -> Vec<String> {
        let sought = self.lowering.sought.get_mut(&value).map(std::mem::take).unwrap_or_default();
        self.found.extend(sought.into_iter().map(|extreme| (value, extreme)));
        let own = self.found.iter().enumerate().filter(|(_, found)| found.0 == value);
        own.map(|(number, _)| format!("e{number}")).collect()
    }

    pub(super) fn declare_extremes(&mut self) -> String {
        let mut code = String::new();
        for (number, (_, extreme)) in std::mem::take(&mut self.found).into_iter().enumerate() {
            self.include("extreme.cuh");
            let (greatest, result) =
                (self.graph[extreme].op == Op::Extreme(Binary::Max), self.lowering.pointer(extreme));
            let result = self.memory("f32", result);
            code += &format!("Extreme<{greatest}> extreme{number}{{{result}}}, *const e{number} = &extreme{number};\n");
        }
        code
    }

    /// The statement in which one thread stores the group's scalars.
    pub(super) fn store_scalars(&mut self) -> String {
        let scalars = &self.group.scalars;
        if scalars.is_empty() {
            return String::new();
        }
        let mut block = Block::new(self, 1);
        for &scalar in scalars {
            let element = block.evaluate(scalar, &Position::flat(Dim::ZERO), &Vec::new());
            block.store(scalar, Dim::ZERO, &[element], &Vec::new());
        }
        format!("\nif (blockIdx.x + threadIdx.x == 0) {{\n{}}}", indented(&block.finish_with("wait_for_inputs();\n")))
    }
}
