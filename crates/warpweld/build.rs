//! Compresses the PTX, which would otherwise add megabytes to every program.

use std::path::PathBuf;
use std::{env, fs, io};

/// Higher levels gain next to nothing for twice the work.
const LEVEL: u8 = 7;

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=ptx");
    let folder = PathBuf::from(env::var_os("OUT_DIR").ok_or(io::ErrorKind::NotFound)?);
    for module in fs::read_dir("ptx")? {
        let module = module?;
        let compressed = miniz_oxide::deflate::compress_to_vec(&fs::read(module.path())?, LEVEL);
        fs::write(folder.join(module.file_name()), compressed)?;
    }
    Ok(())
}
