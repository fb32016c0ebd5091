//! Sequences and optionals. They cost no kernel of their own.

use sardonyx_ir::{DType, Dim, Expr, Result, bail, ensure};

use super::Table;
use crate::node::Operator::{Any, One};
use crate::node::{Item, Node};

/// The most tensors that a split may make.
const MOST_PARTS: i64 = 1 << 16;

pub(super) const OPERATORS: Table = &[
    ("", "ConcatFromSequence", One(concat)),
    ("", "Identity", Any(|node| Ok(node.item(0)))),
    ("", "Optional", Any(optional)),
    ("", "OptionalGetElement", Any(element)),
    ("", "OptionalHasElement", One(has_element)),
    ("", "SequenceAt", One(at)),
    ("", "SequenceConstruct", Any(|node| of_one_type(node.variadic()?))),
    ("", "SequenceEmpty", Any(empty)),
    ("", "SequenceErase", Any(erase)),
    ("", "SequenceInsert", Any(insert)),
    ("", "SequenceLength", One(|node| Ok(node.builder.integer(DType::I64, node.sequence(0)?.length())))),
    ("", "SplitToSequence", Any(split)),
];

fn optional<'g>(node: &Node<'g>) -> Result<Item<Expr<'g>>> {
    node.ignore(&["type"]);
    Ok(node.item(0))
}

fn has_element<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    Ok(node.builder.integer(DType::Bool, i64::from(!matches!(node.item(0), Item::None))))
}

fn element<'g>(node: &Node<'g>) -> Result<Item<Expr<'g>>> {
    let item = node.item(0);
    ensure!(!matches!(item, Item::None), Input, "the optional is empty");
    Ok(item)
}

fn of_one_type(tensors: Vec<Expr>) -> Result<Item<Expr>> {
    match tensors.iter().find(|tensor| tensor.dtype() != tensors[0].dtype()) {
        Some(other) => bail!(Model, "a sequence mixes {} with {}", tensors[0].dtype(), other.dtype()),
        None => Ok(Item::Sequence(tensors)),
    }
}

/// One of `places` places in a sequence of `length`, which is the last unless the input `number` names one.
fn position(node: &Node, number: usize, length: Dim, places: Dim) -> Result<Dim> {
    let (given, sizes) = (node.optional(number).map(|position| node.dim(position)).transpose()?, node.sizes);
    let given = given.unwrap_or(places - 1);
    let position = if sizes.less(given, 0) { given + length } else { given };
    let inside = sizes.at_most(0, position) && sizes.less(position, places);
    let (given, length) = (sizes.hint(given), sizes.hint(length));
    ensure!(inside, Input, "the position {given} is out of range for a sequence of {length} tensors");
    Ok(position)
}

fn empty<'g>(node: &Node<'g>) -> Result<Item<Expr<'g>>> {
    node.attribute("dtype", DType::F32)?;
    Ok(Item::Sequence(Vec::new()))
}

fn at<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let sequence = node.sequence(0)?;
    node.input(1)?;
    sequence.at(position(node, 1, sequence.length(), sequence.length())?)
}

fn erase<'g>(node: &Node<'g>) -> Result<Item<Expr<'g>>> {
    let sequence = node.sequence(0)?;
    let position = position(node, 1, sequence.length(), sequence.length())?;
    sequence.changed(position, None)
}

pub(crate) fn insert<'g>(node: &Node<'g>) -> Result<Item<Expr<'g>>> {
    let sequence = node.sequence(0)?;
    let position = position(node, 2, sequence.length(), sequence.length() + 1)?;
    sequence.changed(position, Some(node.input(1)?))
}

fn concat<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let (mut parts, stacks) = (node.sequence(0)?.tensors()?, node.attribute("new_axis", false)?);
    let Some(rank) = parts.first().map(|first| first.rank()) else { bail!(Input, "the sequence is empty") };
    ensure!(parts.iter().all(|part| part.rank() == rank), Input, "the tensors differ in their number of axes");
    let axis = node.axis(node.required_attribute("axis")?, rank + usize::from(stacks))?;
    if stacks {
        parts.iter_mut().for_each(|part| *part = part.unsqueeze(axis));
    }
    Ok(node.builder.concat(&parts, axis))
}

fn split<'g>(node: &Node<'g>) -> Result<Item<Expr<'g>>> {
    let (x, given) = (node.input(0)?, node.optional(1));
    let axis = node.axis(node.attribute("axis", 0)?, x.rank())?;
    let (total, keeps_axis) = (x.dim(axis), node.attribute("keepdims", true)? || given.is_some());
    let lengths = match given {
        Some(lengths) if lengths.rank() > 0 => node.dims(lengths)?,
        _ => {
            let length = given.map_or(Ok(Dim::ONE), |length| node.dim(length))?;
            ensure!(node.sizes.less(0, length), Input, "the parts have the length {}", node.sizes.hint(length));
            let count = node.sizes.fix(total.div_ceil(length));
            ensure!(count <= MOST_PARTS, Input, "it makes {count} tensors, but the limit is {MOST_PARTS}");
            (1..=count).map(|part| if part < count { length } else { total - length * (count - 1) }).collect()
        }
    };
    let (mut start, mut parts) = (Dim::ZERO, Vec::new());
    for &length in &lengths {
        let part = x.slice(axis, start, length);
        parts.push(if keeps_axis { part } else { part.squeeze(axis) });
        start = start + length;
    }
    let (given, size) = (node.sizes.hint_shape(&lengths), node.sizes.hint(total));
    ensure!(node.sizes.equal(start, total), Input, "the lengths {given:?} don't add up to {size}");
    Ok(Item::Sequence(parts))
}
