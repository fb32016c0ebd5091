//! Makes a program ready to run: compiles its kernels while its weights are uploaded.

use std::cmp::Reverse;
use std::sync::{Arc, LazyLock, Weak};

use rustc_hash::{FxHashMap, FxHashSet};
use sardonyx_driver::{self as driver, Kernel, KernelCache, Source};
use sardonyx_ir::{Constant, Result};

use super::layout::{ALIGNMENT, Uses};
use super::link::Link;
use super::pool::{Block, Lifetime};
use super::{Gpu, failed, in_parallel};
use crate::program::{self, Program, Role, Work};

/// A program that can run, from any number of threads at once.
pub struct Executable {
    pub(super) gpu: Gpu,
    pub(super) loaded: Arc<Loaded>,
    /// Kept loaded for the programs that are expected to follow.
    _foreseen: Arc<[Arc<Kernel>]>,
}

/// Gives the programs that may follow those being compiled.
pub type Foresee<'a> = &'a (dyn Fn() -> Vec<Program> + Sync);

/// The block that holds a weight, and its address.
type Weight = (Arc<Block>, u64);

/// What the instances of a program share.
pub(super) struct Loaded {
    pub program: Program,
    pub uses: Uses,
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

enum Task<'a> {
    UploadWeights(&'a Program),
    LoadBlas,
    Foresee,
    Compile(&'a program::Kernel),
}

enum Done {
    Weights(Vec<Option<Weight>>),
    Blas,
    Foreseen(Arc<[Arc<Kernel>]>),
    Kernel(Arc<str>, Arc<Kernel>),
}

impl Gpu {
    /// Kernels and weights that an earlier program of this session still holds are shared with it.
    pub fn compile(&self, program: Program) -> Result<Executable> {
        Ok(self.compile_all(vec![program], &Vec::new)?.remove(0))
    }

    /// As [`Self::compile`], with the kernels of all programs compiled side by side, each once. Meanwhile `foresee`
    /// gives programs that may follow, whose kernels are compiled too.
    pub fn compile_all(&self, programs: Vec<Program>, foresee: Foresee) -> Result<Vec<Executable>> {
        let mut launches = programs.iter().flat_map(|program| &program.launches);
        let mut tasks: Vec<Task> = programs.iter().map(Task::UploadWeights).collect();
        if launches.any(|launch| matches!(launch.work, Work::Blas(_))) {
            tasks.push(Task::LoadBlas);
        }
        tasks.push(Task::Foresee);
        let (waiting, mut sources) = (tasks.len(), FxHashSet::default());
        tasks.extend(new_kernels(&programs, &mut sources).into_iter().map(Task::Compile));

        let threads = waiting + processors();
        let outcomes = in_parallel(&tasks, threads, |task| {
            let _entered = self.0.context.enter().map_err(failed)?;
            Ok(match *task {
                Task::UploadWeights(program) => Done::Weights(self.weights(program)?),
                Task::LoadBlas => self.0.context.load_blas().map(|()| Done::Blas).map_err(failed)?,
                Task::Foresee => Done::Foreseen(self.foreseen_kernels(&foresee(), sources.clone())),
                Task::Compile(kernel) => {
                    Done::Kernel(kernel.source.clone(), self.kernel(&kernel.name, &kernel.source).map_err(failed)?)
                }
            })
        });
        let (mut weights, mut compiled, mut foreseen) = (Vec::new(), FxHashMap::default(), Arc::default());
        for done in outcomes.into_iter().collect::<Result<Vec<_>>>()? {
            match done {
                Done::Weights(all) => weights.push(all),
                Done::Blas => {}
                Done::Foreseen(kernels) => foreseen = kernels,
                Done::Kernel(source, kernel) => drop(compiled.insert(source, kernel)),
            }
        }
        let finish = |(program, weights): (Program, _)| {
            let kernel = |launch: &program::Launch| Some(compiled[&launch.work.as_kernel()?.source].clone());
            let (kernels, uses) = (program.launches.iter().map(kernel).collect(), Uses::new(&program));
            let loaded =
                Arc::new(Loaded { program, uses, kernels, weights, has_memory_limit: self.0.has_memory_limit });
            Executable { gpu: self.clone(), loaded, _foreseen: foreseen.clone() }
        };
        Ok(programs.into_iter().zip(weights).map(finish).collect())
    }

    /// A failure is left for the program that turns out to need the kernel.
    fn foreseen_kernels(&self, programs: &[Program], mut known: FxHashSet<Arc<str>>) -> Arc<[Arc<Kernel>]> {
        let compile = |kernel: &&program::Kernel| {
            self.0.context.enter().and_then(|_entered| self.kernel(&kernel.name, &kernel.source))
        };
        in_parallel(&new_kernels(programs, &mut known), processors(), compile).into_iter().flatten().collect()
    }

    /// The kernel with which a scout's graphs start.
    pub(super) fn amending_kernel(&self) -> driver::Result<Arc<Kernel>> {
        if let Some(kernel) = self.0.amend.get() {
            return Ok(kernel.clone());
        }
        let kernel = self.kernel("amend", &"#include \"amend.cuh\"\n".into())?;
        Ok(self.0.amend.get_or_init(|| kernel).clone())
    }

    fn kernel(&self, entry: &str, text: &Arc<str>) -> driver::Result<Arc<Kernel>> {
        static CACHE: LazyLock<KernelCache> = LazyLock::new(KernelCache::from_environment);
        if let Some(loaded) = self.0.kernels.lock().get(text).and_then(Weak::upgrade) {
            return Ok(loaded);
        }
        let source = Source { entry, text, headers: crate::HEADERS };
        let cubin = CACHE.cubin(source, self.properties().capability)?;
        // SAFETY: the cache has checked that the image is whole.
        let loaded = Arc::new(unsafe { Kernel::load(self.0.context, &cubin, entry) }?);
        self.0.kernels.lock().insert(text.clone(), Arc::downgrade(&loaded));
        Ok(loaded)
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

/// One kernel for each source that is not yet `known`. Tuned kernels include the most and take the longest to compile,
/// so they come first.
fn new_kernels<'a>(programs: &'a [Program], known: &mut FxHashSet<Arc<str>>) -> Vec<&'a program::Kernel> {
    let all = programs.iter().flat_map(Program::kernels);
    let mut kernels: Vec<_> = all.filter(|kernel| known.insert(kernel.source.clone())).collect();
    kernels.sort_by_key(|kernel| Reverse(kernel.source.matches("#include").count()));
    kernels
}

fn processors() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

fn as_weight(role: &Role) -> Option<&Constant> {
    if let Role::Weight(constant) = role { Some(constant) } else { None }
}
