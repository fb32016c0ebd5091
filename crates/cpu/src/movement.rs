//! Concatenation, gathering, scattering and compaction.

use sardonyx_ir::{Binary, DType, Origin, Result, Tensor, ensure};

use crate::arithmetic::Number;
use crate::array::{Array, Layout};
use crate::block::{with_values, working_type};
use crate::buffer::{BLOCK, Buffer, GRAIN};
use crate::source::{Source, dense_strides};

/// The places in some data that a gather's or scatter's indices name.
#[derive(Clone)]
pub(crate) struct Indexed {
    pub indices: Source,
    /// Where each index's element would lie if the index were 0.
    bases: Layout,
    size: i64,
    stride: isize,
    origin: Origin,
}

/// The operands that say which elements a gather reads or a scatter writes.
pub(crate) struct Indexing<'a> {
    pub data_shape: &'a [usize],
    pub indices: Source,
    pub indices_shape: &'a [usize],
    pub axis: usize,
    pub origin: &'a Origin,
}

impl Indexing<'_> {
    fn over(self, offset: isize, mut strides: Vec<isize>) -> Result<Indexed> {
        let (size, stride) = (self.data_shape[self.axis] as i64, std::mem::take(&mut strides[self.axis]));
        let bases = Layout::new(offset, self.indices_shape, &strides);
        Ok(Indexed { indices: self.indices.readable()?, bases, size, stride, origin: self.origin.clone() })
    }
}

impl Indexed {
    /// The places that `count` indices from `start` name.
    pub fn places(&self, start: usize, count: usize) -> Result<Vec<isize>> {
        let (mut places, size, origin) = (self.bases.places(start, count), self.size, &self.origin);
        for (place, index) in places.iter_mut().zip(self.indices.read(start, count)?.into_integers()) {
            let inside = (-size..size).contains(&index);
            ensure!(inside, Input, "{origin}: index {index} is out of range for an axis of size {size}");
            *place += (if index < 0 { index + size } else { index }) as isize * self.stride;
        }
        Ok(places)
    }
}

pub(crate) fn gather(data: Source, indexing: Indexing) -> Result<Source> {
    let (data, strides) = data.into_strided(indexing.data_shape)?;
    let indexed = indexing.over(data.layout.offset, strides)?;
    Ok(Source::gathered(data, indexed))
}

pub(crate) fn scatter(data: Source, indexing: Indexing, updates: &Source, combine: Option<Binary>) -> Result<Source> {
    let (dtype, strides) = (data.dtype, dense_strides(indexing.data_shape));
    let indexed = indexing.over(0, strides)?;
    let mut result = data.cast(working_type(dtype))?.to_buffer()?;
    for start in (0..updates.count).step_by(BLOCK) {
        let count = BLOCK.min(updates.count - start);
        let places = indexed.places(start, count)?;
        with_values!(updates.read(start, count)?, values => update(result.elements(), &places, &values, combine, dtype));
    }
    Source::from(result.finish()?).cast(dtype)
}

fn update<T: Number>(data: &mut [T], places: &[isize], updates: &[T], combine: Option<Binary>, dtype: DType) {
    for (&place, &update) in places.iter().zip(updates) {
        let element = &mut data[place as usize];
        match combine {
            Some(op) => T::binary(op, dtype, std::slice::from_mut(element), &[update]),
            None => *element = update,
        }
    }
}

/// Joins `parts`, each of which is cut into the same number of `rows`, row by row.
pub(crate) fn concat(parts: Vec<Source>, rows: usize) -> Result<Source> {
    let dtype = parts[0].dtype;
    let unpacked = if dtype.bits() < 8 { DType::I8 } else { dtype };
    let mut starts = vec![0];
    for part in &parts {
        starts.push(starts[starts.len() - 1] + part.count / rows);
    }
    let columns = starts[parts.len()];
    let stored = |part: Source| part.cast(unpacked)?.readable()?.into_array();
    let parts = parts.into_iter().map(stored).collect::<Result<Vec<Array>>>()?;
    let joined = Buffer::filled(unpacked, rows * columns, GRAIN, 1, &|start, count, bytes| {
        let mut done = 0;
        while done < count {
            let (row, column) = ((start + done) / columns, (start + done) % columns);
            let part = starts.partition_point(|&first| first <= column) - 1;
            let (first, end) = (starts[part], starts[part + 1]);
            let run = (end - column).min(count - done);
            let target = &mut bytes[unpacked.bytes(done)..unpacked.bytes(done + run)];
            parts[part].copy(row * (end - first) + column - first, target);
            done += run;
        }
        Ok(())
    })?;
    Source::from(joined.finish()?).cast(dtype)
}

/// The coordinates of the first `count` bits that are set in `words`, the mask of a tensor of `shape`.
pub(crate) fn compact(words: &Tensor, shape: &[usize], count: usize) -> Result<Tensor> {
    let mut result = Buffer::new(DType::I64, shape.len() * count)?;
    let coordinates = result.elements::<i64>();
    let bytes = words.bytes().iter().enumerate().filter(|&(_, &byte)| byte != 0);
    let positions =
        bytes.flat_map(|(i, byte)| (0..8).filter(move |bit| byte >> bit & 1 == 1).map(move |bit| 8 * i + bit));
    for (found, mut position) in positions.take(count).enumerate() {
        for (axis, size) in shape.iter().enumerate().rev() {
            coordinates[axis * count + found] = (position % size) as i64;
            position /= size;
        }
    }
    result.finish()
}
