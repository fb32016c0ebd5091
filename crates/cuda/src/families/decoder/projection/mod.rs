//! Products by weights that are read as the model stores them: what the kernels for one row and for many share.

mod hopper;
mod row;
mod tiles;

use sardonyx_compiler::{Group, Opaque, Strided};
use sardonyx_ir::{Dim, Graph, Projection, ProjectionOperands, Value, Weights};

use crate::codegen::{Writer, stored_type};
use crate::families::product;
use crate::lower::Lowering;

/// A number of rows gets the tile that suits the first of these not below it, or else the last.
const ROW_CLASSES: [i64; 8] = [8, 16, 32, 64, 128, 512, 1024, 4096];

/// `[m, k]` times one or two matrices `[n, k]`, whose elements have this many `bits`.
struct Problem {
    result: Value,
    op: Projection,
    operands: ProjectionOperands<Value>,
    m: Dim,
    n: usize,
    k: usize,
    bits: usize,
    block: usize,
    /// The zero point of every block, if they have the same.
    zero: Option<f64>,
}

impl Problem {
    fn of(graph: &Graph, result: Value, op: Projection) -> Self {
        let (operands, columns) =
            (op.operands(&graph[result].inputs), |x: Value| graph.sizes.fix(graph[x].columns()) as usize);
        let (Weights { values, blocks }, k) = (operands.matrices[0], columns(operands.input));
        let (block, zero) = blocks.map_or((k, Some(0.0)), |[scales, zeros]| (k / columns(scales), graph.scalar(zeros)));
        Self {
            result,
            op,
            operands,
            m: graph[result].shape[0],
            n: columns(result),
            k,
            bits: graph[values].dtype.bits(),
            block,
            zero,
        }
    }

    fn usual_rows(&self, graph: &Graph) -> usize {
        graph.sizes.class(self.m, &ROW_CLASSES) as usize
    }

    /// The rows of all matrices.
    fn matrix_rows(&self) -> usize {
        self.n * self.operands.matrices.len()
    }

    /// The start of a kernel's body, which defines `epilogue` and the type `Matrix`.
    fn prelude(&self, writer: &mut Writer, header: &'static str, lanes: usize) -> String {
        let Self { result, k, bits, block, zero, .. } = *self;
        writer.include(header);
        writer.flops = self.m * (2 * self.matrix_rows() * k);
        format!(
            "const auto epilogue = {};\nusing Matrix = Weights<{}, {k}, {bits}, {block}, {}>;\n",
            writer.epilogue(result, lanes),
            stored_type(writer.graph[result].dtype),
            zero.unwrap_or(-1.0),
        )
    }

    /// Two matrices, which are the same if there is no gate.
    fn pair(&self) -> [Weights<Value>; 2] {
        let matrices = &self.operands.matrices;
        [matrices[0], matrices[matrices.len() - 1]]
    }

    /// The input and the pair of matrices.
    fn arguments(&self, writer: &mut Writer) -> String {
        let graph = writer.graph;
        let [first, second] = self.pair().map(|Weights { values, blocks }| {
            let parts = [
                Some(values),
                blocks.map(|[scales, _]| scales),
                blocks.map(|[_, zeros]| zeros).filter(|_| self.zero.is_none()),
            ];
            parts.map(|part| part.map_or("nullptr".into(), |part| writer.operand(&Strided::of(graph, part)))).join(", ")
        });
        format!("{}, {{{first}}}, {{{second}}}", writer.pointer(self.operands.input))
    }
}

pub(in crate::families) fn opaque(graph: &Graph, value: Value, op: Projection) -> Opaque {
    let ProjectionOperands { input, factors, .. } = op.operands(&graph[value].inputs);
    Opaque { reads: vec![input], computes: factors.into_iter().collect(), takes_epilogue: true }
}

pub(in crate::families) fn lower(lowering: &mut Lowering, group: &Group, anchor: Value, op: Projection) {
    let problem = Problem::of(lowering.graph, anchor, op);
    let writer = Writer::new(lowering, group);
    if problem.m == Dim::ONE {
        row::launch(writer, &problem);
    } else if problem.bits == 16 {
        product::launch_gated(writer, anchor, problem.operands.input, problem.pair().map(|matrix| matrix.values));
    } else if hopper::suits(&writer, &problem) {
        hopper::launch(writer, &problem);
    } else {
        tiles::launch(writer, &problem);
    }
}
