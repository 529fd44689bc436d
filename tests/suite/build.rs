//! Embeds the test kernels' PTX, and fails if it is stale. A build for the simulator alone needs none.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "cuda")]
    {
        let source = |name, path: &str| warpweld_ptx::Source { name, path: path.into() };
        let sources = [
            source("warpweld-test-kernels", "../kernels/src"),
            source("warpweld-simt", "../../crates/warpweld-simt/src"),
        ];
        warpweld_ptx::embed("warpweld-test-kernels", &sources);
    }
}
