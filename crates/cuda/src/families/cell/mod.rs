//! Recurrent layers: one launch for a whole sequence, with the step's formula spliced in.

mod teams;
mod tiles;

use sardonyx_compiler::{Group, Opaque, Strided};
use sardonyx_ir::{Cell, DType, Dim, Graph, Op, Result, Unary, Value, bail};

use crate::codegen::{Writer, computed_type, function, literal, stored_type};
use crate::lower::Lowering;
use crate::program::Target;

pub(super) fn opaque(graph: &Graph, value: Value) -> Opaque {
    let (dense, strided) = graph[value].inputs.split_at(2);
    let reads = dense.iter().copied().chain(strided.iter().map(|&operand| Strided::of(graph, operand).base)).collect();
    Opaque { reads, ..Opaque::default() }
}

pub(super) fn lower(lowering: &mut Lowering, group: &Group, anchor: Value, cell: &Cell) -> Result<()> {
    let layers = &Layers::of(lowering.graph, anchor, cell, lowering.target)?;
    let target = lowering.target;
    let schedule = teams::Schedule::choose(layers, target);
    match schedule.is_slow(layers, target).then(|| tiles::Tile::choose(layers, target)).flatten() {
        Some(tile) => tile.launch(lowering, group, layers),
        None => schedule.launch(lowering, group, layers),
    }
    Ok(())
}

/// A node's independent layers, in the terms of `kernels/cell_layers.cuh`.
struct Layers<'g> {
    graph: &'g Graph,
    value: Value,
    dtype: DType,
    states: usize,
    products: usize,
    hidden: usize,
    layers: usize,
    steps: Dim,
    batch: Dim,
    backwards: u32,
    use_tf32: bool,
    formula: String,
}

impl<'g> Layers<'g> {
    fn of(graph: &'g Graph, value: Value, cell: &Cell, target: Target) -> Result<Self> {
        let (node, layers) = (&graph[value], cell.backwards.len());
        let sizes = [node.shape[0], graph[node.inputs[1]].shape[1], node.shape[4]];
        let [states, products, hidden] = sizes.map(|size| graph.sizes.fix(size) as usize);
        let backwards = cell.backwards.iter().rfold(0, |bits, &is_backwards| 2 * bits + u32::from(is_backwards));
        let (dtype, steps, batch, formula) = (node.dtype, node.shape[1], node.shape[2], statements(&cell.formula)?);
        let use_tf32 = target.use_tf32 || cell.is_half;
        Ok(Self { graph, value, dtype, states, products, hidden, layers, steps, batch, backwards, use_tf32, formula })
    }

    /// Of one layer.
    fn weight_bytes(&self) -> usize {
        self.dtype.bytes(self.products * self.hidden * self.hidden)
    }

    /// C++ that defines the type `Layers`, and `layers` of that type.
    fn declaration(&self, writer: &mut Writer) -> String {
        let (&Self { states, products, hidden, layers, backwards, .. }, inputs) =
            (self, &self.graph[self.value].inputs);
        let pointers = [self.value, inputs[0], inputs[1]].map(|value| writer.pointer(value)).join(", ");
        let sizes = [self.steps, self.batch].map(|size| writer.long(size)).join(", ");
        format!(
            "using Layers = CellLayers<{}, {states}, {products}, {}, {hidden}>;\n\
             const Layers layers{{{pointers}, {sizes}, {layers}, {backwards}, {}}};\n",
            stored_type(self.dtype),
            inputs.len() - 2,
            writer.is_weight(inputs[1]),
        )
    }

    /// C++ that takes `cell` through all steps.
    fn run(&self, writer: &mut Writer) -> String {
        writer.flops = self.steps * self.batch * (2 * self.layers * self.products * self.hidden * self.hidden);
        let (element, mut fetch) = (stored_type(self.dtype), String::new());
        for (&operand, number) in self.graph[self.value].inputs[2..].iter().zip(self.states + self.products..) {
            let view = Strided::of(self.graph, operand);
            let strides: Vec<String> = view.strides.iter().map(|&stride| writer.long(stride)).collect();
            let (data, strides) = (writer.operand(&view), strides.join(", "));
            fetch += &format!("  values[{number}] = CellOperand<{element}>{{{data}, {{{strides}}}}}(at);\n");
        }
        format!("cell.run([=](auto& values, const auto& at) {{\n{fetch}}}, [](auto& values) {{\n{}}});", self.formula)
    }
}

/// The formula on one element, which leaves its outputs in its first inputs.
fn statements(formula: &Graph) -> Result<String> {
    let mut text = String::new();
    for (number, node) in formula.nodes.iter().enumerate() {
        let operands: Vec<String> = node.inputs.iter().map(|input| format!("v{}", input.0)).collect();
        let value = match &node.op {
            Op::Input(number) => format!("values[{number}]"),
            Op::Constant(tensor) => literal(node.dtype, tensor.floats()[0]),
            Op::Reindex(_) => operands[0].clone(),
            Op::Select => format!("{} ? {} : {}", operands[0], operands[1], operands[2]),
            // A division would branch, and so keep the gates from overlapping. The absolute error is the same.
            Op::Unary(Unary::Sigmoid) if node.dtype == DType::F32 => format!("quick::sigmoid({})", operands[0]),
            Op::Unary(_) | Op::Binary(_) => format!("{}({})", function(&node.op), operands.join(", ")),
            op => bail!(Internal, "a cell's formula holds {op:?}"),
        };
        text += &format!("  const {} v{number} = {value};\n", computed_type(node.dtype));
    }
    let assign = |(state, output): (usize, &Value)| format!("  values[{state}] = v{};\n", output.0);
    Ok(text + &formula.outputs.iter().enumerate().map(assign).collect::<String>())
}
