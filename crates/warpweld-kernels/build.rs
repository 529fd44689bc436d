//! Tells `warpweld`'s build script where this crate's source is, so that it can refuse stale PTX.

fn main() {
    let package = std::env::var("CARGO_MANIFEST_DIR").expect("cargo sets this variable");
    println!("cargo::metadata=source={package}/src");
    println!("cargo::rerun-if-changed=build.rs");
}
