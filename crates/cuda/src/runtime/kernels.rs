//! Gets a session's kernels: from those that it has loaded, from the cache on disk, or from NVRTC.

use std::sync::{Arc, LazyLock, Weak};

use rustc_hash::{FxHashMap, FxHashSet};
use sardonyx_driver::{self as driver, Compiler, Cubin, Kernel, KernelCache, Module, Source};

use super::{Foresee, Gpu, in_parallel};
use crate::program::Program;

static CACHE: LazyLock<KernelCache> = LazyLock::new(KernelCache::from_environment);

/// Further threads would only wait for NVRTC's lock, each with a smaller batch.
const MOST_THREADS: usize = 16;

/// The kernel with which a scout's graphs start.
const AMEND: Source = Source { entry: "amend", text: "#include \"amend.cuh\"\n" };

/// The outcome for the text of each source.
pub(super) type Kernels<'a> = FxHashMap<&'a str, driver::Result<Arc<Kernel>>>;

/// One source for each kernel of the programs that is not among the `known`.
pub fn distinct_sources<'a>(programs: &'a [Program], known: &[Source<'a>]) -> Vec<Source<'a>> {
    let mut seen: FxHashSet<_> = known.iter().map(|source| source.text).collect();
    let new = programs.iter().flat_map(Program::kernels).filter(|kernel| seen.insert(&kernel.source));
    new.map(|kernel| Source { entry: &kernel.name, text: &kernel.source }).collect()
}

impl Gpu {
    pub(super) fn amending_kernel(&self) -> driver::Result<Arc<Kernel>> {
        if let Some(kernel) = self.0.amend.get() {
            return Ok(kernel.clone());
        }
        let kernel = self.kernels(&[AMEND], &Vec::new)?.0[AMEND.text].clone()?;
        Ok(self.0.amend.get_or_init(|| kernel).clone())
    }

    /// The kernels of these sources. If any has to be compiled, those of the programs that `foresee` gives probably have
    /// to be too. They join the same batches, and come second if they succeed.
    pub(super) fn kernels<'a>(
        &self,
        sources: &[Source<'a>],
        foresee: Foresee,
    ) -> driver::Result<(Kernels<'a>, Vec<Arc<Kernel>>)> {
        let (mut kernels, missing) = self.find_kernels(sources)?;
        if missing.is_empty() {
            return Ok((kernels, Vec::new()));
        }
        let programs = foresee();
        let (mut others, further) = self.find_kernels(&distinct_sources(&programs, sources))?;
        others.extend(self.compile_kernels(&[&missing[..], &further].concat())?);
        kernels.extend(missing.iter().filter_map(|source| Some((source.text, others.remove(source.text)?))));
        Ok((kernels, others.into_values().flatten().collect()))
    }

    fn compiler(&self) -> driver::Result<Compiler<'static>> {
        CACHE.compiler(crate::HEADERS, self.properties().capability)
    }

    /// The kernels that are loaded or in the cache, and the sources of the rest.
    fn find_kernels<'a>(&self, sources: &[Source<'a>]) -> driver::Result<(Kernels<'a>, Vec<Source<'a>>)> {
        let (mut kernels, mut missing) = (Kernels::default(), Vec::new());
        for &source in sources {
            match self.0.kernels.lock().get(source.text).and_then(Weak::upgrade) {
                Some(kernel) => drop(kernels.insert(source.text, Ok(kernel))),
                None => missing.push(source),
            }
        }
        if !missing.is_empty() {
            for cubin in self.compiler()?.take_cached(&mut missing) {
                kernels.extend(self.load(&cubin)?);
            }
        }
        tracing::debug!(found = kernels.len(), missing = missing.len(), "looked for kernels");
        Ok((kernels, missing))
    }

    /// A kernel that fails leaves the others whole.
    fn compile_kernels<'a>(&self, sources: &[Source<'a>]) -> driver::Result<Kernels<'a>> {
        let compiler = self.compiler()?;
        let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS);
        let compile = |batch: &[Source<'a>]| self.load(&compiler.compile(batch)?);
        let (batches, mut kernels) = (driver::batches(sources, threads), Kernels::default());
        for (batch, outcome) in batches.iter().zip(in_parallel(&batches, threads, |batch| compile(batch))) {
            match outcome {
                Ok(loaded) => kernels.extend(loaded),
                // Alone, each gets an error of its own or none.
                Err(error @ driver::Error::Compile { .. }) if batch.len() > 1 => {
                    tracing::warn!("compiling kernels one by one: {error}");
                    for &source in batch {
                        let failure = |error| Kernels::from_iter([(source.text, Err(error))]);
                        kernels.extend(compile(&[source]).unwrap_or_else(failure));
                    }
                }
                Err(error) => kernels.extend(batch.iter().map(|source| (source.text, Err(error.clone())))),
            }
        }
        tracing::debug!(programs = batches.len(), "compiled kernels");
        Ok(kernels)
    }

    fn load<'a>(&self, cubin: &Cubin<'a>) -> driver::Result<Kernels<'a>> {
        let _entered = self.0.context.enter()?;
        // SAFETY: the image is from NVRTC, or the cache has checked that it is whole.
        let module = unsafe { Module::load(self.0.context, &cubin.image) }?;
        let mut kernels = Kernels::default();
        for (source, symbol) in &cubin.symbols {
            let kernel = Arc::new(Kernel::new(&module, symbol)?);
            self.0.kernels.lock().insert(source.text.into(), Arc::downgrade(&kernel));
            kernels.insert(source.text, Ok(kernel));
        }
        Ok(kernels)
    }
}
