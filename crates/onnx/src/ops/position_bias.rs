//! T5's bias of attention scores by the distance from query to key, which ONNX Runtime's optimizer makes one node of.

use sardonyx_ir::index::Affine;
use sardonyx_ir::{Expr, Result, Tensor, ensure};

use super::{MICROSOFT, Table};
use crate::node::Node;
use crate::node::Operator::One;

pub(super) const OPERATORS: Table = &[(MICROSOFT, "RelativePositionBias", One(relative_position_bias))];

/// The greatest `max_distance`, which is the length of a table that tracing fills.
const FARTHEST: i64 = 1 << 16;

fn relative_position_bias<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let table = node.float_input(0)?;
    let [buckets, heads] = node.sizes_of("bias_table", table)?;
    let (queries, keys) = (node.dim(node.input(1)?)?, node.dim(node.input(2)?)?);
    node.check_counts(&[queries, keys])?;
    ensure!(node.sizes.equal(queries, keys), Input, "query_length and key_length must be equal");
    let (both_ways, farthest) = (node.attribute("is_bidirectional", false)?, node.positive("max_distance", None)?);
    let per_side = node.sizes.fix(buckets) / if both_ways { 2 } else { 1 };
    ensure!(farthest <= FARTHEST, Unsupported, "max_distance is {farthest}, but the limit is {FARTHEST}");
    ensure!((1..farthest).contains(&(per_side / 2)), Model, "max_distance {farthest} doesn't suit {buckets} buckets");

    let ahead = node.builder.iota(node.sizes.max(keys * 2 - 1, 0)) - (keys - 1);
    let distance = if both_ways { ahead.abs() } else { (-ahead).max(0.0) };
    let by_distance = (0..=farthest).map(|distance| bucket(distance, per_side, farthest)).collect();
    let by_distance = node.builder.constant(Tensor::new(&[farthest as usize + 1], by_distance)?);
    let bucket = by_distance.take(0, distance.min(farthest as f64));
    let bucket = if both_ways { ahead.greater(0.0).select(bucket + per_side as f64, bucket) } else { bucket };

    // The table's memory has the heads first, whatever its shape says.
    let diagonals = table.reshape(&[heads, buckets]).take(1, bucket);
    let diagonal = Affine::fixed(keys - 1, 3).plus(1, -1).plus(2, 1);
    Ok(diagonals.reindex(&[heads, keys, keys], vec![Affine::along(0, 3), diagonal]).unsqueeze(0))
}

/// Half of the buckets hold one distance each, and the rest grow in width up to the `farthest` distance.
fn bucket(distance: i64, buckets: i64, farthest: i64) -> i64 {
    let exact = buckets / 2;
    if distance < exact {
        return distance;
    }
    let growth = |distance: i64| (distance as f32 / exact as f32).ln();
    (exact + (growth(distance) / growth(farthest) * (buckets - exact) as f32) as i64).min(buckets - 1)
}
