//! Stored elements seen through strides, and the copies that put them in row-major order.

use std::array::from_fn;

use sardonyx_ir::{DType, Result, Tensor};

use crate::block::Block;
use crate::buffer::{BLOCK, Buffer, GRAIN};

/// The side of the squares in which a transposition is copied.
const TILE: usize = 32;

/// One axis of a view.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Axis {
    pub size: usize,
    pub stride: isize,
}

/// Where the elements of a view lie, in row-major order. Axes that run on into each other are merged, and there is at
/// least one.
#[derive(Debug, Clone)]
pub(crate) struct Layout {
    pub offset: isize,
    pub axes: Vec<Axis>,
}

impl Layout {
    pub fn new(offset: isize, shape: &[usize], strides: &[isize]) -> Self {
        let mut axes: Vec<Axis> = Vec::new();
        for (&size, &stride) in shape.iter().zip(strides).filter(|&(&size, _)| size != 1) {
            match axes.last_mut() {
                Some(outer) if outer.stride == stride * size as isize => {
                    *outer = Axis { size: outer.size * size, stride }
                }
                _ => axes.push(Axis { size, stride }),
            }
        }
        if axes.is_empty() || shape.contains(&0) {
            axes = vec![Axis { size: shape.iter().product(), stride: 1 }];
        }
        Self { offset, axes }
    }

    pub fn count(&self) -> usize {
        self.axes.iter().map(|axis| axis.size).product()
    }

    fn inner(&self) -> Axis {
        self.axes[self.axes.len() - 1]
    }

    /// Where the element at a row-major position lies.
    pub fn locate(&self, mut position: usize) -> isize {
        let mut place = self.offset;
        for axis in self.axes[1..].iter().rev() {
            place += (position % axis.size) as isize * axis.stride;
            position /= axis.size;
        }
        place + position as isize * self.axes[0].stride
    }

    /// Where each of `count` elements from `start` lies.
    pub fn places(&self, start: usize, count: usize) -> Vec<isize> {
        let mut places = Vec::with_capacity(count);
        self.runs(start, count, &mut |first, run| {
            places.extend((0..run.size).map(|i| first + i as isize * run.stride))
        });
        places
    }

    /// Visits `count` elements from `start` as runs along the last axis, each with the place of its first element.
    fn runs(&self, start: usize, count: usize, visit: &mut dyn FnMut(isize, Axis)) {
        let (inner, mut position) = (self.inner(), start);
        while position < start + count {
            let size = (inner.size - position % inner.size).min(start + count - position);
            visit(self.locate(position), Axis { size, ..inner });
            position += size;
        }
    }

    /// The lowest place that the view reads, and how many lie from there to the highest.
    pub fn span(&self) -> (isize, usize) {
        let reach = |axis: &Axis| (axis.size as isize - 1) * axis.stride;
        let lowest = self.offset + self.axes.iter().map(|axis| reach(axis).min(0)).sum::<isize>();
        (lowest, 1 + self.axes.iter().map(|axis| reach(axis).unsigned_abs()).sum::<usize>())
    }

    /// The strides that give the same elements the `shape`, if there are any.
    pub fn strides_for(&self, shape: &[usize]) -> Option<Vec<isize>> {
        let mut axes = self.axes.iter().rev().copied();
        let mut rest = axes.next()?;
        let mut strides = vec![0; shape.len()];
        for (stride, &size) in strides.iter_mut().zip(shape).rev().filter(|&(_, &size)| size > 1) {
            if rest.size == 1 {
                rest = axes.next()?;
            }
            if rest.size % size != 0 {
                return None;
            }
            *stride = rest.stride;
            rest = Axis { size: rest.size / size, stride: rest.stride * size as isize };
        }
        Some(strides)
    }
}

/// A view of stored elements. It has no shape of its own: any shape that [`Layout::strides_for`] accepts will do.
#[derive(Clone)]
pub(crate) struct Array {
    pub data: Tensor,
    pub layout: Layout,
}

impl From<Tensor> for Array {
    fn from(data: Tensor) -> Self {
        Self { layout: Layout::new(0, &[data.count()], &[1]), data }
    }
}

/// Calls a function that is generic over the bytes of an element.
macro_rules! by_width {
    ($dtype:expr, $function:ident $arguments:tt) => {
        match $dtype.bits() {
            64 => $function::<8> $arguments,
            32 => $function::<4> $arguments,
            16 => $function::<2> $arguments,
            _ => $function::<1> $arguments,
        }
    };
}

impl Array {
    pub fn dtype(&self) -> DType {
        self.data.dtype()
    }

    /// Whether the view is all of its data, in order.
    pub fn is_whole(&self) -> bool {
        matches!(self.layout.axes[..], [Axis { size, stride: 1 }] if size == self.data.count())
    }

