//! The operators: each is one function over the primitives, and one line of a table.

use sardonyx_ir::{Expr, Result};

use crate::node::Node;
use crate::node::Operator::{self, One};

/// Each operator's domain ("" for the standard one), name and function.
const OPERATORS: &[(&str, &str, Operator)] =
    &[("", "Abs", One(|node| Ok(node.input(0)?.abs()))), ("", "Softsign", One(softsign))];

/// The operator with this domain and name.
pub(crate) fn find(domain: &str, name: &str) -> Option<Operator> {
    OPERATORS.iter().find(|line| (line.0, line.1) == (domain, name)).map(|line| line.2)
}

fn softsign<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let x = node.input(0)?;
    Ok(x / (x.abs() + 1.0))
}
