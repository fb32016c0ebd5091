//! Changes of element type.

use sardonyx_ir::{DType, Expr, Result};

use super::Table;
use crate::node::Node;
use crate::node::Operator::One;

pub(super) const OPERATORS: Table = &[
    ("", "BitCast", One(|node| Ok(node.input(0)?.bitcast(node.required_attribute("to")?)))),
    ("", "Cast", One(|node| cast(node, node.required_attribute("to")?))),
    ("", "CastLike", One(|node| cast(node, node.input(1)?.dtype()))),
];

fn cast<'g>(node: &Node<'g>, to: DType) -> Result<Expr<'g>> {
    node.ignore(&["saturate", "round_mode"]);
    Ok(node.input(0)?.cast(to))
}
