//! Makes a program ready to run: compiles its kernels while its weights are uploaded.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use sardonyx_driver::Kernel;
use sardonyx_ir::{Constant, Result};

use super::kernels::distinct_sources;
use super::layout::{ALIGNMENT, Uses};
use super::link::Link;
use super::pool::{Block, Lifetime};
use super::recipes::Recipes;
use super::{Gpu, failed, join};
use crate::program::{Launch, Program, Role, Work};

/// A program that can run, from any number of threads at once.
pub struct Executable {
    pub(super) gpu: Gpu,
    pub(super) loaded: Arc<Loaded>,
    /// Kept loaded for the programs that are expected to follow.
    _foreseen: Vec<Arc<Kernel>>,
}

/// Gives the programs that may follow those being compiled.
pub type Foresee<'a> = &'a (dyn Fn() -> Vec<Program> + Sync);

/// The block that holds a weight, and its address.
type Weight = (Arc<Block>, u64);

/// What the instances of a program share.
pub(super) struct Loaded {
    pub program: Program,
    pub uses: Uses,
    pub recipes: Recipes,
    /// For each launch that is a kernel's.
    pub kernels: Vec<Option<Arc<Kernel>>>,
    /// For each buffer that is a weight.
    pub weights: Vec<Option<Weight>>,
    pub has_memory_limit: bool,
}

impl Loaded {
    /// Whether the launch at this position is one of our kernels, and not a library's call.
    pub fn is_kernel(&self, position: usize) -> bool {
        self.kernels[position].is_some()
    }
}

impl Gpu {
    /// Kernels and weights that an earlier program of this session still holds are shared with it.
    pub fn compile(&self, program: Program) -> Result<Executable> {
        Ok(self.compile_all(vec![program], &Vec::new)?.remove(0))
    }

    /// As [`Self::compile`], with the kernels of all programs compiled side by side, each once. If that takes NVRTC,
    /// `foresee` is asked for programs that may follow, whose kernels are compiled too.
    pub fn compile_all(&self, programs: Vec<Program>, foresee: Foresee) -> Result<Vec<Executable>> {
        let sources = distinct_sources(&programs, &[]);
        tracing::debug!(programs = programs.len(), kernels = sources.len(), "loading programs");
        let upload = || {
            let _entered = self.0.context.enter().map_err(failed)?;
            let weights = programs.iter().map(|program| self.weights(program)).collect::<Result<Vec<_>>>();
            tracing::debug!("uploaded weights");
            weights
        };
        let load_blas = || {
            let mut launches = programs.iter().flat_map(|program| &program.launches);
            if !launches.any(|launch| matches!(launch.work, Work::Blas(_))) {
                return Ok(());
            }
            self.0.context.enter().and_then(|_entered| self.0.context.load_blas())
        };
        let (compiled, (weights, blas)) = join(|| self.kernels(&sources, foresee), || join(upload, load_blas));
        let (weights, (compiled, foreseen)) = (weights?, blas.and(compiled).map_err(failed)?);
        let kernels_of = |program: &Program| {
            let kernel = |launch: &Launch| launch.work.as_kernel().map(|kernel| compiled[&*kernel.source].clone());
            program.launches.iter().map(|launch| kernel(launch).transpose().map_err(failed)).collect()
        };
        let kernels: Vec<_> = programs.iter().map(kernels_of).collect::<Result<_>>()?;
        let finish = |((program, weights), kernels): ((Program, _), _)| {
            let (uses, has_memory_limit) = (Uses::new(&program), self.0.has_memory_limit);
            let loaded =
                Arc::new(Loaded { recipes: Recipes::new(&program), program, uses, kernels, weights, has_memory_limit });
            Executable { gpu: self.clone(), loaded, _foreseen: foreseen.clone() }
        };
        Ok(programs.into_iter().zip(weights).zip(kernels).map(finish).collect())
    }

    fn weights(&self, program: &Program) -> Result<Vec<Option<Weight>>> {
        // Held throughout, so that programs compiled at the same time upload one copy.
        let mut known = self.0.weights.lock();
        let constants = || program.buffers.iter().map(|buffer| as_weight(&buffer.role));
        let (mut found, mut seen, mut missing) = (FxHashMap::default(), FxHashSet::default(), Vec::new());
        for constant in constants().flatten().filter(|&constant| seen.insert(constant)) {
            match known.get(constant).and_then(|(block, address)| Some((block.upgrade()?, *address))) {
                Some(place) => drop(found.insert(constant, place)),
                None => missing.push(constant),
            }
        }
        // One block saves the driver's calls and its rounding of each to 2 MiB.
        let room = |constant: &Constant| constant.bytes().len().next_multiple_of(ALIGNMENT);
        let mut copies = Vec::new();
        for group in missing.chunks(if self.0.isolated { 1 } else { usize::MAX }) {
            let bytes = if let [one] = group { one.bytes().len() } else { group.iter().copied().map(room).sum() };
            let block = Arc::new(self.allocate(bytes, Lifetime::Long).map_err(|error| error.at("the weights"))?);
            let mut address = block.address();
            for &constant in group {
                copies.push((address, constant.bytes()));
                found.insert(constant, (block.clone(), address));
                address += room(constant) as u64;
            }
        }
        if !copies.is_empty() {
            // SAFETY: `found` keeps the blocks, and the link waits for the copies.
            Link::borrow(self.0.context, |link| unsafe { link.upload(&copies) })?;
        }
        for constant in missing {
            let (block, address) = &found[constant];
            known.insert(constant.clone(), (Arc::downgrade(block), *address));
        }
        Ok(constants().map(|constant| constant.map(|constant| found[constant].clone())).collect())
    }
}

impl Executable {
    pub fn program(&self) -> &Program {
        &self.loaded.program
    }
}

impl Drop for Executable {
    fn drop(&mut self) {
        let shared = &self.gpu.0;
        shared.idle_lanes.lock().iter_mut().for_each(|lane| lane.repertoire.forget(&self.loaded));
        // What this program alone holds is only forgotten at the next drop, which bounds what lingers.
        shared.kernels.lock().retain(|_, kernel| kernel.strong_count() > 0);
        if let Some(mut weights) = shared.weights.try_lock() {
            weights.retain(|_, (block, _)| block.strong_count() > 0);
        }
    }
}

fn as_weight(role: &Role) -> Option<&Constant> {
    if let Role::Weight(constant) = role { Some(constant) } else { None }
}
