//! Counts of n-grams in sequences of integers.

use sardonyx_ir::{Binary, DType, Dim, Expr, Result, Tensor, ensure};

use super::Table;
use super::axes::at;
use crate::node::Node;
use crate::node::Operator::One;

pub(super) const OPERATORS: Table = &[("", "TfIdfVectorizer", One(tf_idf))];

/// Each pair of a length and a skip adds a view to the graph.
const MOST_PATTERNS: i64 = 4096;

fn tf_idf<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let tokens = node.index_input(0)?;
    let rows = if tokens.rank() == 1 { tokens.unsqueeze(0) } else { tokens };
    let [batch, _] = node.sizes_of("X", rows)?;
    let lengths = node.positive("min_gram_length", None)?..=node.positive("max_gram_length", None)?;
    let (pool, mut starts): (Vec<i64>, Vec<i64>) =
        (node.required_attribute("pool_int64s")?, node.required_attribute("ngram_counts")?);
    let skips = node.required_attribute::<i64>("max_skip_count")?;
    let is_moderate = (0..MOST_PATTERNS / (starts.len() as i64).max(1)).contains(&skips);
    ensure!(is_moderate, Unsupported, "there may be at most {MOST_PATTERNS} pairs of a gram length and a skip");
    starts.push(pool.len() as i64);
    ensure!(starts[0] >= 0 && starts.is_sorted(), Model, "ngram_counts must rise, and stay within the pool");

    let mut counts = vec![node.builder.full(DType::F32, &[batch, Dim::ZERO], 0.0)];
    for (bounds, length) in starts.windows(2).zip(1i64..) {
        let grams = node.divided("the size of a part of the pool", (bounds[1] - bounds[0]).into(), length)?;
        if !lengths.contains(&length) || grams == Dim::ZERO {
            counts.push(node.builder.full(DType::F32, &[batch, grams], 0.0));
            continue;
        }
        let windows =
            |gap: i64| rows.sliding(1, node.sizes.max(rows.dim(1) - (length - 1) * gap, 0), 1, length.into(), gap);
        let windows: Vec<Expr> = (1..=if length == 1 { 1 } else { skips + 1 }).map(windows).collect();
        let known = pool[bounds[0] as usize..bounds[1] as usize].chunks(length as usize);
        counts.push(occurrences(node.builder.concat(&windows, 1).cast(DType::I64), known.collect())?);
    }
    let modes = [("TF", (false, f64::INFINITY)), ("IDF", (true, 1.0)), ("TFIDF", (true, f64::INFINITY))];
    let (is_weighted, most) = node.choice("mode", &modes)?;
    let mut scores = node.builder.concat(&counts, 1).min(most);
    if let Some(weights) = node.optional_attribute::<Vec<f64>>("weights")?.filter(|_| is_weighted) {
        let weights = node.builder.constant(Tensor::new(&[weights.len()], weights)?);
        scores = scores * node.along("weights", weights, scores, 1)?.cast(DType::F32);
    }

    let columns = node.required_attribute::<Vec<i64>>("ngram_indexes")?;
    let shape = [batch, Dim::from(columns.iter().copied().max().unwrap_or(-1)) + 1];
    node.check_counts(&shape)?;
    let columns = node.builder.constant(Tensor::new(&[columns.len()], columns)?).broadcast_to(&scores.shape());
    let y = node.builder.full(DType::F32, &shape, 0.0).scatter_elements(1, columns, scores, Some(Binary::Add));
    Ok(if tokens.rank() == 1 { y.squeeze(0) } else { y })
}

/// How often each of the `known` grams is among `windows`, which are `[batch, places, length]`. Each window finds its
/// gram by a binary search.
fn occurrences<'g>(windows: Expr<'g>, known: Vec<&[i64]>) -> Result<Expr<'g>> {
    let (builder, count, length) = (windows.builder, known.len(), known[0].len());
    let mut order: Vec<i64> = (0..count as i64).collect();
    order.sort_by_key(|&gram| known[gram as usize]);
    let sorted = order.iter().flat_map(|&gram| known[gram as usize]).copied().collect();
    let sorted = builder.constant(Tensor::new(&[count, length], sorted)?);
    let pairs = |gram: Expr<'g>| (0..length).rev().map(move |i| (at(sorted, 1, i).take(0, gram), at(windows, 2, i)));
    let yes = builder.scalar(DType::Bool, 1.0);

    let mut gram = builder.full(DType::I64, &windows.shape()[..2], 0.0);
    for bit in (0..=count.ilog2()).rev() {
        let further = (gram + Dim::from(1i64 << bit)).min(Dim::from(count - 1));
        gram = pairs(further).fold(yes, |rest, (a, b)| a.less(b) | a.equal(b) & rest).select(further, gram);
    }
    let is_known = pairs(gram).fold(yes, |rest, (a, b)| a.equal(b) & rest);
    let gram = builder.constant(Tensor::new(&[count], order)?).take(0, gram);
    let zeros = builder.full(DType::F32, &[windows.dim(0), count.into()], 0.0);
    Ok(zeros.scatter_elements(1, gram, is_known.cast(DType::F32), Some(Binary::Add)))
}
