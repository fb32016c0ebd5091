//! The recurrence of linear attention, a token at a time and each head on a thread.

use sardonyx_ir::{DType, Recurrence, RecurrenceOperands, Result};

use crate::buffer::Buffer;
use crate::source::Source;
use crate::threads::share;

/// `shape` is the state's.
pub(crate) fn recur(op: Recurrence, operands: Vec<Source>, shape: &[usize], dtype: DType) -> Result<Source> {
    let mut buffers = operands.into_iter().map(|x| x.cast(DType::F32)?.to_buffer()).collect::<Result<Vec<_>>>()?;
    let mut states = buffers.remove(5);
    for vectors in buffers[..2].iter_mut().filter(|_| op.normalizes) {
        vectors.elements::<f32>().chunks_mut(shape[2]).for_each(normalize);
    }
    let mut slices: Vec<&[f32]> = buffers.iter_mut().map(|buffer| &*buffer.elements::<f32>()).collect();
    slices.push(&[]);
    let RecurrenceOperands { query, key, value, decay, rate, .. } = RecurrenceOperands::of(&slices);
    let (heads, rows, columns) = (shape[1], shape[2], shape[3]);
    let (tokens, decays) = (rate.len() / (shape[0] * heads), decay.len() / rate.len());

    let mut outputs = Buffer::new(DType::F32, value.len())?;
    let each_state = states.elements::<f32>().chunks_mut(rows * columns);
    let each_head = each_state.zip(outputs.elements::<f32>().chunks_mut(tokens * columns));
    share(each_head.enumerate(), |(head, (state, outputs))| {
        for (token, output) in outputs.chunks_mut(columns).enumerate() {
            let at = (head / heads * tokens + token) * heads + head % heads;
            let mut change = value[at * columns..][..columns].to_vec();
            for (i, row) in state.chunks_mut(columns).enumerate() {
                let kept = decay[at * decays + i % decays].exp();
                row.iter_mut().for_each(|x| *x *= kept);
                if op.corrects {
                    add_multiple(&mut change, -key[at * rows + i], row);
                }
            }
            output.fill(0.0);
            for (i, row) in state.chunks_mut(columns).enumerate() {
                add_multiple(row, key[at * rows + i] * rate[at], &change);
                add_multiple(output, query[at * rows + i] * op.scale(), row);
            }
        }
        Ok(())
    })?;
    if op.is_state {
        return Source::from(states.finish()?).cast(dtype);
    }
    let strides = [heads * tokens * columns, columns, tokens * columns, 1].map(|stride| stride as isize);
    Source::view(&outputs.finish()?, 0, &[shape[0], tokens, heads, columns], &strides).cast(dtype)
}

fn normalize(vector: &mut [f32]) {
    let length = vector.iter().map(|x| x * x).sum::<f32>().sqrt();
    vector.iter_mut().for_each(|x| *x = if length == 0.0 { 0.0 } else { *x / length });
}

fn add_multiple(sums: &mut [f32], factor: f32, terms: &[f32]) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += factor * term);
}
