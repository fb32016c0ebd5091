//! The matcher, and the lookalikes of attention that it must leave alone.

use std::sync::Arc;

use sardonyx_compiler::pattern::{Pattern, any, scalar};
use sardonyx_compiler::{Folder, optimize, unfused_attention};
use sardonyx_ir::{Builder, DType, Expr, Op};

fn square(builder: &Builder, number: usize) -> Expr<'_> {
    builder.input(number, DType::F32, &[8.into(), 8.into()])
}

#[test]
fn only_commutative_operands_swap() {
    let builder = Builder::new(Arc::default());
    let x = square(&builder, 0);
    let found = (any("x") * scalar("factor")).matches(3.0 * x).ok().unwrap();
    assert_eq!((found.len(), found[0]["x"].value, found[0].number("factor")), (1, x.value, Some(3.0)));
    assert!((any("x") / scalar("divisor")).matches(3.0 / x).is_err());
}

#[test]
fn a_name_stands_for_one_value() {
    let builder = Builder::new(Arc::default());
    let (x, y) = (square(&builder, 0), square(&builder, 1));
    let pattern = (any("a") + any("b")) * any("a");
    assert_eq!(pattern.matches(y * (x + y)).ok().unwrap()[0]["b"].value, x.value);
    assert!(pattern.matches((x + x) * y).is_err());
}

#[test]
fn a_mismatch_names_the_furthest_place() {
    let builder = Builder::new(Arc::default());
    let x = square(&builder, 0);
    builder.set_origin("the offset".into());
    let two = builder.full(DType::F32, &x.shape(), 2.0);
    builder.set_origin("the quotient".into());
    let pattern = any("x") / (any("x") - Pattern::Number(1.0));
    assert_eq!(pattern.matches(x / (x - two)).err().unwrap().to_string(), "expected the number 1 at the offset");
}

#[test]
fn lookalikes_of_attention_stay_unfused_and_say_why() {
    type Weights = fn(Expr) -> Expr;
    let cases: [(Weights, &str); 5] = [
        (|scores| (scores.tanh() * 30.0).softmax(1), "expected a product, a scale or a mask"),
        (|scores| scores.transposed().softmax(1).transposed(), "expected"),
        (|scores| scores.reshape(&[64.into()]).softmax(0).reshape(&scores.shape()), "a softmax over the columns"),
        (|scores| scores.less(0.0).select(scores, -5.0).softmax(1), "a mask with a lower value"),
        (|scores| scores.cast(DType::F16).cast(DType::F32).softmax(1), "expected a product, a scale or a mask"),
    ];
    for (weights, reason) in cases {
        let (builder, folder) = (Builder::new(Arc::default()), Folder::default());
        let graph =
            builder.graph(&[weights(square(&builder, 0).matmul(square(&builder, 1))).matmul(square(&builder, 2))]);
        let optimized = optimize(&graph, &folder, true).unwrap();
        assert!(!optimized.nodes.iter().any(|node| matches!(node.op, Op::Attention(_))), "{optimized}");
        let reasons = unfused_attention(&graph, &folder).unwrap();
        assert!(reasons.len() == 1 && reasons[0].contains(reason), "{reasons:?}");
    }
}
