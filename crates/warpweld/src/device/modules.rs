//! The kernels that a context has loaded. None is unloaded before the context's last handle goes,
//! so a launch or a graph need not keep its module alive.

use std::sync::{Arc, Mutex, OnceLock};
use std::thread;

use miniz_oxide::inflate::decompress_to_vec;
use warpweld_simt::entry::Entry;

use super::{Device, Function, SharedMemory};
use crate::{Result, lock};

macro_rules! module {
    ($name:literal) => {
        include_bytes!(concat!(env!("OUT_DIR"), "/", $name))
    };
}

/// For each of the library's kernels, its PTX for each [`Target`], as `build.rs` compressed it.
static MODULES: &[[&[u8]; 4]] = include!("../../ptx/index.rs");

pub(super) struct Modules {
    /// The library's kernels, by their index and their target.
    library: Box<[[Cached; 4]]>,
    /// The user's own, each with its name and its PTX.
    custom: Mutex<Vec<(&'static str, String, Arc<Function>)>>,
}

#[derive(Default)]
struct Cached {
    /// By whether it asks for [`SharedMemory::Quarter`].
    functions: [OnceLock<Function>; 2],
    /// Whether the driver has been given its PTX. Held while it compiles.
    compiled: Mutex<bool>,
}

impl Default for Modules {
    fn default() -> Self {
        let library = MODULES.iter().map(|_| Default::default()).collect();
        Self { library, custom: Mutex::default() }
    }
}

impl Modules {
    pub fn is_empty(&self) -> bool {
        let mut functions = self.library.iter().flatten().flat_map(|kernel| &kernel.functions);
        functions.all(|function| function.get().is_none()) && lock(&self.custom).is_empty()
    }
}

impl Device {
    fn kernel(&self, entry: &Entry) -> &Cached {
        &self.0.context.resident.modules.library[entry.index][self.info().target as usize]
    }

    /// Loads a kernel from outside the library, unless the context has loaded the same PTX for it.
    pub(crate) fn load_custom(&self, entry: &Entry, ptx: &str) -> Result<Arc<Function>> {
        let mut custom = lock(&self.0.context.resident.modules.custom);
        let loaded = custom.iter().find(|(name, text, _)| *name == entry.name && text == ptx);
        if let Some((_, _, function)) = loaded {
            return Ok(Arc::clone(function));
        }
        let function = Arc::new(self.load(entry, ptx, SharedMemory::Large)?);
        custom.push((entry.name, ptx.into(), Arc::clone(&function)));
        Ok(function)
    }

    fn load(&self, entry: &Entry, ptx: &str, shared: SharedMemory) -> Result<Function> {
        tracing::debug!(kernel = entry.name, target = %self.info().target, "loading");
        self.backend().load(entry, ptx, shared)
    }

    /// Loads one of the library's kernels, unless it is loaded.
    pub(crate) fn prepare(&self, entry: &Entry) -> Result<&Function> {
        self.prepare_with(entry, SharedMemory::Default)
    }

    /// The same, with a request for shared memory that holds from then on.
    pub(crate) fn prepare_with(&self, entry: &Entry, shared: SharedMemory) -> Result<&Function> {
        let kernel = self.kernel(entry);
        let slot = &kernel.functions[usize::from(matches!(shared, SharedMemory::Quarter))];
        if let Some(function) = slot.get() {
            return Ok(function);
        }
        // Ranks that share the device would each compile the module, and unload all copies but one.
        let mut compiled = lock(&kernel.compiled);
        if let Some(function) = slot.get() {
            return Ok(function);
        }
        let function = self.load(entry, &self.ptx(entry), shared)?;
        *compiled = true;
        Ok(slot.get_or_init(|| function))
    }

    /// Puts kernels that are about to be loaded into the driver's cache, side by side. Loading would
    /// compile them in turn, for a few tenths of a second each.
    ///
    /// This may wait for the process's other contexts, so no kernel there may be waiting for this rank.
    pub(crate) fn compile_ahead(&self, entries: &[&Entry]) {
        if self.info().simulated {
            return;
        }
        let compiled = |entry: &Entry| lock(&self.kernel(entry).compiled);
        let compile = |entry: &Entry| {
            let mut compiled = compiled(entry);
            if !std::mem::replace(&mut *compiled, true)
                && let Err(error) = self.backend().compile(&self.ptx(entry))
            {
                tracing::debug!(kernel = entry.name, %error, "not compiled ahead");
            }
        };
        thread::scope(|scope| {
            for entry in entries.iter().filter(|entry| !*compiled(entry)) {
                // Without a thread, the load compiles it.
                let _ = thread::Builder::new().spawn_scoped(scope, move || compile(entry));
            }
        });
    }

    fn ptx(&self, entry: &Entry) -> String {
        let ptx = decompress_to_vec(MODULES[entry.index][self.info().target as usize]);
        String::from_utf8_lossy(&ptx.expect("the build script compressed it")).into_owned()
    }
}
