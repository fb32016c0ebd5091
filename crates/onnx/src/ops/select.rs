//! Operators whose result's size depends on the data. Each ends a segment to read one count.

use sardonyx_ir::{DType, Dim, Expr, Result};

use super::Table;
use crate::node::Node;
use crate::node::Operator::One;

pub(super) const OPERATORS: Table = &[("", "NonZero", One(non_zero))];

fn non_zero<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let x = node.input(0)?;
    let [words, ends, count] = node.settle(x.cast(DType::Bool).count_true())?;
    let count: Dim = node.dim(count)?;
    Ok(node.builder.compact(words, ends, &x.shape(), count))
}
