//! Classification losses.

use sardonyx_ir::{DType, Dim, Expr, Result};

use super::Table;
use super::axes::flat;
use super::reduce::log_softmax;
use crate::node::Node;
use crate::node::Operator::{Many, One};

pub(super) const OPERATORS: Table = &[
    ("", "NegativeLogLikelihoodLoss", One(|node| likelihood_loss(node, scores(node)?))),
    ("", "SoftmaxCrossEntropyLoss", Many(cross_entropy)),
];

#[derive(Clone, Copy)]
enum Reduction {
    Mean,
    Sum,
    None,
}

fn scores<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    Ok(node.with_axes("the input", node.float_input(0)?, 2)?.widen())
}

fn likelihood_loss<'g>(node: &Node<'g>, logs: Expr<'g>) -> Result<Expr<'g>> {
    let mut shape = logs.shape();
    let classes = shape.remove(1);
    let labels = node.shaped("the target", node.index_input(1)?, &shape)?;
    let counts = match node.optional_attribute::<i64>("ignore_index")? {
        Some(ignored) => !labels.equal(Dim::from(ignored)),
        None => node.builder.full(DType::Bool, &shape, 1.0),
    };
    let labels = counts.select(labels, 0.0);
    let weights = node.optional_shaped("the weight", 2, &[classes])?;
    let weights =
        weights.map_or(counts.cast(logs.dtype()), |weights| counts.select(weights.take(0, labels).widen(), 0.0));
    let losses = counts.select(-logs.gather_elements(1, labels.unsqueeze(1)).squeeze(1) * weights, 0.0);
    let total = |values: Expr<'g>| flat(values).sum(&[0]).squeeze(0);
    let loss = match node
        .choice("reduction", &[("mean", Reduction::Mean), ("sum", Reduction::Sum), ("none", Reduction::None)])?
    {
        Reduction::Mean => total(losses) / total(weights),
        Reduction::Sum => total(losses),
        Reduction::None => losses,
    };
    Ok(loss.cast(node.input(0)?.dtype()))
}

fn cross_entropy<'g>(node: &Node<'g>) -> Result<Vec<Expr<'g>>> {
    let logs = log_softmax(scores(node)?, 1);
    Ok(vec![likelihood_loss(node, logs)?, logs.cast(node.input(0)?.dtype())])
}
