//! Moves the norms that bring a recurrence's queries and keys to length 1 into the recurrence.

use sardonyx_ir::{Binary, Expr, Graph, Op, Recurrence, RecurrenceOperands, Result, Unary};

use crate::pattern::{Pattern, any, per_row, scalar, sum_of_squares};

/// One warp reads a whole key, four elements a lane.
const MOST_SIZE: i64 = 128;

pub(crate) fn absorb_norms(graph: &Graph) -> Result<Graph> {
    if !graph.nodes.iter().any(|node| matches!(node.op, Op::Recurrence(_))) {
        return Ok(graph.clone());
    }
    graph.rewrite(|_, value, new| {
        let Op::Recurrence(op) = graph[value].op else { return Ok(None) };
        let operands = RecurrenceOperands::of(&graph[value].operands(new));
        let (Some((query, factor)), Some((key, 1.0))) = (unnormalized(operands.query), unnormalized(operands.key))
        else {
            return Ok(None);
        };
        let absorbing = Recurrence::new(op.scale() * factor as f32, op.corrects).normalizing();
        Ok(Some(absorbing.apply(RecurrenceOperands { query, key, ..operands })[usize::from(op.is_state)]))
    })
}

/// The rows that `unit` has brought to length 1, and the number that it then multiplies them by.
fn unnormalized(unit: Expr<'_>) -> Option<(Expr<'_>, f64)> {
    let size = unit.node().columns().as_constant().filter(|&size| size <= MOST_SIZE && size % 4 == 0)?;
    let guarded = any("is_long").select(any("x") / any("length"), Pattern::Number(0.0));
    let scaled = guarded.maybe(Pattern::cast).reshaped().maybe(|unit| unit * scalar("factor")).reshaped();
    let found = scaled.find(unit)?;
    let (x, length) = (found["x"], per_row(found["length"])?);

    let root = sum_of_squares().unary(Unary::Sqrt).named("root");
    let inner = root.clone().reshaped().find(length)?;
    let test = (!root.binary(Binary::Equal, Pattern::Number(0.0))).reshaped();
    let is_guard = test.find(per_row(found["is_long"])?)?["root"].value == inner["root"].value;
    let is_by_row = [x, inner["squares"]].iter().all(|rows| rows.node().columns() == size.into());
    let is_widened = x.node().op == Op::Cast && x.operand(0).dtype().widened() == x.dtype();
    (is_guard && is_by_row && inner["x"].value == x.value && x.dtype() == unit.dtype().widened()).then(|| {
        let rows = if is_widened { x.operand(0) } else { x };
        (rows.reshape(&unit.shape()), found.number("factor").unwrap_or(1.0))
    })
}
