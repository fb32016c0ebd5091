//! A program's sizes, grids and arguments in the form that is quickest to work out. A new shape finds them outside the
//! processor's caches, so they lie close together.

use std::ops::Range;

use rustc_hash::FxHashMap;
use sardonyx_driver::{TensorMap, Tiling, Window};
use sardonyx_ir::{Dim, Line, Worksheet, WorksheetBuilder};

use super::symbols;
use crate::program::{self, Argument, Pointer, Program};

pub(super) struct Recipes {
    pub worksheet: Worksheet,
    /// The size of each buffer.
    pub bytes: Vec<Line>,
    /// For each launch that is a kernel's.
    pub kernels: Vec<Option<Recipe>>,
    pub fields: Vec<Field>,
    pub tilings: Vec<Tiling<Line>>,
}

pub(super) struct Recipe {
    pub grid: [Line; 3],
    /// In [`Recipes::fields`]. Those that depend on sizes come first, and end at `sized_end`.
    pub fields: Range<usize>,
    pub sized_end: usize,
}

/// An argument, and the position of its first word among the kernel's.
pub(super) struct Field {
    pub word: u32,
    pub content: Content,
}

/// As [`Argument`], with the number of a tensor map's tiling in [`Recipes::tilings`].
#[derive(Clone, Copy)]
pub(super) enum Content {
    Pointer(Address),
    I32(Line),
    I64(Line),
    Fault,
    TensorMap(Address, u32),
}

#[derive(Clone, Copy)]
pub(super) struct Address {
    pub buffer: u32,
    pub offset: Line,
}

/// The words that each of a kernel's arguments takes.
pub(super) fn lengths(kernel: &program::Kernel) -> impl Iterator<Item = usize> + Clone {
    kernel.arguments.iter().map(|argument| if let Argument::TensorMap(_) = argument { TensorMap::WORDS } else { 1 })
}

impl Recipes {
    pub fn new(program: &Program) -> Self {
        let mut writer = RecipeWriter::default();
        let bytes = program.buffers.iter().map(|buffer| writer.worksheet.dim(buffer.bytes)).collect();
        let kernels = program.launches.iter().map(|launch| Some(writer.recipe(launch.work.as_kernel()?))).collect();
        Self { worksheet: writer.worksheet.finish(), bytes, kernels, fields: writer.fields, tilings: writer.tilings }
    }
}

#[derive(Default)]
struct RecipeWriter {
    worksheet: WorksheetBuilder,
    fields: Vec<Field>,
    tilings: Vec<Tiling<Line>>,
    known_tilings: FxHashMap<Tiling<Line>, u32>,
}

impl RecipeWriter {
    fn recipe(&mut self, kernel: &program::Kernel) -> Recipe {
        let (start, mut word, mut fixed) = (self.fields.len(), 0, Vec::new());
        for (argument, length) in kernel.arguments.iter().zip(lengths(kernel)) {
            let field = Field { word, content: self.content(argument) };
            if symbols::of_argument(argument) == 0 { &mut fixed } else { &mut self.fields }.push(field);
            word += length as u32;
        }
        let sized_end = self.fields.len();
        self.fields.extend(fixed);
        Recipe { grid: kernel.grid.map(|size| self.worksheet.dim(size)), fields: start..self.fields.len(), sized_end }
    }

    fn content(&mut self, argument: &Argument) -> Content {
        match argument {
            Argument::Pointer(pointer) => Content::Pointer(self.address(*pointer)),
            Argument::I32(dim) => Content::I32(self.worksheet.dim(*dim)),
            Argument::I64(dim) => Content::I64(self.worksheet.dim(*dim)),
            Argument::Fault => Content::Fault,
            Argument::TensorMap(map) => Content::TensorMap(self.address(map.pointer), self.tiling(map)),
        }
    }

    fn address(&mut self, Pointer { buffer, offset }: Pointer) -> Address {
        Address { buffer: buffer as u32, offset: self.worksheet.dim(offset) }
    }

    fn tiling(&mut self, map: &program::TensorMap) -> u32 {
        let mut formula = |dim: &Dim| self.worksheet.dim(*dim);
        let tiling = Tiling {
            element_bytes: map.dtype.bytes(1),
            tf32: map.tf32,
            sizes: map.sizes.iter().map(&mut formula).collect(),
            strides: map.strides.iter().map(&mut formula).collect(),
            tile: map.tile[..].into(),
            swizzle_bytes: map.swizzle_bytes,
            windows: (map.windows.iter())
                .map(|axis| Window {
                    lower: formula(&axis.first),
                    upper: formula(&axis.last),
                    stride: axis.stride as u32,
                })
                .collect(),
        };
        *self.known_tilings.entry(tiling).or_insert_with_key(|tiling| {
            self.tilings.push(tiling.clone());
            self.tilings.len() as u32 - 1
        })
    }
}
