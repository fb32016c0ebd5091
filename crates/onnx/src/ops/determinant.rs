//! The determinant, by Gaussian elimination with partial pivoting.

use sardonyx_ir::{Binary, Dim, Expr, Result, ensure};

use super::Table;
use super::axes::positions;
use super::ranking::position_of;
use crate::node::Node;
use crate::node::Operator::One;

pub(super) const OPERATORS: Table = &[("", "Det", One(determinant))];

/// Each row adds a step to the graph.
const MOST_ROWS: i64 = 256;

fn determinant<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let x = node.with_axes("X", node.float_input(0)?, 2)?;
    let (batch, size) = (&x.shape()[..x.rank() - 2], node.sizes.fix(x.dim(x.rank() - 1)));
    ensure!(size <= MOST_ROWS, Unsupported, "the matrices have {size} rows, but the limit is {MOST_ROWS}");
    let square = [Dim::from(size); 2];
    let mut rest =
        node.shaped("X", x, &[batch, &square].concat())?.widen().reshape(&[Dim::product(batch), square[0], square[1]]);
    let mut product = node.builder.full(rest.dtype(), &[rest.dim(0), Dim::ONE, Dim::ONE], 1.0);
    for remaining in (0..size).rev() {
        let (best, rows) = (position_of(rest.slice(2, 0, 1).abs(), Binary::Max, 1, false), positions(rest, 1));
        let swapped = rest.gather_elements(
            1,
            rows.equal(0.0).select(best, (!rows.equal(best)).select(rows, 0.0)).broadcast_to(&rest.shape()),
        );
        let (top, others) = (swapped.slice(1, 0, 1), swapped.slice(1, 1, remaining));
        let pivot = top.slice(2, 0, 1);
        product = product * best.equal(0.0).select(pivot, -pivot);
        let factors = (!pivot.equal(0.0)).select(others.slice(2, 0, 1) / pivot, 0.0);
        rest = others.slice(2, 1, remaining) - factors * top.slice(2, 1, remaining);
    }
    Ok(product.reshape(batch).cast(x.dtype()))
}
