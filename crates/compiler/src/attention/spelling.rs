//! The ways in which exporters spell attention out: a product, some steps that scale and mask it, a softmax that may be
//! guarded against NaN, and another product.

use sardonyx_ir::{Attention, AttentionOperands, Binary, DType, Dim, Expr, NanGuard};

use super::operands;
use crate::pattern::{Match, Mismatch, Pattern, any, scalar};

/// The most steps between the first product and the softmax.
const MOST_STEPS: usize = 8;

pub(super) struct Spelling {
    weights: Pattern,
    step: Pattern,
}

/// The first product, then the steps after it in order.
type Steps<'g> = Vec<Match<Expr<'g>>>;

impl Spelling {
    pub fn new() -> Self {
        let narrowed = |x: Pattern| x.reshaped().maybe(Pattern::cast).reshaped();
        let softmax = || narrowed(any("scores").softmax()).named("weights");
        let is_number = || any("weights").binary(Binary::Equal, any("weights")).named("guard");
        let zero = || Pattern::Number(0.0);
        let guarded = (!is_number()).select(zero(), softmax()) | is_number().select(softmax(), zero());

        let inner = || any("inner");
        let step = any("query").matmul(any("key")).named("product")
            | (inner() * scalar("factor"))
            | (inner() / scalar("divisor"))
            | (inner() + any("bias"))
            | (inner() - any("penalty"))
            | any("seen").select(inner(), scalar("fill"))
            | any("hidden").select(scalar("fill"), inner())
            | inner().binary(Binary::Max, scalar("floor"))
            | inner().cast().named("cast");
        Self { weights: narrowed(guarded) | softmax(), step: step.reshaped() }
    }

    /// The product of `weights` and `value` as fused attention, with the same elements in the same order.
    pub fn fuse<'g>(&self, weights: Expr<'g>, value: Expr<'g>) -> Result<Expr<'g>, Mismatch<'g>> {
        let found = self.weights.matches(weights)?.remove(0);
        let steps = self.steps(found["scores"], 0)?;
        let (product, query, key) = (steps[0]["product"], steps[0]["query"], steps[0]["key"].transposed());
        let refuse = |wanted: &str| Mismatch { depth: 0, found: product, wanted: wanted.into() };

        let (sizes, dtype) = (weights.builder.sizes(), value.dtype());
        let matrix = |x: Expr| x.shape()[x.rank() - 2..].to_vec();
        let whole_rows = sizes.equal(found["scores"].node().columns(), product.node().columns());
        if !whole_rows || !sizes.same_shape(&matrix(product), &matrix(weights)) {
            return Err(refuse("a softmax over the columns of the product"));
        }
        let keeps_precision = |name: &str| [dtype, DType::F32].contains(&found[name].dtype());
        if query.dtype() != dtype || !keeps_precision("scores") || !keeps_precision("weights") {
            return Err(refuse("the type of the values"));
        }
        if [query, value].iter().any(|x| x.node().columns().as_constant().is_none()) {
            return Err(refuse("heads of a fixed size"));
        }
        if let Some(reason) = operands::refusal(query, value) {
            return Err(refuse(&format!("operands for a fused kernel, but {reason},")));
        }

        let terms = steps.iter().flat_map(|step| ["bias", "penalty", "seen", "hidden"].map(|name| step.get(name)));
        let heads = batch_and_heads(product, terms.flatten().chain([query.before_reshapes()]));
        let by_head = |x: Expr<'g>| x.reshape(&[&heads[..], &matrix(x)].concat());
        let (scale, bias) = scale_and_bias(&steps, &[&heads[..], &matrix(product)].concat())?;
        let guard = if found.get("guard").is_some() { NanGuard::Always } else { NanGuard::Never };
        let [query, key, value] = [query, key, value].map(by_head);
        let operands = AttentionOperands { bias, ..AttentionOperands::new(query, key, value) };
        Ok(operands::prepare(Attention::new(scale, None, guard), operands).swap_axes(1, 2))
    }

    fn steps<'g>(&self, scores: Expr<'g>, depth: usize) -> Result<Steps<'g>, Mismatch<'g>> {
        let mut failure = Mismatch { depth, found: scores, wanted: "a product, a scale or a mask".into() };
        let widens =
            |step: &Match<Expr>| step.get("cast").is_none_or(|cast| cast.dtype() == step["inner"].dtype().widened());
        for step in self.step.find_all(scores).filter(widens) {
            match step.get("inner") {
                None => return Ok(vec![step]),
                Some(_) if depth == MOST_STEPS => break,
                Some(inner) => match self.steps(inner, depth + 1) {
                    Ok(steps) => return Ok([steps, vec![step]].concat()),
                    Err(deeper) => failure = failure.furthest(deeper),
                },
            }
        }
        Err(failure)
    }
}

/// The leading axes of the product as a batch and heads. If they are merged, a value near it may still have them apart.
fn batch_and_heads<'g>(product: Expr<'g>, nearby: impl Iterator<Item = Expr<'g>>) -> [Dim; 2] {
    let leading = |x: Expr| x.shape()[..x.rank().saturating_sub(2)].to_vec();
    let all = Dim::product(&leading(product));
    let apart =
        [product].into_iter().chain(nearby).map(leading).find(|axes| axes.len() > 1 && Dim::product(axes) == all);
    apart.map_or([Dim::ONE, all], |axes| [axes[0], Dim::product(&axes[1..])])
}

/// What the steps come to, as `scale * product + bias`, with a bias of `shape`.
fn scale_and_bias<'g>(steps: &Steps<'g>, shape: &[Dim]) -> Result<(f64, Option<Expr<'g>>), Mismatch<'g>> {
    let (mut scale, mut bias) = (1.0, None::<Expr>);
    for step in steps[1..].iter().filter(|step| step.get("cast").is_none()) {
        let inner = step["inner"];
        bias = bias.map(|bias| bias.cast(inner.dtype()));
        let term = |name: &str| step.get(name).map(|term| term.reshape(shape));
        let earlier = bias.unwrap_or_else(|| inner.builder.full(inner.dtype(), shape, 0.0));
        if let Some(factor) = step.number("factor").or(step.number("divisor").map(f64::recip)) {
            (scale, bias) = (scale * factor, bias.map(|bias| bias * factor));
        } else if let Some(term) = term("bias").or(term("penalty").map(|penalty| -penalty)) {
            bias = Some(bias.map_or(term, |bias| bias + term));
        } else if let Some(fill) = step.number("fill").or(step.number("floor")) {
            // A fill replaces the score where a bias is added to it. That is the same if the bias swallows the score.
            let alone = steps[1..].iter().filter(|step| is_mask(step)).count() == 1 && step.get("floor").is_none();
            let lowest = lowest(inner.dtype());
            let fill = if alone && fill <= -1e9 { fill.min(lowest) } else { fill };
            if fill > lowest || fill.is_nan() {
                return Err(Mismatch { depth: 0, found: inner, wanted: "a mask with a lower value".into() });
            }
            let seen = term("seen").or(term("hidden").map(|hidden| !hidden));
            bias = Some(seen.map_or_else(|| earlier.max(fill), |seen| seen.select(earlier, fill)));
        }
    }
    Ok((scale, bias))
}

fn is_mask(step: &Match<Expr>) -> bool {
    ["bias", "penalty", "fill", "floor"].iter().any(|name| step.get(name).is_some())
}

/// A value near the low end of the type's range.
pub(super) fn lowest(dtype: DType) -> f64 {
    if dtype == DType::F16 { -65504.0 } else { -3.38e38 }
}
