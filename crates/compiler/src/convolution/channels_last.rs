//! Carries a convolution's layout through the nodes after it.
//!
//! A convolution's result has its channels last, and the model sees it through a transpose. Each node that reads such a
//! value is computed with its axes in the same order, and transposed back as a view. At the next convolution the two
//! transposes cancel.

use std::cmp::Reverse;

use sardonyx_ir::{Dim, Expr, Graph, Node, Op, Result, Value, index};

/// A value's axes as they lie in memory, outermost first.
type Order = Vec<usize>;

pub(super) fn carry(graph: &Graph) -> Result<Graph> {
    let mut orders: Vec<Option<Order>> = Vec::with_capacity(graph.nodes.len());
    graph.rewrite(|builder, value, new| {
        let node = &graph[value];
        let inputs: Vec<Expr> = node.inputs.iter().map(|input| new[input.0]).collect();
        let order = order_of(graph, value, &orders);
        orders.push(order.clone());
        let Some(order) = order.filter(|order| !order.is_sorted()) else { return Ok(None) };
        let (shape, back) = (arranged(&node.shape, &order), inverse(&order));
        let op = match node.op {
            Op::Reshape => {
                let source = orders[node.inputs[0].0].as_ref();
                return Ok(source.map(|source| inputs[0].transpose(source).reshape(&shape).transpose(&back)));
            }
            Op::Reindex(_) => return Ok(None),
            Op::Concat { axis } => Op::Concat { axis: back[axis] },
            Op::Gather { axis } => Op::Gather { axis: back[axis] },
            _ => node.op.clone(),
        };
        let inputs: Vec<Expr> = inputs.iter().map(|input| input.transpose(&order)).collect();
        Ok(Some(builder.add(op, &inputs, node.dtype, &shape).transpose(&back)))
    })
}

/// The order that `value` inherits from a convolution, if any.
fn order_of(graph: &Graph, value: Value, orders: &[Option<Order>]) -> Option<Order> {
    let node = &graph[value];
    let inherited = node.inputs.iter().find_map(|input| orders[input.0].as_ref());
    match &node.op {
        Op::Conv(_) => Some((0..node.shape.len()).collect()),
        Op::Reindex(map) => {
            let (source, order) = (&graph[node.inputs[0]], inherited?);
            // Small stand-ins for the sizes that vary order the strides as well as the true ones.
            let sizes = arranged(&source.shape, order).into_iter().map(|size| size.as_constant().unwrap_or(1 << 8));
            let sizes: Vec<Dim> = sizes.map(Dim::from).collect();
            let (_, strides) = index::view_strides(&arranged(map, order), &sizes, node.shape.len());
            let strides: Vec<i64> = strides.iter().map(|stride| stride.as_constant()).collect::<Option<_>>()?;
            let axes = wide_axes(node, 0..node.shape.len());
            let mut sorted = axes.clone();
            sorted.sort_by_key(|&axis| Reverse(strides[axis].abs()));
            axes.iter().all(|&axis| strides[axis] != 0).then(|| with_unit_axes(node, sorted))
        }
        Op::Reshape => through_reshape(&graph[node.inputs[0]], inherited?, node),
        Op::Concat { .. } | Op::Gather { .. } => inherited.cloned(),
        op if op.is_elementwise() => inherited.cloned(),
        _ => None,
    }
}

/// The order in which `result` has the memory of `source`, unless it merges axes that are no neighbours there.
fn through_reshape(source: &Node, order: &[usize], result: &Node) -> Option<Order> {
    let (from, to) = (wide_axes(source, 0..source.shape.len()), wide_axes(result, 0..result.shape.len()));
    let count = |node: &Node, axes: &[usize]| Dim::product(&arranged(&node.shape, axes));
    let mut runs: Vec<(&[usize], &[usize])> = Vec::new();
    let (mut from, mut to) = (&from[..], &to[..]);
    while !from.is_empty() {
        let mut lengths = (1..=from.len()).flat_map(|a| (1..=to.len()).map(move |b| (a, b)));
        let (a, b) = lengths.find(|&(a, b)| count(source, &from[..a]) == count(result, &to[..b]))?;
        runs.push((&from[..a], &to[..b]));
        (from, to) = (&from[a..], &to[b..]);
    }
    let stored = wide_axes(source, order.iter().copied());
    runs.sort_by_key(|(from, _)| stored.iter().position(|axis| *axis == from[0]));
    let (from, to): (Vec<&[usize]>, Vec<&[usize]>) = runs.into_iter().unzip();
    (from.concat() == stored).then(|| with_unit_axes(result, to.concat()))
}

fn wide_axes(node: &Node, axes: impl Iterator<Item = usize>) -> Vec<usize> {
    axes.filter(|&axis| node.shape[axis] != Dim::ONE).collect()
}

/// An order of the wide axes, with the others where they stand.
fn with_unit_axes(node: &Node, wide: Vec<usize>) -> Order {
    let mut wide = wide.into_iter();
    let place = |(axis, &size): (usize, &Dim)| if size == Dim::ONE { axis } else { wide.next().unwrap_or(axis) };
    node.shape.iter().enumerate().map(place).collect()
}

fn arranged<T: Clone>(items: &[T], order: &[usize]) -> Vec<T> {
    order.iter().map(|&axis| items[axis].clone()).collect()
}

fn inverse(order: &[usize]) -> Order {
    let mut places: Order = (0..order.len()).collect();
    places.sort_by_key(|&place| order[place]);
    places
}
