//! Recurrent layers (`kernels/cell.cuh`): one launch for a whole sequence, with the step's formula spliced in.

use sardonyx_compiler::{Group, Opaque, Strided};
use sardonyx_ir::{Cell, DType, Graph, Op, Result, Value, bail};

use crate::codegen::{Geometry, Writer, computed_type, function, literal, stored_type};
use crate::lower::Lowering;
use crate::program::Target;

const MOST_THREADS: usize = 512;
/// The largest cluster that every Hopper GPU can launch.
const MOST_BLOCKS: usize = 8;
/// The threads that share one sum.
const SPLIT: usize = 8;
/// The weights that a thread may keep, of the 512 bytes of registers that it has.
const MOST_RESIDENT_BYTES: usize = 256;

pub(super) fn opaque(graph: &Graph, value: Value) -> Opaque {
    let (dense, strided) = graph[value].inputs.split_at(2);
    let reads = dense.iter().copied().chain(strided.iter().map(|&operand| Strided::of(graph, operand).base)).collect();
    Opaque { reads, ..Opaque::default() }
}

/// How a layer's work is shared out, as the parameters of the kernels' `Cell`.
struct Team {
    blocks: usize,
    threads: usize,
    lanes: usize,
    /// The columns of the products that a block computes.
    columns: usize,
    is_resident: bool,
}

impl Team {
    /// The fewest blocks whose registers hold the weights, or else as many as can work together.
    fn choose(dtype: DType, products: usize, hidden: usize, target: Target) -> Self {
        let lanes = if dtype.bytes(hidden).is_multiple_of(16) { 16 / dtype.bytes(1) } else { 1 };
        let of = |blocks: usize| {
            let columns = products * hidden.div_ceil(blocks);
            let threads = (columns * SPLIT).next_multiple_of(32).min(MOST_THREADS);
            let held = (columns * SPLIT).div_ceil(threads) * hidden.div_ceil(SPLIT * lanes) * lanes;
            Self { blocks, threads, lanes, columns, is_resident: dtype.bytes(held) <= MOST_RESIDENT_BYTES }
        };
        let most = if target.is_hopper() { MOST_BLOCKS } else { 1 };
        (0..most.ilog2()).map(|power| of(1 << power)).find(|team| team.is_resident).unwrap_or_else(|| of(most))
    }
}

pub(super) fn lower(lowering: &mut Lowering, group: &Group, anchor: Value, cell: &Cell) -> Result<()> {
    let (graph, node) = (lowering.graph, &lowering.graph[anchor]);
    let sizes = [node.shape[0], graph[node.inputs[1]].shape[1], node.shape[4]];
    let ([states, products, hidden], operands) = (sizes.map(|size| graph.sizes.fix(size) as usize), &node.inputs[2..]);
    let Team { blocks, threads, lanes, columns, is_resident } =
        Team::choose(node.dtype, products, hidden, lowering.target);
    let mut writer = Writer::new(lowering, group);
    writer.include(if blocks == 1 { "cell.cuh" } else { "cell_hopper.cuh" });
    writer.flops = node.shape[1] * node.shape[2] * node.shape[3] * (2 * products * hidden * hidden);

    let mut fetch = String::new();
    for (&operand, number) in operands.iter().zip(states + products..) {
        let (view, element) = (Strided::of(graph, operand), stored_type(graph[operand].dtype));
        let strides: Vec<String> = view.strides.iter().map(|&stride| writer.long(stride)).collect();
        let (data, strides) = (writer.operand(&view), strides.join(", "));
        fetch += &format!("  values[{number}] = CellOperand<{element}>{{{data}, {{{strides}}}}}(at);\n");
    }
    let team = if blocks == 1 { "OneBlock".into() } else { format!("ClusterTeam<{blocks}>") };
    let pointers = [anchor, node.inputs[0], node.inputs[1]].map(|value| writer.pointer(value)).join(", ");
    let sizes = [1, 2, 3].map(|axis| writer.long(node.shape[axis])).join(", ");
    let body = format!(
        "const Cell<{}, {team}, {states}, {products}, {}, {hidden}, {threads}, {SPLIT}, {lanes}, {is_resident}> \
         cell{{{pointers}, {sizes}}};\n\
         cell.run([=](auto& values, const auto& at) {{\n{fetch}}}, [](auto& values) {{\n{}}});",
        stored_type(node.dtype),
        operands.len(),
        statements(&cell.formula)?
    );
    let geometry = Geometry {
        shared_bytes: node.dtype.bytes(2 * hidden + columns) as u32,
        cluster: blocks as u32,
        resident_blocks: 1,
        ..Geometry::new(node.shape[1] * node.shape[3] * blocks, threads as u32)
    };
    writer.launch("cell", geometry, &body);
    Ok(())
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
            Op::Unary(_) | Op::Binary(_) => format!("{}({})", function(&node.op), operands.join(", ")),
            op => bail!(Internal, "a cell's formula holds {op:?}"),
        };
        text += &format!("  const {} v{number} = {value};\n", computed_type(node.dtype));
    }
    let assign = |(state, output): (usize, &Value)| format!("  values[{state}] = v{};\n", output.0);
    Ok(text + &formula.outputs.iter().enumerate().map(assign).collect::<String>())
}
