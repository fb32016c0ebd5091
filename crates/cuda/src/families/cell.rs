//! Recurrent layers (`kernels/cell.cuh`): one launch for a whole sequence, with the step's formula spliced in.

use sardonyx_compiler::{Group, Opaque, Strided};
use sardonyx_ir::{Cell, DType, Graph, Op, Result, Unary, Value, bail};

use crate::codegen::{Geometry, Writer, computed_type, function, literal, stored_type};
use crate::lower::Lowering;
use crate::program::Target;

const MOST_THREADS: usize = 512;
/// The largest cluster that every Hopper GPU can launch.
const MOST_BLOCKS: usize = 8;
/// The threads that share the sums of one unit, and so the most sequences of one team.
const SPLIT: usize = 8;
/// The registers of a thread that hold anything but weights.
const WORKING_REGISTERS: usize = 80;
/// Shared memory that every supported GPU has.
const MOST_SHARED_BYTES: usize = 96 << 10;

pub(super) fn opaque(graph: &Graph, value: Value) -> Opaque {
    let (dense, strided) = graph[value].inputs.split_at(2);
    let reads = dense.iter().copied().chain(strided.iter().map(|&operand| Strided::of(graph, operand).base)).collect();
    Opaque { reads, ..Opaque::default() }
}

/// How a layer's work is shared out, as the parameters of the kernels' `Cell`.
struct Team {
    blocks: usize,
    threads: usize,
    rounds: usize,
    /// How many of a thread's vectors of weights stay in registers, for each product.
    held: usize,
}

impl Team {
    /// The fewest blocks whose registers hold the weights, or else as many as can work together.
    fn choose(dtype: DType, products: usize, hidden: usize, target: Target) -> Self {
        let terms = dtype.bytes(hidden).div_ceil(16 * SPLIT);
        let of = |blocks: usize| {
            let wanted = hidden.div_ceil(blocks) * SPLIT;
            let rounds = wanted.div_ceil(MOST_THREADS);
            let threads = wanted.div_ceil(rounds).next_multiple_of(32);
            // Each quarter of a multiprocessor has a quarter of its registers.
            let spare = (65536 / threads.next_multiple_of(128)).min(256) - WORKING_REGISTERS;
            Self { blocks, threads, rounds, held: if rounds == 1 { terms.min(spare / (4 * products)) } else { 0 } }
        };
        let most = if target.is_hopper() { MOST_BLOCKS } else { 1 };
        (0..most.ilog2()).map(|power| of(1 << power)).find(|team| team.held == terms).unwrap_or_else(|| of(most))
    }

    /// The two copies of the hidden state of one sequence.
    fn shared_bytes(&self, dtype: DType) -> usize {
        dtype.bytes(2 * (self.blocks * self.rounds * self.threads / SPLIT).next_multiple_of(32))
    }
}

pub(super) fn lower(lowering: &mut Lowering, group: &Group, anchor: Value, cell: &Cell) -> Result<()> {
    let (graph, node, target) = (lowering.graph, &lowering.graph[anchor], lowering.target);
    let sizes = [node.shape[0], graph[node.inputs[1]].shape[1], node.shape[4]];
    let ([states, products, hidden], operands) = (sizes.map(|size| graph.sizes.fix(size) as usize), &node.inputs[2..]);
    let [steps, batch, layers] = [1, 2, 3].map(|axis| node.shape[axis]);
    let team @ Team { blocks, threads, rounds, held } = Team::choose(node.dtype, products, hidden, target);
    // Sequences share a team only when there are too few multiprocessors to give each its own.
    let blocks_for = |sequences: usize| batch.div_ceil(sequences) * layers * blocks;
    let is_enough = |&sequences: &usize| {
        2 * sequences * team.shared_bytes(node.dtype) > MOST_SHARED_BYTES
            || graph.sizes.at_most(blocks_for(sequences), target.multiprocessors as usize)
    };
    let sequences = (0..SPLIT.ilog2()).map(|power| 1 << power).find(is_enough).unwrap_or(SPLIT);

    let mut writer = Writer::new(lowering, group);
    writer.include(if blocks == 1 { "cell.cuh" } else { "cell_hopper.cuh" });
    writer.flops = steps * batch * layers * (2 * products * hidden * hidden);
    let (element, mut fetch) = (stored_type(node.dtype), String::new());
    for (&operand, number) in operands.iter().zip(states + products..) {
        let view = Strided::of(graph, operand);
        let strides: Vec<String> = view.strides.iter().map(|&stride| writer.long(stride)).collect();
        let (data, strides) = (writer.operand(&view), strides.join(", "));
        fetch += &format!("  values[{number}] = CellOperand<{element}>{{{data}, {{{strides}}}}}(at);\n");
    }
    let kind = if blocks == 1 { "OneBlock".into() } else { format!("ClusterTeam<{blocks}>") };
    let pointers = [anchor, node.inputs[0], node.inputs[1]].map(|value| writer.pointer(value)).join(", ");
    let sizes = [steps, batch, layers].map(|size| writer.long(size)).join(", ");
    let backwards = cell.backwards.iter().rfold(0, |bits, &is_backwards| 2 * bits + u32::from(is_backwards));
    let body = format!(
        "const Cell<{element}, {kind}, {states}, {products}, {}, {hidden}, {threads}, {rounds}, {sequences}, {held}> \
         cell{{{pointers}, {sizes}, {backwards}, {}}};\n\
         cell.run([=](auto& values, const auto& at) {{\n{fetch}}}, [](auto& values) {{\n{}}});",
        operands.len(),
        writer.is_weight(node.inputs[1]),
        statements(&cell.formula)?
    );
    let geometry = Geometry {
        shared_bytes: (sequences * team.shared_bytes(node.dtype)) as u32,
        cluster: blocks as u32,
        resident_blocks: 1,
        ..Geometry::new(blocks_for(sequences), threads as u32)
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
