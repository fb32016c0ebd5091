//! Reductions and sorts along the last axis, and running totals.

use sardonyx_ir::{Binary, DType, Result, Scan};

use crate::arithmetic::{Number, order_flip, reduce_rows};
use crate::block::{Block, with_values, working_type};
use crate::buffer::{BLOCK, Buffer};
use crate::memory::zeros;
use crate::source::Source;

/// Combines each row of `columns` elements. A row longer than a block is reduced to one element a block, and those again.
pub(crate) fn reduce(op: Binary, source: Source, columns: usize) -> Result<Source> {
    let (source, pieces) = (source.readable()?, columns.div_ceil(BLOCK));
    let (dtype, rows) = (source.dtype, source.count / columns);
    let working = working_type(dtype);
    let partial =
        Buffer::filled(working, rows * pieces, (BLOCK / columns).max(1), columns.min(BLOCK), &|at, count, bytes| {
            let (row, column) = (at / pieces, at % pieces * BLOCK);
            let length = BLOCK.min(columns - column);
            let mut block = source.read(row * columns + column, count * length)?;
            with_values!(&mut block, values => reduce_rows(op, dtype, values, length));
            block.encode(working, bytes);
            Ok(())
        })?;
    let partial = Source::from(partial.finish()?);
    if pieces > 1 { reduce(op, partial, pieces)? } else { partial }.cast(dtype)
}

/// Running sums or products along the first of `axes`, which are the source's last. Floats are accumulated in float64.
pub(crate) fn scan(scan: Scan, source: Source, axes: &[usize]) -> Result<Source> {
    fn accumulate<T: Number>(scan: Scan, dtype: DType, values: &mut [T], axes: &[usize], identity: T) {
        let (length, inner) = (axes[0], axes[1..].iter().product::<usize>());
        let orient = |plane: &mut [T]| scan.is_backward.then(|| plane.reverse());
        for plane in values.chunks_mut(length * inner) {
            orient(plane);
            if scan.is_exclusive {
                plane.rotate_right(inner);
                plane[..inner].fill(identity);
            }
            for step in 1..length {
                let (before, own) = plane[(step - 1) * inner..][..2 * inner].split_at_mut(inner);
                T::binary(scan.op, dtype, own, before);
            }
            orient(plane);
        }
    }
    let (dtype, identity) = (source.dtype, scan.op.identity());
    let mut totals = source.cast(if dtype.is_float() { DType::F64 } else { DType::I64 })?.to_buffer()?;
    if dtype.is_float() {
        accumulate(scan, dtype, totals.elements(), axes, identity);
    } else {
        accumulate(scan, dtype, totals.elements(), axes, identity as i64);
    }
    Source::from(totals.finish()?).cast(dtype)
}

/// The first `kept` of the positions that put each row in order.
pub(crate) fn sort(source: Source, columns: usize, kept: usize, descending: bool) -> Result<Source> {
    let source = source.readable()?;
    let positions =
        Buffer::filled(DType::I64, source.count / columns * kept, kept, 16 * columns / kept, &|at, _, bytes| {
            let (start, mut entries) = (at / kept * columns, zeros::<[i64; 2]>(columns)?);
            for (block, entries) in entries.chunks_mut(BLOCK).enumerate() {
                let keys = sort_keys(source.read(start + block * BLOCK, entries.len())?, source.dtype);
                for (i, (entry, key)) in entries.iter_mut().zip(keys).enumerate() {
                    *entry = [if descending { !key } else { key }, (block * BLOCK + i) as i64];
                }
            }
            entries.select_nth_unstable(kept - 1).0.sort_unstable();
            bytes.as_chunks_mut().0.iter_mut().zip(entries).for_each(|(element, [_, i])| *element = i.to_le_bytes());
            Ok(())
        })?;
    Ok(positions.finish()?.into())
}

/// Integers in the order of the elements. The two zeros are equal, and every NaN is the greatest value.
fn sort_keys(block: Block, dtype: DType) -> Vec<i64> {
    let key = |x: f64| match x.abs().to_bits() as i64 {
        _ if x.is_nan() => i64::MAX,
        magnitude if x < 0.0 => -magnitude,
        magnitude => magnitude,
    };
    match block {
        Block::Integer(values) => values.into_iter().map(|x| x ^ order_flip(dtype)).collect(),
        floats => floats.into_doubles(dtype).into_iter().map(key).collect(),
    }
}
