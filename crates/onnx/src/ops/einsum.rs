//! Einstein summation, as matrix products of one operand after another.

use sardonyx_ir::index::Affine;
use sardonyx_ir::{Dim, Expr, Result, bail, ensure};

use super::Table;
use super::axes::without;
use crate::node::Node;
use crate::node::Operator::One;

pub(super) const OPERATORS: Table = &[("", "Einsum", One(einsum))];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Label {
    /// An axis that the ellipsis stands for. The last is -1.
    Ellipsis(isize),
    Letter(char),
}

/// A value with a distinct label on each axis. It has no axis of size 1, so that such axes broadcast.
struct Labelled<'g> {
    value: Expr<'g>,
    labels: Vec<Label>,
}

/// The labels of one term. `hidden` says how many axes an ellipsis stands for, given the number of letters.
fn parse(term: &str, hidden: &dyn Fn(usize) -> usize) -> Result<Vec<Label>> {
    let (before, after, has_ellipsis) = term.split_once("...").map_or((term, "", false), |(a, b)| (a, b, true));
    let valid = before.chars().chain(after.chars()).all(|letter| letter.is_ascii_alphabetic());
    ensure!(valid, Model, "the term {term:?} of the equation may hold only letters and one ellipsis");
    let count = if has_ellipsis { hidden(before.len() + after.len()) as isize } else { 0 };
    let ellipsis = (-count..0).map(Label::Ellipsis);
    Ok(before.chars().map(Label::Letter).chain(ellipsis).chain(after.chars().map(Label::Letter)).collect())
}

fn einsum<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let (inputs, equation) = (node.variadic()?, node.required_attribute::<&str>("equation")?.replace(' ', ""));
    let (left, right) = equation.split_once("->").map_or((&equation[..], None), |(left, right)| (left, Some(right)));
    ensure!(
        left.split(',').count() == inputs.len(),
        Model,
        "the equation {equation:?} does not have {} terms",
        inputs.len()
    );
    let (mut operands, mut axes) = (Vec::new(), Vec::<(Label, Dim)>::new());
    for (term, &x) in left.split(',').zip(&inputs) {
        let labels = parse(term, &|letters| x.rank().saturating_sub(letters))?;
        ensure!(labels.len() == x.rank(), Input, "the term {term:?} does not suit the shape {}", node.show(&x.shape()));
        for (&label, size) in labels.iter().zip(x.shape()) {
            let agrees = |&(other, known): &(Label, Dim)| {
                other != label || [size, known].contains(&Dim::ONE) || node.sizes.equal(size, known)
            };
            ensure!(
                axes.iter().all(agrees),
                Input,
                "the shape {} gives a label of {term:?} a second size",
                node.show(&x.shape())
            );
            axes.push((label, size));
        }
        operands.push(Labelled::diagonal(x, &labels));
    }

    let uses = |label: Label| axes.iter().filter(move |axis| axis.0 == label).map(|axis| axis.1);
    let mut implied: Vec<Label> = axes.iter().map(|axis| axis.0).collect();
    implied.retain(|&label| matches!(label, Label::Ellipsis(_)) || uses(label).count() == 1);
    implied.sort();
    implied.dedup();
    let hidden = implied.iter().filter(|label| matches!(label, Label::Ellipsis(_))).count();
    let output = right.map_or(Ok(implied), |term| parse(term, &|_| hidden))?;
    let mut shape = Vec::new();
    for (i, &label) in output.iter().enumerate() {
        let size = uses(label).max_by_key(|&size| size != Dim::ONE).filter(|_| !output[..i].contains(&label));
        let Some(size) = size else { bail!(Model, "the result of {equation:?} has a repeated or unknown label") };
        shape.push(size);
    }

    let mut result = operands.remove(0);
    while !operands.is_empty() {
        let next = operands.remove(0);
        let later: Vec<Label> = operands.iter().flat_map(|operand| &operand.labels).chain(&output).copied().collect();
        result = result.contract(&next, &later);
    }
    Ok(result.keeping(&output).grouped(&[&output]).reshape(&shape))
}

impl<'g> Labelled<'g> {
    /// `x` with the axes that share a label merged into their diagonal.
    fn diagonal(x: Expr<'g>, given: &[Label]) -> Self {
        let is_first = |&axis: &usize| {
            x.dim(axis) != Dim::ONE && (0..axis).all(|i| given[i] != given[axis] || x.dim(i) == Dim::ONE)
        };
        let (labels, shape): (Vec<Label>, Vec<Dim>) =
            (0..x.rank()).filter(is_first).map(|axis| (given[axis], x.dim(axis))).unzip();
        let source = |axis: usize| {
            let steps =
                labels.iter().map(|&label| i64::from(label == given[axis] && x.dim(axis) != Dim::ONE)).collect();
            Affine { offset: Dim::ZERO, steps }
        };
        Self { value: x.reindex(&shape, (0..x.rank()).map(source).collect()), labels }
    }

    /// Summed over every label that is not `needed`.
    fn keeping(&self, needed: &[Label]) -> Self {
        let axes: Vec<usize> = (0..self.labels.len()).filter(|&axis| !needed.contains(&self.labels[axis])).collect();
        let sum = if axes.is_empty() { self.value } else { self.value.widen().sum(&axes).cast(self.value.dtype()) };
        Self { value: without(sum, &axes), labels: self.labels_where(&|label| needed.contains(label)) }
    }

    fn labels_where(&self, holds: &dyn Fn(&Label) -> bool) -> Vec<Label> {
        self.labels.iter().copied().filter(holds).collect()
    }

    fn axes(&self, labels: &[Label]) -> Vec<usize> {
        labels.iter().filter_map(|label| self.labels.iter().position(|own| own == label)).collect()
    }

    fn sizes(&self, labels: &[Label]) -> Vec<Dim> {
        self.axes(labels).into_iter().map(|axis| self.value.dim(axis)).collect()
    }

    /// The value with one axis for each of the `groups`, which between them hold all its labels.
    fn grouped(&self, groups: &[&[Label]]) -> Expr<'g> {
        let shape: Vec<Dim> = groups.iter().map(|group| Dim::product(&self.sizes(group))).collect();
        self.value.transpose(&self.axes(&groups.concat())).reshape(&shape)
    }

    /// The product of two values, summed over the labels that are not `needed`.
    fn contract(&self, other: &Self, needed: &[Label]) -> Self {
        let (a, b) = (self.keeping(&[needed, &other.labels].concat()), other.keeping(&[needed, &self.labels].concat()));
        let batch = a.labels_where(&|label| b.labels.contains(label) && needed.contains(label));
        let summed = a.labels_where(&|label| !needed.contains(label));
        let (rows, columns) =
            (a.labels_where(&|label| !b.labels.contains(label)), b.labels_where(&|label| !a.labels.contains(label)));
        let (left, right) = (a.grouped(&[&batch, &rows, &summed]), b.grouped(&[&batch, &summed, &columns]));
        let product = if summed.is_empty() { left * right } else { left.matmul(right) };
        let shape = [a.sizes(&batch), a.sizes(&rows), b.sizes(&columns)].concat();
        Self { value: product.reshape(&shape), labels: [batch, rows, columns].concat() }
    }
}
