//! Recurrent layers (`kernels/cell.cuh`): one launch for a whole sequence, with the step's formula spliced in.

use sardonyx_compiler::{Group, Opaque, Strided};
use sardonyx_ir::{Cell, Graph, Op, Result, Value, bail};

use crate::codegen::{Geometry, Writer, computed_type, function, literal, stored_type};
use crate::lower::Lowering;

const MOST_THREADS: usize = 1024;

pub(super) fn opaque(graph: &Graph, value: Value) -> Opaque {
    let (dense, strided) = graph[value].inputs.split_at(2);
    let reads = dense.iter().copied().chain(strided.iter().map(|&operand| Strided::of(graph, operand).base)).collect();
    Opaque { reads, ..Opaque::default() }
}

pub(super) fn lower(lowering: &mut Lowering, group: &Group, anchor: Value, cell: &Cell) -> Result<()> {
    let (graph, node) = (lowering.graph, &lowering.graph[anchor]);
    let [states, products, hidden] =
        [node.shape[0], graph[node.inputs[1]].shape[2], node.shape[4]].map(|size| graph.sizes.fix(size) as usize);
    let threads = (products * hidden).next_multiple_of(32).min(MOST_THREADS);
    let mut writer = Writer::new(lowering, group);
    writer.include("cell.cuh");
    writer.flops = node.shape[1] * node.shape[2] * node.shape[3] * (2 * products * hidden * hidden);

    let mut body = String::new();
    let mut inputs: Vec<String> = (0..states + products).map(|number| format!("values[{number}]")).collect();
    for (number, &operand) in node.inputs[2..].iter().enumerate() {
        let (view, element) = (Strided::of(graph, operand), stored_type(graph[operand].dtype));
        let strides: Vec<String> = view.strides.iter().map(|&stride| writer.long(stride)).collect();
        body += &format!(
            "const CellOperand<{element}> operand{number}{{{}, {{{}}}}};\n",
            writer.operand(&view),
            strides.join(", ")
        );
        inputs.push(format!("operand{number}(at)"));
    }
    let pointers = [anchor, node.inputs[0], node.inputs[1]].map(|value| writer.pointer(value)).join(", ");
    let sizes = [1, 2, 3].map(|axis| writer.long(node.shape[axis])).join(", ");
    body += &format!(
        "run_cell<{states}, {products}, {hidden}, {threads}>({pointers}, {sizes}, [=](auto& values, const auto& at) {{\n{}}});",
        statements(&cell.formula, &inputs)?
    );
    let shared_bytes = node.dtype.bytes((products + 1) * hidden) as u32;
    writer.launch(
        "cell",
        Geometry { shared_bytes, ..Geometry::new(node.shape[1] * node.shape[3], threads as u32) },
        &body,
    );
    Ok(())
}

/// The formula on one element, which leaves its outputs in its first inputs.
fn statements(formula: &Graph, inputs: &[String]) -> Result<String> {
    let mut text = String::new();
    for (number, node) in formula.nodes.iter().enumerate() {
        let operands: Vec<String> = node.inputs.iter().map(|input| format!("v{}", input.0)).collect();
        let value = match &node.op {
            Op::Input(number) => inputs[*number].clone(),
            Op::Constant(tensor) => literal(node.dtype, tensor.floats()[0]),
            Op::Reindex(_) => operands[0].clone(),
            Op::Select => format!("{} ? {} : {}", operands[0], operands[1], operands[2]),
            Op::Unary(_) | Op::Binary(_) => format!("{}({})", function(&node.op), operands.join(", ")),
            op => bail!(Internal, "a cell's formula holds {op:?}"),
        };
        text += &format!("  const {} v{number} = {value};\n", computed_type(node.dtype));
    }
    Ok(formula
        .outputs
        .iter()
        .zip(inputs)
        .fold(text, |text, (output, state)| text + &format!("  {state} = v{};\n", output.0)))
}
