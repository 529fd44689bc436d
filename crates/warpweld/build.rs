//! Embeds the kernels' PTX, and fails if it is stale. A build for the simulator alone needs none.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "driver")]
    {
        // The build scripts of these two crates report where cargo has put their source.
        let source = |name, variable| {
            let path = std::env::var_os(variable).expect("the crate's build script sets it").into();
            warpweld_ptx::Source { name, path }
        };
        let sources = [
            source("warpweld-kernels", "DEP_WARPWELD_KERNELS_SOURCE"),
            source("warpweld-simt", "DEP_WARPWELD_SIMT_SOURCE"),
        ];
        warpweld_ptx::embed("warpweld-kernels", &sources);
    }
}
