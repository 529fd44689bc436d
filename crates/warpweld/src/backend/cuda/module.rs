//! Loads a module of PTX. With the feature `cuda`, `cust` does that, and links the driver.

use super::driver::{self, CUfunction};
use crate::error::Result;

/// Loads `ptx` into the current context, and returns the module with its function `name`.
///
/// Asking for the function also finishes a lazy load, which a first launch must not be left to do.
#[cfg(feature = "cuda")]
pub(super) fn load(ptx: &str, name: &str) -> Result<(cust::module::Module, CUfunction)> {
    let failed = |call| move |error| driver::failure(call, error as std::ffi::c_int);
    let module = cust::module::Module::from_ptx(ptx, &[]).map_err(failed("cuModuleLoadData"))?;
    let function = module.get_function(name).map_err(failed("cuModuleGetFunction"))?;
    let function = function.to_raw().expose_provenance();
    Ok((module, function))
}

/// As above, with no link to the driver.
#[cfg(not(feature = "cuda"))]
pub(super) fn load(
    ptx: &str,
    name: &str,
) -> Result<(super::context::Owned<driver::CUmodule>, CUfunction)> {
    let [ptx, name] = [ptx, name].map(|text| [text.as_bytes(), &[0]].concat());
    // SAFETY: both texts end in a NUL, no options are passed, and the module is unloaded once.
    unsafe {
        let (code, options, values) =
            (ptx.as_ptr().cast(), std::ptr::null_mut(), std::ptr::null_mut());
        let module =
            driver::returned(|out| driver::cuModuleLoadDataEx(out, code, 0, options, values))?;
        let module = super::context::Owned::new(module, driver::cuModuleUnload);
        let find = |out: &mut _| driver::cuModuleGetFunction(out, module.raw, name.as_ptr().cast());
        driver::returned(find).map(|function| (module, function))
    }
}
