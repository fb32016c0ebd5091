//! A decoder's key-value cache: writing to it, and one token's whole step of attention over it.

use crate::{Attention, AttentionOperands, DType, Dim, Expr, NanGuard, Op};

/// One new token of each batch entry is rotated, written to the cache, and attends to all that is there up to itself.
///
/// A kernel computes the three results together. Each has a node, and the nodes differ only in `result`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Step {
    pub result: StepResult,
    /// The length of the caches afterwards, which is at least their length before.
    pub capacity: Dim,
    /// How many keys a query sees at most, if not all.
    pub window: Option<i64>,
    /// As for [`Expr::rotate`].
    pub interleaved: bool,
    scale_bits: u64,
    cap_bits: u64,
}

/// Which result of a [`Step`] a node stands for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum StepResult {
    /// `[batch, 1, heads, size]`.
    Attended,
    Keys,
    Values,
}

/// What a [`Step`] reads. All but the places have one type.
#[derive(Debug, Clone, Copy)]
pub struct StepOperands<T> {
    /// `[batch, heads, 1, size]`.
    pub query: T,
    /// The key and the value, `[batch, key_heads, 1, size]`.
    pub new: [T; 2],
    /// The keys and the values, `[batch, key_heads, length, size]`.
    pub past: [T; 2],
    /// The token's int32 place in each entry's cache. One outside the cache or the tables is an error of the run.
    pub places: T,
    /// The cosines and sines for the query and the key, `[places, pairs]`.
    pub tables: Option<[T; 2]>,
}

impl<T: Copy> StepOperands<T> {
    /// The operands among a node's inputs.
    pub fn of(inputs: &[T]) -> Self {
        let tables = inputs.get(7).map(|&sines| [inputs[6], sines]);
        Self { query: inputs[0], new: [inputs[1], inputs[2]], past: [inputs[3], inputs[4]], places: inputs[5], tables }
    }
}

impl Step {
    /// The scores are scaled, and then squeezed by [`Expr::soft_cap`].
    pub fn new(scale: f64, cap: f64, capacity: Dim, window: Option<i64>, interleaved: bool) -> Self {
        let (scale_bits, cap_bits) = (scale.to_bits(), cap.to_bits());
        Self { result: StepResult::Attended, capacity, window, interleaved, scale_bits, cap_bits }
    }

    /// The same step, for another of its results.
    pub fn giving(self, result: StepResult) -> Self {
        Self { result, ..self }
    }

    /// What the scores are multiplied by.
    pub fn scale(self) -> f64 {
        f64::from_bits(self.scale_bits)
    }

    /// The bound of the scores, or 0 for none.
    pub fn cap(self) -> f64 {
        f64::from_bits(self.cap_bits)
    }

    /// Adds the attended values, the keys and the values.
    pub fn apply(self, operands: StepOperands<Expr<'_>>) -> [Expr<'_>; 3] {
        let StepOperands { query, new, past, places, tables } = operands;
        let inputs = [query, new[0], new[1], past[0], past[1], places];
        let inputs: Vec<Expr> = inputs.into_iter().chain(tables.into_iter().flatten()).collect();
        [StepResult::Attended, StepResult::Keys, StepResult::Values].map(|result| {
            let middle = match result {
                StepResult::Attended => [Dim::ONE, query.dim(1)],
                _ => [new[0].dim(1), self.capacity],
            };
            let shape = [query.dim(0), middle[0], middle[1], query.dim(3)];
            query.builder.add(Op::Step(self.giving(result)), &inputs, query.dtype(), &shape)
        })
    }

    pub(crate) fn decompose<'g>(self, inputs: &[Expr<'g>]) -> Expr<'g> {
        let StepOperands { query, new, past, places, tables } = StepOperands::of(inputs);
        let (builder, column) = (query.builder, places.unsqueeze(1));
        let angles = tables.map(|tables| tables.map(|table| table.take(0, column)));
        let [query, key] = [query, new[0]].map(|x| angles.map_or(x, |angles| x.rotate(angles, self.interleaved)));
        let (key, value) = (past[0].append(key, places, self.capacity), past[1].append(new[1], places, self.capacity));
        match self.result {
            StepResult::Keys => return key,
            StepResult::Values => return value,
            StepResult::Attended => {}
        }
        let behind = column.cast(DType::I64).unsqueeze(1).unsqueeze(1) - builder.iota(self.capacity);
        let seen = self.window.map(|window| behind.less(Dim::from(window)));
        let bias = seen.map(|seen| seen.select(builder.scalar(query.dtype(), 0.0), f64::NEG_INFINITY));
        let spans = Some(builder.concat(&[column + 1.0, column], 1));
        let operands = AttentionOperands { bias, spans, ..AttentionOperands::new(query, key, value) };
        let attention = Attention::new(self.scale(), None, NanGuard::Masked);
        if self.cap() <= 0.0 {
            return attention.apply(operands);
        }
        let scores = attention.mask(attention.scores(operands).soft_cap(self.cap()), operands);
        Attention::weigh(attention.weights(scores), operands)
    }
}

impl<'g> Expr<'g> {
    /// This cache `[batch, heads, length, size]`, lengthened with zeros to `capacity`, with the rows of `new` written
    /// from each batch entry's place in the integer vector `starts`. A row outside the cache is an error of the run.
    pub fn append(self, new: Self, starts: Self, capacity: Dim) -> Self {
        let shape = [self.dim(0), self.dim(1), capacity, self.dim(3)];
        self.builder.add(Op::Append { capacity }, &[self, new, starts], self.dtype(), &shape)
    }

    pub(crate) fn scatter_rows(self, new: Self, starts: Self, capacity: Dim) -> Self {
        // Scattering would count a negative place from the end.
        let starts = starts.cast(DType::I64).reshape(&[self.dim(0), Dim::ONE, Dim::ONE, Dim::ONE]);
        let places = starts.at_least(0.0).select(starts.min(capacity), capacity);
        let places = places + self.builder.iota(new.dim(2)).unsqueeze(1);
        self.pad_to(2, capacity, 0.0).scatter_elements(2, places.broadcast_to(&new.shape()), new, None)
    }

    /// Turns pairs among the first columns of `[batch, heads, length, size]`, by the cosines and sines
    /// `[batch, length, pairs]`. A pair is two neighbours if `interleaved`, and else lies `pairs` apart.
    pub fn rotate(self, angles: [Self; 2], interleaved: bool) -> Self {
        let (pairs, axis) = (angles[0].dim(2), 3 + usize::from(interleaved));
        let (width, mut paired) = (pairs * 2, [&self.shape()[..3], &[pairs]].concat());
        paired.insert(axis, Dim::from(2));
        let [cos, sin] = angles.map(|table| table.unsqueeze(1).unsqueeze(axis).broadcast_to(&paired));
        let own = self.slice(3, 0, width).reshape(&paired);
        let (straight, crossed) = (own.widen() * cos.widen(), own.slice_by(axis, 1, 2, -1).widen() * sin.widen());
        let turned = straight + self.builder.coordinate(&paired, axis).less(1.0).select(-crossed, crossed);
        let turned = turned.cast(self.dtype()).reshape(&[&paired[..3], &[width]].concat());
        self.builder.concat(&[turned, self.slice(3, width, self.dim(3) - width)], 3)
    }

    /// Squeezes scores into `-cap..cap`, if `cap` is positive.
    pub fn soft_cap(self, cap: f64) -> Self {
        if cap > 0.0 { (self / cap).tanh() * cap } else { self }
    }
}
