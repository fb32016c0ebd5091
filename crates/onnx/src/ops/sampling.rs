//! The operator with which a generator chooses each token on the device.

use sardonyx_ir::{DType, Dim, Expr, Result, ensure};

use super::Table;
use super::axes::{at, merge};
use super::random::gumbel;
use crate::node::Node;
use crate::node::Operator::One;

pub(super) const OPERATORS: Table = &[("ai.sardonyx", "ChooseToken", One(choose_token))];

/// The kernel holds the vocabulary in registers.
const MOST_TOKENS: i64 = 1 << 21;

/// One token, from the last logits. The settings are the temperature, `top_k`, `top_p` and a seed. If there are none, it
/// is the likeliest.
fn choose_token<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let logits = node.with_axes("the logits", node.float_input(0)?, 1)?;
    let size = logits.node().columns();
    ensure!(
        logits.count() != Dim::ZERO && node.sizes.at_most(size, MOST_TOKENS),
        Input,
        "there must be from 1 to 2^21 tokens to choose from"
    );
    let logits = merge(logits.unsqueeze(0), 0..logits.rank());
    let (logits, settings) = (at(logits, 0, logits.dim(0) - 1).cast(DType::F32), node.input(1)?);
    if settings.count() == Dim::ZERO {
        return Ok(logits.likeliest());
    }
    let settings = node.shaped("the settings", settings.cast(DType::F32), &[4.into()])?;
    let noise = gumbel(at(settings, 0, 3).bitcast(DType::U32).cast(DType::U64), &[size], DType::F32);
    Ok(logits.choose(noise, settings))
}