    /// Whether reading in row-major order would miss the cache at every element, while a copy costs no more memory than
    /// the data does.
    pub fn is_large_transposition(&self) -> bool {
        let crosses =
            matches!(self.layout.axes[..], [.., Axis { stride: 1, .. }, inner] if inner.stride >= TILE as isize);
        crosses && self.dtype().bits() >= 8 && (GRAIN..=self.data.count()).contains(&self.layout.count())
    }

    /// The `count` elements from the row-major position `start`.
    pub fn read(&self, start: usize, count: usize) -> Block {
        let (dtype, inner) = (self.dtype(), self.layout.inner());
        if dtype.bits() < 8 {
            return self.read_at(&self.layout.places(start, count));
        }
        if inner.stride == 1 && start % inner.size + count <= inner.size {
            let first = dtype.bytes(self.layout.locate(start) as usize);
            return Block::decode(dtype, &self.data.bytes()[first..][..dtype.bytes(count)]);
        }
        if dtype == DType::F32 {
            let mut values = vec![0.0; count];
            self.copy(start, bytemuck::cast_slice_mut(&mut values));
            return Block::Single(values);
        }
        let mut bytes = vec![0; dtype.bytes(count)];
        self.copy(start, &mut bytes);
        Block::decode(dtype, &bytes)
    }

    /// The elements at these places of the data.
    pub fn read_at(&self, places: &[isize]) -> Block {
        let (dtype, data) = (self.dtype(), self.data.bytes());
        let bytes = match dtype.bits() {
            bits @ ..8 => places.iter().map(|&i| data[i as usize * bits / 8] >> (i as usize * bits % 8)).collect(),
            _ => by_width!(dtype, pick(data, places)),
        };
        Block::decode(dtype, &bytes)
    }

    /// Fills `target` with the elements from the row-major position `start`, which take at least a byte each.
    pub fn copy(&self, start: usize, target: &mut [u8]) {
        by_width!(self.dtype(), copy_runs(self.data.bytes(), &self.layout, start, target));
    }

    /// A row-major copy of elements that take at least a byte each.
    pub fn to_buffer(&self) -> Result<Buffer> {
        let (dtype, inner) = (self.dtype(), self.layout.inner());
        let tiled = inner.stride.unsigned_abs() > 1 && inner.size >= TILE && self.layout.axes.len() > 1;
        let piece = if tiled { inner.size * TILE } else { BLOCK };
        Buffer::filled(dtype, self.layout.count(), piece, 1, &|start, _, target| {
            if tiled {
                by_width!(dtype, copy_tiles(self.data.bytes(), &self.layout, start, target));
            } else {
                self.copy(start, target);
            }
            Ok(())
        })
    }
}

fn pick<const N: usize>(data: &[u8], places: &[isize]) -> Vec<u8> {
    let data = data.as_chunks::<N>().0;
    places.iter().map(|&place| data[place as usize]).collect::<Vec<_>>().into_flattened()
}

fn copy_run<T: Copy>(data: &[T], first: isize, stride: isize, target: &mut [T]) {
    match stride {
        0 => target.fill(data[first as usize]),
        1 => target.copy_from_slice(&data[first as usize..][..target.len()]),
        _ => target.iter_mut().enumerate().for_each(|(i, x)| *x = data[(first + i as isize * stride) as usize]),
    }
}

fn copy_runs<const N: usize>(data: &[u8], layout: &Layout, start: usize, target: &mut [u8]) {
    let (data, target, mut done) = (data.as_chunks::<N>().0, target.as_chunks_mut().0, 0);
    layout.runs(start, target.len(), &mut |first, run| {
        copy_run(data, first, run.stride, &mut target[done..][..run.size]);
        done += run.size;
    });
}

/// Copies whole rows a few columns at a time, so that the rows share the cache lines that they read.
fn copy_tiles<const N: usize>(data: &[u8], layout: &Layout, start: usize, target: &mut [u8]) {
    let (data, target, inner) = (data.as_chunks::<N>().0, target.as_chunks_mut().0, layout.inner());
    let firsts: Vec<isize> = (start..start + target.len()).step_by(inner.size).map(|row| layout.locate(row)).collect();
    let rows_are_neighbours = firsts.len() == TILE && firsts.windows(2).all(|pair| pair[1] == pair[0] + 1);
    for column in (0..inner.size).step_by(TILE) {
        if rows_are_neighbours && column + TILE <= inner.size {
            // Lines that lie a power of two apart would push each other out of the cache, so each is read once.
            let place = |i: usize| (firsts[0] + (column + i) as isize * inner.stride) as usize;
            let square: [[[u8; N]; TILE]; TILE] = from_fn(|i| data[place(i)..][..TILE].as_chunks().0[0]);
            for (row, i) in target.chunks_mut(inner.size).zip(0..TILE) {
                row[column..][..TILE].iter_mut().zip(&square).for_each(|(element, line)| *element = line[i]);
            }
            continue;
        }
        for (row, first) in target.chunks_mut(inner.size).zip(&firsts) {
            let tile = &mut row[column..inner.size.min(column + TILE)];
            copy_run(data, first + column as isize * inner.stride, inner.stride, tile);
        }
    }
}
