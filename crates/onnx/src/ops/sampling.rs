//! The operator with which a generator chooses each token on the device.

use sardonyx_ir::{Binary, DType, Dim, Expr, Result, ensure};

use super::Table;
use super::arguments::{at, flat, merge};
use crate::node::Node;
use crate::node::Operator::One;

pub(super) const OPERATORS: Table = &[("ai.sardonyx", "ChooseToken", One(choose_token))];

/// The best `k` tokens lie in the `k` runs of this length with the best tokens, so only those need sorting.
const RUN: i64 = 64;

/// One token, from a vocabulary's logits. The second input has the temperature, `top_p` and a number in `0..1`. The
/// first size of the third is `top_k`: unlike a value, a size costs nothing to read.
fn choose_token<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let logits = node.with_axes("the logits", node.float_input(0)?, 1)?;
    let size = logits.node().columns();
    let logits = merge(logits.unsqueeze(0), 0..logits.rank());
    let logits = at(logits, 0, logits.dim(0) - 1).cast(DType::F32);
    let settings = node.shaped("the settings", node.input(1)?.cast(DType::F32), &[3.into()])?;
    let count = node.sizes.min(node.sizes_of::<2>("top_k", node.input(2)?)?[0], size);
    ensure!(
        count != Dim::ZERO && node.sizes.less(size, 1i64 << 31),
        Input,
        "there must be from 1 to 2^31 tokens to choose from"
    );

    let keys = order_keys(logits);
    if count == Dim::ONE {
        return Ok(token_of(keys.reduce(Binary::Max, &[0])));
    }
    let best = |keys: Expr<'g>| keys.argsort(0, true).slice(0, 0, count);
    let candidates = if node.sizes.less(count * RUN, size) {
        let runs = keys.split_padded(RUN.into(), f64::NEG_INFINITY);
        flat(runs.take(0, best(flat(runs.reduce(Binary::Max, &[1])))))
    } else {
        keys
    };
    let tokens = token_of(candidates.take(0, best(candidates)));

    let [temperature, top_p, uniform] = [0, 1, 2].map(|number| at(settings, 0, number));
    let chosen = logits.take(0, tokens);
    let weights = ((chosen - chosen.slice(0, 0, 1)) / temperature).exp();
    let running = weights.scan(Binary::Add, 0);
    let total = running.slice(0, count - 1, 1);
    // The tokens that are kept end with the first whose running weight reaches `top_p` of the total.
    let kept = running.at_least(top_p * total).select(running, total).reduce(Binary::Min, &[0]);
    let passed = (running.at_most(uniform * kept) & running.less(kept)).cast(DType::I64).sum(&[0]);
    Ok(tokens.take(0, passed.min(count - 1)))
}

/// Integers that are ordered as the logits, and that put the first of equal ones highest. Their low half is a token's.
fn order_keys(logits: Expr<'_>) -> Expr<'_> {
    let bits = logits.bitcast(DType::I32);
    let ordered = bits.less(0.0).select(bits ^ f64::from(i32::MAX), bits);
    (ordered.cast(DType::I64) << 32.0) | (f64::from(u32::MAX) - logits.builder.iota(logits.count()))
}

fn token_of(keys: Expr<'_>) -> Expr<'_> {
    !keys & f64::from(u32::MAX)
}
