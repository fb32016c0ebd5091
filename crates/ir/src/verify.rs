//! The rules that tie a node's type and shape to its operands'. The builder applies them to every node it adds.

use crate::index::Affine;
use crate::{Attention, DType, Dim, Node, Op, Result, Sizes, Tensor, ensure};

pub(crate) fn verify_shape(shape: &[Dim], sizes: &Sizes) -> Result<()> {
    let shape = sizes.hint_shape(shape);
    ensure!(shape.iter().all(|&size| size >= 0), Input, "the shape {shape:?} has a negative size");
    Tensor::checked_count(&shape.iter().map(|&size| size as usize).collect::<Vec<_>>()).map(drop)
}

pub(crate) fn verify(node: &Node, inputs: &[&Node], sizes: &Sizes) -> Result<()> {
    verify_shape(&node.shape, sizes)?;
    let show = |shape: &[Dim]| sizes.hint_shape(shape);
    let shape = show(&node.shape);
    let one_type = |nodes: &[&Node]| {
        let other = nodes.iter().find(|other| other.dtype != nodes[0].dtype);
        ensure!(other.is_none(), Model, "it mixes {} with {}", nodes[0].dtype, other.unwrap_or(&node).dtype);
        Ok(())
    };
    let agree_off_axis = |a: &Node, b: &Node, axis: usize| {
        let rank = a.shape.len();
        let agree = rank == b.shape.len() && (0..rank).all(|i| i == axis || sizes.equal(a.shape[i], b.shape[i]));
        let (a, b) = (show(&a.shape), show(&b.shape));
        ensure!(agree && axis < rank, Input, "the shapes {a:?} and {b:?} may differ only on axis {axis}");
        Ok(())
    };
    let indexes = |data: &Node, indices: &Node, axis: usize| {
        let dtype = indices.dtype;
        ensure!(matches!(dtype, DType::I32 | DType::I64), Model, "indices must be int32 or int64, not {dtype}");
        agree_off_axis(data, indices, axis)?;
        ensure!(indices.is_empty() || !data.is_empty(), Input, "an index is out of range: axis {axis} is empty");
        Ok(())
    };
    let defined = |accepts: bool| {
        ensure!(accepts, Model, "it is not defined on {}", inputs[0].dtype);
        Ok(())
    };

    let only_moves = node.op.is_view()
        || matches!(
            node.op,
            Op::Bitcast | Op::Select | Op::Concat { .. } | Op::Gather { .. } | Op::Scatter { combine: None, .. }
        );
    if let Some(coded) = inputs.iter().chain([&node]).find(|value| value.dtype.is_coded()) {
        let is_kept = inputs.is_empty() || node.op == Op::Cast && inputs[0].dtype == node.dtype;
        ensure!(only_moves || is_kept, Model, "it is not defined on {}", coded.dtype);
    }

    match (&node.op, inputs) {
        (Op::Unary(op), [x]) => defined(op.accepts(x.dtype)),
        (Op::Binary(op) | Op::Reduce(op) | Op::Scan(crate::Scan { op, .. }), [x, ..]) => {
            one_type(inputs).and(defined(op.accepts(x.dtype)))
        }
        (Op::Select, [condition, choices @ ..]) => {
            ensure!(condition.dtype == DType::Bool, Model, "the condition is {}, not bool", condition.dtype);
            one_type(choices)
        }
        (Op::Bitcast, [x]) => {
            let (from, to) = (x.dtype, node.dtype);
            ensure!(from.bits() == to.bits(), Model, "{from} and {to} differ in width");
            let is_plain = from.bits() >= 8 || !from.is_signed() && !to.is_signed();
            ensure!(is_plain, Unsupported, "the bits of {from} can't be read as {to}");
            Ok(())
        }
        (Op::Reshape, [x]) => {
            ensure!(sizes.equal(x.count(), node.count()), Input, "{:?} can't be reshaped to {shape:?}", show(&x.shape));
            Ok(())
        }
        (Op::Reindex(map), [x]) => {
            let inside = |(axis, &size): (&Affine, &Dim)| {
                let reach = |pick: fn(i64, i64) -> i64| {
                    let moves = axis.steps.iter().zip(&node.shape).map(|(&step, &size)| (size - 1) * pick(step, 0));
                    moves.fold(axis.offset, |end, by| end + by)
                };
                sizes.at_most(0, reach(i64::min)) && sizes.less(reach(i64::max), size)
            };
            let fits = map.len() == x.shape.len() && (node.is_empty() || map.iter().zip(&x.shape).all(inside));
            ensure!(fits, Input, "a view of shape {shape:?} reaches outside its source of shape {:?}", show(&x.shape));
            Ok(())
        }
        (Op::Concat { axis }, [first, rest @ ..]) => {
            one_type(inputs).and(rest.iter().try_for_each(|part| agree_off_axis(first, part, *axis)))
        }
        (Op::Gather { axis }, [data, indices]) => indexes(data, indices, *axis),
        (Op::Scatter { axis, combine }, [data, indices, updates]) => {
            let (i, u) = (&indices.shape, &updates.shape);
            ensure!(sizes.same_shape(i, u), Input, "the indices are {:?} but the updates are {:?}", show(i), show(u));
            defined(combine.is_none_or(|op| op.accepts(data.dtype)))?;
            one_type(&[data, updates]).and(indexes(data, indices, *axis))
        }
        (Op::MatMul, [a, b]) => {
            let inner = sizes.equal(a.columns(), b.shape[b.shape.len() - 2]);
            ensure!(
                inner,
                Input,
                "A is {:?} but B is {:?}; their inner sizes must match",
                show(&a.shape),
                show(&b.shape)
            );
            one_type(inputs).and(defined(a.dtype != DType::Bool))
        }
        (Op::Attention(_), [query, key, value, ..]) => Attention::check([query, key, value], sizes),
        (Op::Conv(_), [x, weights]) if weights.dtype == DType::I8 => defined(matches!(x.dtype, DType::U8 | DType::I8)),
        (Op::Conv(_), _) => one_type(inputs),
        (Op::Softmax, [x]) => defined(x.dtype.is_float()),
        _ => Ok(()),
    }
}
