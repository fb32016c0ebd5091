//! Counts of n-grams in sequences of integers.

use sardonyx_ir::{Binary, DType, Dim, Expr, Result, Tensor, ensure};

use super::Table;
use crate::node::Node;
use crate::node::Operator::One;

pub(super) const OPERATORS: Table = &[("", "TfIdfVectorizer", One(tf_idf))];

/// Each pair of a length and a skip adds a reduction to the graph.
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
    let pool = node.builder.constant(Tensor::new(&[pool.len()], pool)?);

    let mut counts = vec![node.builder.full(DType::F32, &[batch, Dim::ZERO], 0.0)];
    for (bounds, length) in starts.windows(2).zip(1i64..) {
        let grams = node.divided("the size of a part of the pool", (bounds[1] - bounds[0]).into(), length)?;
        let known = pool.slice(0, bounds[0], grams * length).reshape(&[grams, Dim::ONE, length.into()]);
        let gaps = (1..=if length == 1 { 1 } else { skips + 1 }).filter(|_| lengths.contains(&length));
        counts.push(gaps.fold(node.builder.full(DType::F32, &[batch, grams], 0.0), |sum, gap| {
            let places = node.sizes.max(rows.dim(1) - (length - 1) * gap, 0);
            let found =
                rows.sliding(1, places, 1, length.into(), gap).unsqueeze(1).equal(known).reduce(Binary::Min, &[3]);
            sum + found.cast(DType::F32).sum(&[2]).reshape(&[batch, grams])
        }));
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
