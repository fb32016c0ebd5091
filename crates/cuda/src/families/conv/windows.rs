//! Where a convolution's windows lie in memory, in the terms of `kernels/windows.cuh` and of Hopper's copy engine.

use sardonyx_compiler::{Strided, VECTOR_BYTES, is_stem};
use sardonyx_ir::{Conv, DType, Dim, Graph, Node, Slide};

use crate::codegen::Writer;
use crate::program::{TensorMap, WindowBox};

/// More windows than this are tuned for alike.
const MOST_USUAL: i64 = 1 << 28;

/// The copy engine's longest stride between windows.
const MOST_GATHERED_STRIDE: i64 = 8;

#[derive(Debug, Clone)]
pub(in crate::families) struct Windows {
    pub view: Strided,
    pub dtype: DType,
    /// The input's: `[batch, sizes.., channels]`.
    pub shape: Vec<Dim>,
    pub slides: Vec<Slide>,
    pub groups: Dim,
    pub is_stem: bool,
    /// How many windows there are along each spatial axis.
    pub counts: Vec<Dim>,
}

impl Windows {
    /// The input where it lies if the kernel `reads_singly`, as a stem's does, or finds its vectors there, else in memory of its own.
    pub fn of(graph: &Graph, node: &Node, conv: &Conv, reads_singly: bool) -> Self {
        let (input, rank) = (&graph[node.inputs[0]], conv.slides.len());
        let mut windows = Self {
            view: Strided::of(graph, node.inputs[0]),
            dtype: input.dtype,
            shape: [&input.shape[..=rank], &[graph.sizes.fix(input.columns()).into()]].concat(),
            slides: conv.slides.clone(),
            groups: conv.groups,
            is_stem: is_stem(conv, input.dtype, &graph[node.inputs[1]].shape),
            counts: node.shape[1..=rank].to_vec(),
        };
        let advances = |(&size, &pitch): (&Dim, &Dim)| size == Dim::ONE || graph.sizes.less(0, pitch);
        let has_vectors = || {
            windows.is_aligned(graph, VECTOR_BYTES / input.dtype.bytes(1))
                && windows.shape.iter().zip(&windows.view.strides).all(advances)
        };
        if !reads_singly && !windows.is_stem && !has_vectors() {
            windows.view = Strided::dense(graph, node.inputs[0]);
        }
        windows
    }

    pub fn channels(&self) -> Dim {
        self.shape[self.shape.len() - 1]
    }

    /// The channels of one group.
    pub fn depth(&self) -> Dim {
        self.channels().div_floor(self.groups)
    }

    pub fn channel_pitch(&self) -> Dim {
        self.view.strides[self.shape.len() - 1]
    }

    pub fn taps(&self) -> Dim {
        Slide::all_taps(&self.slides)
    }

    /// The number of windows in the whole batch.
    pub fn count(&self) -> Dim {
        self.shape[0] * Dim::product(&self.counts)
    }

    /// The number of windows that the kernel is tuned for.
    pub fn usual_count(&self, graph: &Graph) -> usize {
        let sizes =
            [&self.shape[..1], &self.counts].concat().into_iter().map(|size| graph.sizes.usual(size).unwrap_or(1));
        sizes.fold(1, |count, size| (count * size.clamp(1, MOST_USUAL)).min(MOST_USUAL)) as usize
    }

    /// Whether every pixel's channels are whole vectors of `lanes`.
    pub fn is_aligned(&self, graph: &Graph, lanes: usize) -> bool {
        let pitches = &self.view.strides[..self.shape.len() - 1];
        let mut distances = [self.channels(), self.view.offset].into_iter().chain(pitches.iter().copied());
        lanes == 1
            || self.channel_pitch() == Dim::ONE && distances.all(|distance| graph.sizes.divisible(distance, lanes))
    }

    /// The distance between windows, if each is one pixel and they are evenly spaced: the rows of a plain matrix.
    pub fn leading(&self) -> Option<Dim> {
        let is_pixel = |slide: &Slide| Slide { stride: 1, dilation: 1, ..*slide } == Slide::plain(Dim::ONE);
        let steps = self.slides.iter().zip(&self.view.strides[1..]).map(|(slide, &pitch)| pitch * slide.stride);
        let axes = [(self.shape[0], self.view.strides[0])].into_iter().chain(self.counts.iter().copied().zip(steps));
        let axes: Vec<(Dim, Dim)> = axes.filter(|&(count, _)| count != Dim::ONE).collect();
        let is_even = axes.windows(2).all(|pair| pair[0].1 == pair[1].0 * pair[1].1);
        (self.groups == Dim::ONE && self.slides.iter().all(is_pixel) && is_even)
            .then(|| axes.last().map_or(self.channels(), |axis| axis.1))
    }

    /// C++ that defines the type `Geometry`, and `windows` of that type.
    pub fn declaration(&self, writer: &mut Writer) -> String {
        writer.include("windows.cuh");
        let absent = 3 - self.slides.len();
        let (mut types, mut values) = (vec!["Axis<1, 1, 1>".to_string(); absent], vec!["{1, 1, 0, 0}".into(); absent]);
        for (axis, Slide { taps, stride, dilation, before, .. }) in self.slides.iter().enumerate() {
            let [size, count, before] = [self.shape[axis + 1], self.counts[axis], *before].map(|size| writer.int(size));
            let pitch = writer.long(self.view.strides[axis + 1]);
            types.push(format!("Axis<{taps}, {stride}, {dilation}>"));
            values.push(format!("{{u32({size}), u32({count}), u32({before}), {pitch}}}"));
        }
        values.push(writer.long(self.view.strides[0]));
        format!("using Geometry = Windows<{}>;\nconst Geometry windows{{{}}};\n", types.join(", "), values.join(", "))
    }

    /// The windows' origins as the copy engine takes them, if they are within its limits.
    pub fn gathered(&self, graph: &Graph) -> Option<Vec<WindowBox>> {
        let bits = [16, 8, 5][self.slides.len() - 1];
        let fits = |size: Dim| graph.sizes.less(size, 1 << (bits - 1));
        let axis = |slide: &Slide| {
            let origins =
                WindowBox { first: -slide.before, last: slide.after - slide.span() + 1, stride: slide.stride };
            (slide.stride <= MOST_GATHERED_STRIDE && [slide.before, slide.after, slide.span()].into_iter().all(fits))
                .then_some(origins)
        };
        self.slides.iter().rev().map(axis).collect()
    }

    /// Turns the map of a matrix's tiles into that of as many windows.
    pub fn tensor_map(&self, graph: &Graph, matrix: TensorMap) -> TensorMap {
        let pitch = |&pitch: &Dim| if pitch == Dim::ZERO { VECTOR_BYTES.into() } else { pitch * self.dtype.bytes(1) };
        TensorMap {
            sizes: self.shape.iter().rev().copied().collect(),
            strides: self.view.strides.iter().rev().skip(1).map(pitch).collect(),
            windows: self.gathered(graph).unwrap_or_default(),
            ..matrix
        }
    }
}
