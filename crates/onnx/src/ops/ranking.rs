//! Where the greatest and least elements lie. NaN is the extreme for ArgMax and ArgMin, and the greatest for TopK.

use sardonyx_ir::{Binary, DType, Dim, Expr, MOST_LEADERS, Op, Result, ensure};

use super::Table;
use super::axes::{merge, move_axis, positions};
use super::reduce::keep_or_drop;
use crate::node::Node;
use crate::node::Operator::{Many, One};

pub(super) const OPERATORS: Table = &[
    ("", "ArgMax", One(|node| arg_extreme(node, Binary::Max))),
    ("", "ArgMin", One(|node| arg_extreme(node, Binary::Min))),
    ("", "TopK", Many(top_k)),
];

/// TopK sorts whole rows if they have at most this many elements each, or the next many in all.
const LONGEST_SORTED_ROW: i64 = 128;
const MOST_SORTED: i64 = 1 << 17;

/// It picks the leaders of a longer row in one step up to this length.
const LONGEST_PICKED_ROW: i64 = 1 << 15;

/// The fewest neighbours that are worth ranking as a group first.
const LEAST_GROUP: i64 = 4;

/// Where `x` is the extreme `best`.
pub(super) fn reaches<'g>(x: Expr<'g>, best: Expr<'g>) -> Expr<'g> {
    if x.dtype().is_float() { x.equal(best) | x.is_nan() } else { x.equal(best) }
}

/// The first or last position of the `Min` or `Max` along `axis`, which stays with size 1.
pub(super) fn position_of(x: Expr, extreme: Binary, axis: usize, last: bool) -> Expr {
    let (places, all_ones) = (positions(x, axis), f64::from(u32::MAX));
    if x.dtype().widened() != DType::F32 || !x.builder.sizes().at_most(x.dim(axis), i64::from(u32::MAX)) {
        let pick = if last { Binary::Max } else { Binary::Min };
        return reaches(x, x.reduce(extreme, &[axis])).select(places, pick.identity()).reduce(pick, &[axis]);
    }
    // One pass finds the greatest int64 that has an element's rank in its upper half and its position in the lower.
    let value = if extreme == Binary::Max { x.widen() } else { -x.widen() };
    let magnitude = value.abs().bitcast(DType::I32);
    let rank = (!value.is_nan()).select(value.less(0.0).select(-magnitude, magnitude), f64::INFINITY);
    let mirror = if last { 0.0 } else { all_ones };
    (((rank.cast(DType::I64) << 32.0) | (places ^ mirror)).reduce(Binary::Max, &[axis]) & all_ones) ^ mirror
}

fn arg_extreme<'g>(node: &Node<'g>, extreme: Binary) -> Result<Expr<'g>> {
    let x = node.input(0)?;
    let axis = node.axis_of(x, 0)?;
    ensure!(x.dim(axis) != Dim::ZERO, Input, "axis {axis} is empty");
    keep_or_drop(node, position_of(x, extreme, axis, node.attribute("select_last_index", false)?), &[axis])
}

fn top_k<'g>(node: &Node<'g>) -> Result<Vec<Expr<'g>>> {
    node.ignore(&["sorted"]);
    let x = node.input(0)?;
    let (axis, largest) = (node.axis_of(x, -1)?, node.attribute("largest", true)?);
    let k = if node.opset < 10 { node.required_attribute::<i64>("k")?.into() } else { node.dim(node.input(1)?)? };
    let fits = node.sizes.at_most(0, k) && node.sizes.at_most(k, x.dim(axis));
    ensure!(fits, Input, "k is {}, but axis {axis} has size {}", node.sizes.hint(k), node.sizes.hint(x.dim(axis)));
    let order = if k == Dim::ONE && largest {
        position_of(x, Binary::Max, axis, false)
    } else {
        move_axis(leaders(move_axis(x, axis, x.rank() - 1), k, largest), x.rank() - 1, axis)
    };
    Ok(vec![x.gather_elements(axis, order), order])
}

/// The positions of the first `k` elements of each row in sorted order. They all lie in the `k` groups whose own first
/// elements come first, so a long row need not be sorted.
fn leaders(x: Expr, k: Dim, largest: bool) -> Expr {
    let (sizes, last, is_float) = (x.builder.sizes(), x.rank() - 1, x.dtype().is_float());
    let is_picked = (8..=32).contains(&x.dtype().bits())
        && (k != Dim::ZERO && sizes.at_most(k, MOST_LEADERS))
        && sizes.less(sizes.max(k * 2, LONGEST_SORTED_ROW), x.dim(last))
        && sizes.at_most(x.dim(last), LONGEST_PICKED_ROW);
    if is_picked {
        return x.builder.add(Op::Sort { descending: largest }, &[x], DType::I64, &[&x.shape()[..last], &[k]].concat());
    }
    let is_short = sizes.at_most(x.dim(last), sizes.max(k * LEAST_GROUP * LEAST_GROUP, LONGEST_SORTED_ROW));
    if is_short || k == Dim::ZERO || sizes.at_most(x.count(), MOST_SORTED) {
        return x.argsort(last, largest).slice(last, 0, k);
    }
    // Any size is right. This one makes the two sorts about equally long.
    let group = Dim::from(1i64 << (sizes.hint(x.dim(last)) / sizes.hint(k)).isqrt().ilog2());
    let extreme = if largest { Binary::Max } else { Binary::Min };
    let has_nan_last = is_float && !largest;
    let groups = x.split_padded(group, if has_nan_last { f64::NAN } else { extreme.identity() });
    let best = if has_nan_last {
        let is_number = !groups.is_nan();
        let least = is_number.select(groups, f64::INFINITY).reduce(extreme, &[last + 1]);
        is_number.reduce(Binary::Max, &[last + 1]).select(least, f64::NAN)
    } else {
        groups.reduce(extreme, &[last + 1])
    };
    let chosen = leaders(best.squeeze(last + 1), k, largest);
    let chosen = chosen.gather_elements(last, chosen.argsort(last, false)).unsqueeze(last + 1);
    let places = merge(chosen * group + x.builder.iota(group), last..last + 2);
    let candidates = merge(groups, last..last + 2).gather_elements(last, places);
    places.gather_elements(last, candidates.argsort(last, largest).slice(last, 0, k))
}
