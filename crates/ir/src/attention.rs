//! Scaled dot-product attention: its parameters, its rules, and its definition in simpler operations.

use crate::{Binary, DType, Dim, Expr, Node, Op, Result, Sizes, ensure};

/// `softmax(scale * query * keyᵀ + bias) * value`, for each head.
///
/// The operands are the query `[batch, heads, queries, size]`, the key `[batch, key_heads, keys, size]`, the value
/// `[batch, key_heads, keys, value_size]`, and optionally the bias `[batch, heads, queries, keys]`, of their type or in
/// float32. Neighbouring heads share a key head. The result is `[batch, queries, heads, value_size]`.
///
/// Scores are kept in at least float32, but the lowest finite float16 bias swallows its score, as it does in float16.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Attention {
    scale_bits: u64,
    /// If set, query `i` sees only the keys up to `i + causal`.
    pub causal: Option<Dim>,
    pub guard: NanGuard,
}

/// Which queries give zeros when their weights are NaN.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum NanGuard {
    Never,
    /// Those whose scores are all minus infinity.
    Masked,
    Always,
}

impl Attention {
    pub fn new(scale: f64, causal: Option<Dim>, guard: NanGuard) -> Self {
        Self { scale_bits: scale.to_bits(), causal, guard }
    }

    /// In a graph it is positive, and a normal float32.
    pub fn scale(self) -> f64 {
        f64::from_bits(self.scale_bits)
    }

    /// Adds the operation, with a bias that broadcasts. The other operands must have four axes.
    pub fn apply<'g>(self, [query, key, value]: [Expr<'g>; 3], bias: Option<Expr<'g>>) -> Expr<'g> {
        if !(1e-30..1e30).contains(&self.scale()) {
            return Self::new(1.0, self.causal, self.guard).apply([query * self.scale(), key, value], bias);
        }
        let (batch, heads, queries, keys) = (query.dim(0), query.dim(1), query.dim(2), key.dim(2));
        let bias = bias.filter(|bias| bias.as_scalar() != Some(0.0));
        let mut operands = vec![query, key, value];
        operands.extend(bias.map(|bias| bias.broadcast_to(&[batch, heads, queries, keys])));
        let causal = self.causal.filter(|&offset| !(offset + 1 - keys).is_nonnegative());
        let shape = [batch, queries, heads, value.dim(3)];
        query.builder.add(Op::Attention(Self { causal, ..self }), &operands, query.dtype(), &shape)
    }

    /// `scale * query * keyᵀ`, in at least float32.
    pub fn scores<'g>(self, query: Expr<'g>, key: Expr<'g>) -> Expr<'g> {
        grouped_product(query.widen(), key.widen().transposed()) * self.scale()
    }

    /// The scores with the bias added and the unseen keys at minus infinity.
    pub fn mask<'g>(self, mut scores: Expr<'g>, bias: Option<Expr<'g>>) -> Expr<'g> {
        let builder = scores.builder;
        if let Some(mut bias) = bias {
            if bias.dtype() == DType::F16 {
                bias = (!bias.equal(half::f16::MIN.to_f64())).select(bias.widen(), f64::from(f32::MIN));
            }
            scores = scores + bias.cast(scores.dtype());
        }
        if let Some(offset) = self.causal {
            let seen = builder.iota(scores.dim(3)).at_most((builder.iota(scores.dim(2)) + offset).unsqueeze(1));
            scores = seen.select(scores, f64::NEG_INFINITY);
        }
        scores
    }

    /// The guarded softmax of masked scores.
    pub fn weights(self, scores: Expr<'_>) -> Expr<'_> {
        let weights = scores.softmax(3);
        match self.guard {
            NanGuard::Never => weights,
            NanGuard::Masked => (!scores.reduce(Binary::Max, &[3]).equal(f64::NEG_INFINITY)).select(weights, 0.0),
            NanGuard::Always => weights.equal(weights).select(weights, 0.0),
        }
    }

    /// The result, from the weights.
    pub fn weigh<'g>(weights: Expr<'g>, value: Expr<'g>) -> Expr<'g> {
        grouped_product(weights.cast(value.dtype()), value).swap_axes(1, 2)
    }

    pub(crate) fn decompose<'g>(self, operands: &[Expr<'g>]) -> Expr<'g> {
        let scores = self.mask(self.scores(operands[0], operands[1]), operands.get(3).copied());
        Self::weigh(self.weights(scores), operands[2])
    }

    /// Checks that a query, a key and a value of four axes fit each other.
    pub fn check([query, key, value]: [&Node; 3], sizes: &Sizes) -> Result<()> {
        let types = [query.dtype, key.dtype, value.dtype];
        ensure!(
            types == [query.dtype; 3] && query.dtype.is_float(),
            Model,
            "the query, key and value must have one float type, not {}",
            types.map(DType::name).join(", ")
        );
        let (q, k, v) = (&query.shape, &key.shape, &value.shape);
        let grouped = sizes.equal(q[1], k[1]) || sizes.less(0, k[1]) && sizes.divisible(q[1], k[1]);
        ensure!(
            grouped && sizes.equal(q[0], k[0]) && sizes.equal(q[3], k[3]) && sizes.same_shape(&k[..3], &v[..3]),
            Input,
            "as [batch, heads, length, size], the query {:?}, the key {:?} and the value {:?} don't fit each other",
            sizes.hint_shape(q),
            sizes.hint_shape(k),
            sizes.hint_shape(v)
        );
        Ok(())
    }
}

/// A matrix product in which neighbouring heads of `left` share one of `right`.
fn grouped_product<'g>(left: Expr<'g>, right: Expr<'g>) -> Expr<'g> {
    let (batch, heads, rows) = (left.dim(0), left.dim(1), left.dim(2));
    if left.builder.sizes().equal(heads, right.dim(1)) {
        return left.matmul(right);
    }
    let stacked = left.reshape(&[batch, right.dim(1), heads.div_floor(right.dim(1)) * rows, left.dim(3)]);
    stacked.matmul(right).reshape(&[batch, heads, rows, right.dim(3)])
}
