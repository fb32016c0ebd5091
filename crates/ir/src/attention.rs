//! Scaled dot-product attention: its parameters, its rules, and its definition in simpler operations.

use crate::{Binary, DType, Dim, Expr, Node, Op, Result, Sizes, ensure};

/// `softmax(scale * query * keyᵀ + bias) * value` for each head, as `[batch, queries, heads, value_size]`.
///
/// Scores are kept in at least float32, but the lowest finite float16 bias swallows its score, as it does in float16.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Attention {
    scale_bits: u64,
    /// If set, query `i` sees only the keys up to `i + causal`.
    pub causal: Option<Dim>,
    pub guard: NanGuard,
    /// Which of the optional operands it has, in their order.
    has: [bool; 3],
}

/// What an [`Attention`] reads.
#[derive(Debug, Clone, Copy)]
pub struct AttentionOperands<T> {
    /// `[batch, heads, queries, size]`.
    pub query: T,
    /// `[batch, key_heads, keys, size]`. Neighbouring heads share a key head.
    pub key: T,
    /// `[batch, key_heads, keys, value_size]`.
    pub value: T,
    /// `[batch, heads, queries, keys]`, of the query's type or float32.
    pub bias: Option<T>,
    /// Another bias, as [`Attention::tile_bias`] gives it.
    pub tiled_bias: Option<T>,
    /// The int32 `[batch, 2]`: how many keys there are, and an addition to the causal offset. Later keys and values
    /// may hold anything.
    pub spans: Option<T>,
}

impl<T> AttentionOperands<T> {
    /// With none of the optional ones.
    pub fn new(query: T, key: T, value: T) -> Self {
        Self { query, key, value, bias: None, tiled_bias: None, spans: None }
    }
}

type Operands<'g> = AttentionOperands<Expr<'g>>;

/// Which queries give zeros when their weights are NaN.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum NanGuard {
    Never,
    /// Those whose scores are all minus infinity.
    Masked,
    Always,
}

impl Attention {
    /// With none of the optional operands, until it is [applied](Self::apply).
    pub fn new(scale: f64, causal: Option<Dim>, guard: NanGuard) -> Self {
        Self { scale_bits: scale.to_bits(), causal, guard, has: [false; 3] }
    }

    /// In a graph it is positive, and a normal float32.
    pub fn scale(self) -> f64 {
        f64::from_bits(self.scale_bits)
    }

    /// The operands among a node's inputs.
    pub fn operands<T: Copy>(self, inputs: &[T]) -> AttentionOperands<T> {
        let mut optional = inputs[3..].iter().copied();
        let [bias, tiled_bias, spans] = self.has.map(|has| if has { optional.next() } else { None });
        AttentionOperands { query: inputs[0], key: inputs[1], value: inputs[2], bias, tiled_bias, spans }
    }

