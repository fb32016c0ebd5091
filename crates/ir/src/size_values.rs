//! Follows small integer tensors by value, so that the shape arithmetic of a model needs no kernel.

use crate::index::{flatten, unflatten};
use crate::{Binary, Builder, DType, Dim, Expr, Node, Op, Sizes, Tensor, Unary};

/// The most elements of a tensor that is followed by value.
const MOST_ELEMENTS: i64 = 64;

fn is_followed(node: &Node) -> bool {
    let small = node.shape.iter().all(|size| size.as_constant().is_some())
        && node.count().as_constant().is_some_and(|count| count <= MOST_ELEMENTS);
    small && matches!(node.dtype, DType::Bool | DType::I32 | DType::I64)
}

impl Expr<'_> {
    /// The elements of a small bool, int32 or int64 tensor, if they follow from constants and input sizes.
    pub fn as_dims(self) -> Option<Vec<Dim>> {
        let node = self.node();
        match &node.op {
            _ if !is_followed(&node) => None,
            _ if node.is_empty() => Some(Vec::new()),
            Op::Sizes(values) => Some(values.clone()),
            Op::Constant(tensor) => Some(tensor.integers()?.into_iter().map(Dim::from).collect()),
            // Broadcasts stay views, so that later passes see that their elements repeat.
            Op::Reindex(_) | Op::Iota => evaluate(self.builder.sizes(), &node, &self.operands()),
            _ => None,
        }
    }
}

/// The node as a constant or as [`Op::Sizes`], if its operands' elements are known.
pub(crate) fn fold<'g>(builder: &'g Builder, node: &Node, inputs: &[Expr<'g>]) -> Option<Expr<'g>> {
    if let Op::Sizes(values) = &node.op {
        let values: Vec<i64> = values.iter().map(|value| value.as_constant()).collect::<Option<_>>()?;
        let shape: Vec<usize> = node.shape.iter().map(|&size| builder.sizes().fix(size) as usize).collect();
        return Tensor::from_integers(node.dtype, &shape, &values).ok().map(|tensor| builder.constant(tensor));
    }
    // A part of a shape may be constant although the shape is not.
    let picks_a_size = || node.count() == Dim::ONE && matches!(inputs[0].node().op, Op::Sizes(_));
    if !is_followed(node) || node.op == Op::Iota || matches!(node.op, Op::Reindex(_)) && !picks_a_size() {
        return None;
    }
    let values = evaluate(builder.sizes(), node, inputs)?;
    let (least, most) = node.dtype.integer_range()?;
    let fits = |&value: &Dim| {
        let sizes = builder.sizes();
        value.as_constant().is_some() || sizes.at_most(least as i64, value) && sizes.at_most(value, most as i64)
    };
    (node.dtype == DType::I64 || values.iter().all(fits))
        .then(|| builder.add(Op::Sizes(values), &[], node.dtype, &node.shape))
}

fn evaluate(sizes: &Sizes, node: &Node, inputs: &[Expr]) -> Option<Vec<Dim>> {
    let values: Vec<Vec<Dim>> = inputs.iter().map(|input| input.as_dims()).collect::<Option<_>>()?;
    let at = |input: usize, coordinates: &[Dim]| {
        values[input].get(sizes.fix(flatten(coordinates, &inputs[input].shape())) as usize).copied()
    };
    let element = |i: usize| -> Option<Dim> {
        let mut coordinates = unflatten(i.into(), &node.shape, Dim::div_floor);
        match &node.op {
            Op::Iota => Some(i.into()),
            Op::Cast if node.dtype == DType::Bool => Some(i64::from(!sizes.equal(values[0][i], 0)).into()),
            Op::Cast | Op::Reshape => Some(values[0][i]),
            Op::Unary(Unary::Neg) => Some(-values[0][i]),
            Op::Unary(Unary::Abs) => Some(sizes.max(values[0][i], -values[0][i])),
            Op::Unary(Unary::Not) if node.dtype == DType::Bool => Some(Dim::ONE - values[0][i]),
            Op::Binary(op) => combine(sizes, *op, values[0][i], values[1][i]),
            Op::Select => Some(values[if values[0][i] == Dim::ZERO { 2 } else { 1 }][i]),
            Op::Reindex(map) => at(0, &map.iter().map(|axis| axis.apply(&coordinates)).collect::<Vec<_>>()),
            Op::Concat { axis } => (0..inputs.len()).find_map(|part| {
                let size = inputs[part].dim(*axis);
                let found = sizes.less(coordinates[*axis], size).then(|| at(part, &coordinates));
                coordinates[*axis] = coordinates[*axis] - size;
                found?
            }),
            Op::Gather { axis } => {
                let (index, size) = (values[1][i].as_constant()?, inputs[0].dim(*axis).as_constant()?);
                coordinates[*axis] = (-size..size).contains(&index).then(|| index.rem_euclid(size))?.into();
                at(0, &coordinates)
            }
            Op::Reduce(op) => {
                let (first, rest) = values[0]
                    .chunks((values[0].len() / sizes.fix(node.count()) as usize).max(1))
                    .nth(i)?
                    .split_first()?;
                rest.iter().try_fold(*first, |a, &b| combine(sizes, *op, a, b))
            }
            _ => None,
        }
    };
    (0..node.count().as_constant()? as usize).map(element).collect()
}

fn combine(sizes: &Sizes, op: Binary, a: Dim, b: Dim) -> Option<Dim> {
    let truth = |holds: bool| Dim::from(i64::from(holds));
    let [a, b] = sizes.shorten([a, b]);
    let constants = a.as_constant().zip(b.as_constant());
    Some(match op {
        Binary::Add => a + b,
        Binary::Sub => a - b,
        Binary::Mul => a * b,
        Binary::Div | Binary::Rem => {
            let quotient = match constants {
                Some((a, b)) => a.checked_div(b)?.into(),
                None if sizes.less(0, b) => {
                    if sizes.less(a, 0) {
                        -(-a).div_floor(b)
                    } else {
                        a.div_floor(b)
                    }
                }
                None => return None,
            };
            if op == Binary::Div { quotient } else { a - quotient * b }
        }
        Binary::Min => sizes.min(a, b),
        Binary::Max => sizes.max(a, b),
        Binary::And => constants.map(|(a, b)| a & b)?.into(),
        Binary::Or => constants.map(|(a, b)| a | b)?.into(),
        Binary::Xor => constants.map(|(a, b)| a ^ b)?.into(),
        Binary::Equal => truth(sizes.equal(a, b)),
        Binary::Less => truth(sizes.less(a, b)),
        Binary::LessOrEqual => truth(sizes.at_most(a, b)),
        Binary::Pow | Binary::ShiftLeft | Binary::ShiftRight => return None,
    })
}
