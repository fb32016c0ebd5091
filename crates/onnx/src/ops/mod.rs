//! The operators: each is one function over the primitives, and one line of its family's table.

mod activation;
mod arguments;
mod assignment;
mod attention;
mod attention_microsoft;
pub(crate) mod axes;
mod block_quantized;
mod cache;
mod cast;
mod causal_conv;
mod conv;
mod determinant;
mod einsum;
mod elementwise;
mod fourier;
mod gather;
mod generate;
mod integer_product;
mod linear_attention;
mod loss;
#[cfg(test)]
mod manual;
mod matmul;
mod named_activation;
mod ngrams;
mod normalize;
mod pool;
mod position_bias;
mod quantize;
mod quantized;
mod random;
mod ranking;
mod recurrent;
mod reduce;
mod resize;
mod rotary;
mod sample;
mod sampling;
mod select;
pub(crate) mod sequence;
pub(crate) mod shape;
mod signal;
mod slice;
mod suppression;
mod window;

use std::sync::LazyLock;

use rustc_hash::FxHashMap;

use crate::node::Operator;

/// Each operator's domain ("" for the standard one), name and function.
type Table = &'static [(&'static str, &'static str, Operator)];

const MICROSOFT: &str = "com.microsoft";

/// Each family's title in the manual, and its operators.
const FAMILIES: &[(&str, Table)] = &[
    ("Arithmetic and logic", elementwise::OPERATORS),
    ("Activations", activation::OPERATORS),
    ("Casts", cast::OPERATORS),
    ("Shapes", shape::OPERATORS),
    ("Slicing, joining and padding", slice::OPERATORS),
    ("Gathering and scattering", gather::OPERATORS),
    ("Selection", select::OPERATORS),
    ("Generators", generate::OPERATORS),
    ("Reductions", reduce::OPERATORS),
    ("Rankings", ranking::OPERATORS),
    ("Normalizations", normalize::OPERATORS),
    ("Matrix products", matmul::OPERATORS),
    ("Attention", attention::OPERATORS),
    ("Fused attention", attention_microsoft::OPERATORS),
    ("Key-value caches", cache::OPERATORS),
    ("Linear attention", linear_attention::OPERATORS),
    ("Rotary embedding", rotary::OPERATORS),
    ("Relative positions", position_bias::OPERATORS),
    ("Convolutions", conv::OPERATORS),
    ("Causal convolution", causal_conv::OPERATORS),
    ("Pools", pool::OPERATORS),
    ("Quantization", quantize::OPERATORS),
    ("Weights quantized in blocks", block_quantized::OPERATORS),
    ("Sequences and optionals", sequence::OPERATORS),
    ("Integer products", integer_product::OPERATORS),
    ("Quantized operators", quantized::OPERATORS),
    ("Resizing", resize::OPERATORS),
    ("Sampling", sample::OPERATORS),
    ("Einstein summation", einsum::OPERATORS),
    ("Determinant", determinant::OPERATORS),
    ("Losses", loss::OPERATORS),
    ("Signals", signal::OPERATORS),
    ("Non-maximum suppression", suppression::OPERATORS),
    ("Recurrent layers", recurrent::OPERATORS),
    ("N-grams", ngrams::OPERATORS),
    ("Random numbers", random::OPERATORS),
];

/// The operator with this domain and name.
pub(crate) fn find(domain: &str, name: &str) -> Option<Operator> {
    static BY_NAME: LazyLock<FxHashMap<(&str, &str), Operator>> = LazyLock::new(|| {
        let lines = FAMILIES.iter().flat_map(|family| family.1).chain(sampling::OPERATORS);
        lines.map(|line| ((line.0, line.1), line.2)).collect()
    });
    BY_NAME.get(&(domain, name)).copied()
}
