//! Reading and writing the elements that indices name. An index out of range is an error of the run.

use sardonyx_ir::index::strides;
use sardonyx_ir::{Binary, Dim, Expr, Result, ensure};

use super::axes::{at, flat, positions};
use super::elementwise::fold;
use super::{Table, assignment};
use crate::node::Node;
use crate::node::Operator::One;

pub(super) const OPERATORS: Table = &[
    ("", "Gather", One(gather)),
    ("", "GatherElements", One(gather_elements)),
    ("", "GatherND", One(gather_nd)),
    ("", "Scatter", One(scatter_elements)),
    ("", "ScatterElements", One(scatter_elements)),
    ("", "ScatterND", One(scatter_nd)),
];

fn gather<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let [data, indices] = node.inputs()?;
    Ok(data.take(node.axis_of(data, 0)?, indices))
}

/// The axis of an operator whose indices have the data's rank, and are no longer than it on the other axes.
fn element_axis(node: &Node, data: Expr, indices: Expr) -> Result<usize> {
    let (axis, rank) = (node.axis_of(data, 0)?, data.rank());
    let fits =
        indices.rank() == rank && (0..rank).all(|i| i == axis || node.sizes.at_most(indices.dim(i), data.dim(i)));
    ensure!(
        fits,
        Input,
        "indices of shape {} don't suit data of shape {}",
        node.show(&indices.shape()),
        node.show(&data.shape())
    );
    Ok(axis)
}

fn gather_elements<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let [data, indices] = node.inputs()?;
    let axis = element_axis(node, data, indices)?;
    let reached = (0..data.rank()).filter(|&i| i != axis).fold(data, |data, i| data.slice(i, 0, indices.dim(i)));
    Ok(reached.gather_elements(axis, indices))
}

/// Indices into an axis of `size` as int64 positions from 0. Looking them up reports any that is out of range.
pub(super) fn checked(indices: Expr, size: Dim) -> Expr {
    indices.builder.iota(size).take(0, indices)
}

/// The row-major positions in `shape` of the coordinates along the last axis of `indices`.
fn flat_positions<'g>(indices: Expr<'g>, shape: &[Dim]) -> Expr<'g> {
    let last = indices.rank() - 1;
    match shape {
        [] => indices.builder.full(indices.dtype(), &indices.shape()[..last], 0.0),
        [_] => indices.squeeze(last),
        _ => {
            let term = |(i, stride): (usize, Dim)| checked(at(indices, last, i), shape[i]) * stride;
            fold(Binary::Add, &strides(shape).into_iter().enumerate().map(term).collect::<Vec<_>>())
        }
    }
}

/// What GatherND and ScatterND share: the data as `[batch, positions, rest]`, an index for each element that is moved,
/// and the shape of those elements.
fn as_rows<'g>(node: &Node<'g>, batch_axes: i64) -> Result<(Expr<'g>, Expr<'g>, Vec<Dim>)> {
    let (data, indices) = (node.input(0)?, node.with_axes("indices", node.input(1)?, 1)?);
    let (shape, mut queries) = (data.shape(), indices.shape());
    let (batch, depth) = (batch_axes as usize, node.sizes.fix(queries.remove(queries.len() - 1)) as usize);
    let fits = batch <= queries.len()
        && batch + depth <= shape.len()
        && node.sizes.same_shape(&shape[..batch], &queries[..batch]);
    ensure!(
        fits,
        Input,
        "indices of shape {} don't suit data of shape {}",
        node.show(&indices.shape()),
        node.show(&shape)
    );
    let (indexed, rest) = shape[batch..].split_at(depth);
    let [batches, count, length] = [&shape[..batch], &queries[batch..], rest].map(Dim::product);
    let rows = flat_positions(indices, indexed).reshape(&[batches, count, Dim::ONE]);
    let data = data.reshape(&[batches, Dim::product(indexed), length]);
    Ok((data, rows.broadcast_to(&[batches, count, length]), [&queries[..], rest].concat()))
}

fn gather_nd<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let (data, rows, shape) = as_rows(node, node.attribute("batch_dims", 0)?)?;
    Ok(data.gather_elements(1, rows).reshape(&shape))
}

fn reduction(node: &Node) -> Result<Option<Binary>> {
    use Binary::{Add, Max, Min, Mul};
    node.choice(
        "reduction",
        &[("none", None), ("add", Some(Add)), ("mul", Some(Mul)), ("min", Some(Min)), ("max", Some(Max))],
    )
}

fn scatter_nd<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let (data, rows, shape) = as_rows(node, 0)?;
    let updates = node.shaped("updates", node.input(2)?, &shape)?;
    let ([whole, indices], combine) = (node.inputs()?, reduction(node)?);
    Ok(assignment::to_slice(whole, indices, updates, combine).unwrap_or_else(|| {
        data.scatter_elements(1, rows, updates.reshape(&rows.shape()), combine).reshape(&whole.shape())
    }))
}

fn scatter_elements<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let ([data, indices, updates], combine) = (node.inputs()?, reduction(node)?);
    let (axis, updates) = (element_axis(node, data, indices)?, node.shaped("updates", updates, &indices.shape())?);
    if (0..data.rank()).all(|i| i == axis || node.sizes.equal(indices.dim(i), data.dim(i))) {
        return Ok(data.scatter_elements(axis, indices, updates, combine));
    }
    let coordinate = |i: usize| if i == axis { checked(indices, data.dim(i)) } else { positions(indices, i) };
    let terms: Vec<Expr> =
        strides(&data.shape()).into_iter().enumerate().map(|(i, stride)| coordinate(i) * stride).collect();
    Ok(flat(data).scatter_elements(0, flat(fold(Binary::Add, &terms)), flat(updates), combine).reshape(&data.shape()))
}
