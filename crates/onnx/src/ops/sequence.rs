//! Sequences and optionals. Their structure is known while tracing, so they cost no kernel of their own.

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
    ("", "SequenceLength", One(|node| Ok(node.builder.integer(DType::I64, sequence(node)?.len())))),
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

pub(crate) fn sequence<'g>(node: &Node<'g>) -> Result<Vec<Expr<'g>>> {
    let Item::Sequence(tensors) = node.item(0) else { bail!(Model, "input 0 must be a sequence") };
    Ok(tensors)
}

pub(crate) fn of_one_type(tensors: Vec<Expr>) -> Result<Item<Expr>> {
    match tensors.iter().find(|tensor| tensor.dtype() != tensors[0].dtype()) {
        Some(other) => bail!(Model, "a sequence mixes {} with {}", tensors[0].dtype(), other.dtype()),
        None => Ok(Item::Sequence(tensors)),
    }
}

/// One of `places` places in a sequence of `length`, which is the last unless the input `number` names one.
fn position(node: &Node, number: usize, length: usize, places: usize) -> Result<usize> {
    let given = node.optional(number).map(|position| node.int(position)).transpose()?.unwrap_or(places as i64 - 1);
    let inside = (-(length as i64)..places as i64).contains(&given);
    ensure!(inside, Input, "the position {given} is out of range for a sequence of {length} tensors");
    Ok(if given < 0 { given + length as i64 } else { given } as usize)
}

fn empty<'g>(node: &Node<'g>) -> Result<Item<Expr<'g>>> {
    node.attribute("dtype", DType::F32)?;
    Ok(Item::Sequence(Vec::new()))
}

fn at<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let tensors = sequence(node)?;
    node.input(1)?;
    Ok(tensors[position(node, 1, tensors.len(), tensors.len())?])
}

fn erase<'g>(node: &Node<'g>) -> Result<Item<Expr<'g>>> {
    let mut tensors = sequence(node)?;
    tensors.remove(position(node, 1, tensors.len(), tensors.len())?);
    Ok(Item::Sequence(tensors))
}

fn insert<'g>(node: &Node<'g>) -> Result<Item<Expr<'g>>> {
    let mut tensors = sequence(node)?;
    tensors.insert(position(node, 2, tensors.len(), tensors.len() + 1)?, node.input(1)?);
    of_one_type(tensors)
}

fn concat<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let (mut parts, stacks) = (sequence(node)?, node.attribute("new_axis", false)?);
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
