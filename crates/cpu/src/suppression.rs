//! Greedy non-maximum suppression, as [`sardonyx_ir::Op::Suppress`] defines it.

use sardonyx_ir::{DType, Result, Tensor};

use crate::buffer::Buffer;
use crate::source::Source;

pub(crate) fn suppress(operands: &[Source], shape: &[usize]) -> Result<Tensor> {
    let [corners, order, passes, limit, threshold] = [0, 1, 2, 3, 4].map(|number| operands[number].clone().to_tensor());
    let (corners, order, passes) = (corners?.floats(), order?, passes?);
    let (limit, threshold) = (limit?.values::<i64>()?[0].max(0) as usize, threshold?.floats()[0]);
    let (order, classes, count) = (order.values::<i64>()?, shape[1], shape[2]);
    let rounded = |x: f64| if operands[0].dtype == DType::F32 { f64::from(x as f32) } else { x };

    let mut result = Buffer::new(DType::I64, order.len())?;
    for (line, kept) in result.elements::<i64>().chunks_mut(count).enumerate() {
        let (boxes, passes) = (&corners.as_chunks().0[line / classes * count..], &passes.bytes()[line * count..]);
        let mut found = 0;
        kept.fill(-1);
        for &candidate in order[line * count..][..count].iter().take_while(|&&number| passes[number as usize] != 0) {
            let hides = |&other: &i64| rounded(overlap(boxes[candidate as usize], boxes[other as usize])) > threshold;
            if found < limit && !kept[..found].iter().any(hides) {
                kept[found] = candidate;
                found += 1;
            }
        }
    }
    result.finish()
}

/// The intersection over the union. Boxes that are apart pass every threshold.
fn overlap(a: [f64; 4], b: [f64; 4]) -> f64 {
    let area = |x: [f64; 4]| (x[2] - x[0]) * (x[3] - x[1]);
    let common = |axis: usize| (a[axis + 2].min(b[axis + 2]) - a[axis].max(b[axis])).max(0.0);
    let shared = common(0) * common(1);
    if shared > 0.0 { shared / (area(a) + area(b) - shared) } else { f64::NEG_INFINITY }
}
