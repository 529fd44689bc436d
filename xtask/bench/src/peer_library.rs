//! Loads the shared libraries that wrap other projects' CUDA kernels.

use std::path::Path;

use anyhow::{Context, Result};

/// Returns the function `name` of a peer's library, or `None` if the library was not built. The
/// library stays loaded until the process ends.
///
/// # Safety
/// The library is safe to load, and `F` is the type of its function `name`.
pub unsafe fn function<F: Copy>(folder: &Path, peer: &str, name: &str) -> Result<Option<F>> {
    let path = folder.join(format!("lib{peer}.so"));
    if !path.exists() {
        println!("{peer} is left out: there is no {}", path.display());
        return Ok(None);
    }
    // SAFETY: the caller vouches for the library and for `F`. Leaking the library keeps the pointer valid.
    unsafe {
        let library = libloading::Library::new(&path)
            .with_context(|| format!("cannot load {}", path.display()))?;
        Ok(Some(*Box::leak(Box::new(library)).get(name)?))
    }
}
