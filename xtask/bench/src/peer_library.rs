//! Loads the shared libraries that wrap other projects' CUDA kernels.

use std::path::Path;

use anyhow::{Context, Result};
use bytemuck::Pod;
use warpweld::Buffer;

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

/// The device address of a buffer, as a C function takes it.
pub fn address<T: Pod>(buffer: &Buffer<T>) -> u64 {
    buffer.view([buffer.len()]).expect("the shape is the buffer's own").address()
}