    /// Adds the operation. The bias is broadcast, but the query, key and value must have their four axes.
    pub fn apply(self, operands: Operands<'_>) -> Expr<'_> {
        let Operands { query, key, value, bias, tiled_bias, spans } = operands;
        if !(1e-30..1e30).contains(&self.scale()) {
            return Self::new(1.0, self.causal, self.guard).apply(Operands { query: query * self.scale(), ..operands });
        }
        let (batch, heads, queries, keys) = (query.dim(0), query.dim(1), query.dim(2), key.dim(2));
        let bias = bias.filter(|bias| bias.as_scalar() != Some(0.0));
        let bias = bias.map(|bias| bias.broadcast_to(&[batch, heads, queries, keys]));
        let optional = [bias, tiled_bias, spans];
        let inputs: Vec<Expr> = [query, key, value].into_iter().chain(optional.into_iter().flatten()).collect();
        let causal = self.causal.filter(|&offset| spans.is_some() || !(offset + 1 - keys).is_nonnegative());
        let op = Op::Attention(Self { causal, has: optional.map(|operand| operand.is_some()), ..self });
        query.builder.add(op, &inputs, query.dtype(), &[batch, queries, heads, value.dim(3)])
    }

    /// A bias of four axes as `[batch, heads, queries / 16, keys / 8, 128]`: tiles whose elements are in the order in
    /// which the threads of a tensor core hold their sums. The batch and the heads may be 1.
    pub fn tile_bias(bias: Expr<'_>) -> Expr<'_> {
        let (batch, heads, down, across) =
            (bias.dim(0), bias.dim(1), bias.dim(2).div_ceil(16), bias.dim(3).div_ceil(8));
        let padded = bias.pad_to(2, down * 16, 0.0).pad_to(3, across * 8, 0.0);
        let parts = padded.reshape(&[batch, heads, down, 2.into(), 8.into(), across, 4.into(), 2.into()]);
        parts.transpose(&[0, 1, 2, 5, 4, 6, 3, 7]).reshape(&[batch, heads, down, across, 128.into()])
    }

    /// `scale * query * keyᵀ`, in at least float32.
    pub fn scores(self, operands: Operands<'_>) -> Expr<'_> {
        grouped_product(operands.query.widen(), operands.key.widen().transposed()) * self.scale()
    }

    /// The scores with the bias added and the unseen keys at minus infinity.
    pub fn mask<'g>(self, mut scores: Expr<'g>, operands: Operands<'g>) -> Expr<'g> {
        let (key, query) = (scores.builder.iota(scores.dim(3)), scores.builder.iota(scores.dim(2)).unsqueeze(1));
        let untiled =
            operands.tiled_bias.map(|tiles| untile(tiles).slice(2, 0, scores.dim(2)).slice(3, 0, scores.dim(3)));
        for mut bias in operands.bias.into_iter().chain(untiled) {
            if bias.dtype() == DType::F16 {
                bias = (!bias.equal(half::f16::MIN.to_f64())).select(bias.widen(), f64::from(f32::MIN));
            }
            scores = scores + bias.broadcast_to(&scores.shape()).cast(scores.dtype());
        }
        let last_seen = self.causal.map(|offset| span(operands, 1).map_or(query, |more| query + more) + offset);
        let conditions = [last_seen.map(|last| key.at_most(last)), span(operands, 0).map(|count| key.less(count))];
        conditions.into_iter().flatten().fold(scores, |scores, seen| seen.select(scores, f64::NEG_INFINITY))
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
    pub fn weigh<'g>(weights: Expr<'g>, operands: Operands<'g>) -> Expr<'g> {
        let value = operands.value;
        let present = span(operands, 0).map(|count| value.builder.iota(value.dim(2)).unsqueeze(1).less(count));
        let value = present.map_or(value, |present| present.select(value, 0.0));
        grouped_product(weights.cast(value.dtype().widened()), value.widen()).cast(value.dtype()).swap_axes(1, 2)
    }

    pub(crate) fn decompose<'g>(self, inputs: &[Expr<'g>]) -> Expr<'g> {
        let operands = self.operands(inputs);
        Self::weigh(self.weights(self.mask(self.scores(operands), operands)), operands)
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

fn untile(tiles: Expr<'_>) -> Expr<'_> {
    let [batch, heads, down, across] = [0, 1, 2, 3].map(|axis| tiles.dim(axis));
    let parts = tiles.reshape(&[batch, heads, down, across, 8.into(), 4.into(), 2.into(), 2.into()]);
    parts.transpose(&[0, 1, 2, 6, 4, 3, 5, 7]).reshape(&[batch, heads, down * 16, across * 8])
}

/// One column of the spans, as int64 that broadcasts against the scores.
fn span(operands: Operands<'_>, column: usize) -> Option<Expr<'_>> {
    operands.spans.map(|spans| spans.slice(1, column, 1).cast(DType::I64).unsqueeze(1).unsqueeze(1))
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
