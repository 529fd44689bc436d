//! Hashes the sources that decide the PTX, the same on every machine and in every kind of checkout.

use std::fs;
use std::hash::Hasher;
use std::path::{Path, PathBuf};

use siphasher::sip128::{Hasher128, SipHasher13};

use crate::error::Error;

/// A file, or a folder of Rust files, that the PTX depends on.
///
/// No `Cargo.toml` is a source, because `cargo package` rewrites those.
#[derive(Clone, Debug)]
pub struct Source {
    /// The source's name in the manifest. It has no spaces.
    pub name: &'static str,
    /// The file or the folder.
    pub path: PathBuf,
}

impl Source {
    /// The sources that decide how kernels are compiled: the builder, with its flags, and the version
    /// of rustc. Only a checkout of the repository has them, so there are none in any other folder.
    pub fn of_compiler(checkout: &Path) -> Vec<Self> {
        let builder = checkout.join("crates/warpweld-builder/src");
        if !builder.is_dir() {
            return Vec::new();
        }
        vec![
            Self { name: "warpweld-builder", path: builder },
            Self { name: "rust-toolchain.toml", path: checkout.join("rust-toolchain.toml") },
        ]
    }

    /// Hashes the names of the files and their code. Line endings, indentation, blank lines and lines
    /// of comments are left out, so neither a CRLF checkout nor a reworded comment makes PTX stale.
    pub fn hash(&self) -> Result<String, Error> {
        let mut hasher = SipHasher13::new();
        hash_path(&self.path, &mut hasher)?;
        Ok(hexadecimal(&hasher))
    }
}

/// Hashes the contents of an archive.
pub fn hash_bytes(bytes: &[u8]) -> String {
    let mut hasher = SipHasher13::new();
    hasher.write(bytes);
    hexadecimal(&hasher)
}

fn hexadecimal(hasher: &SipHasher13) -> String {
    format!("{:032x}", hasher.finish128().as_u128())
}

fn hash_path(path: &Path, hasher: &mut SipHasher13) -> Result<(), Error> {
    if !path.is_dir() {
        let text = fs::read_to_string(path).map_err(Error::at(path))?;
        for line in text.lines().map(str::trim) {
            if !line.is_empty() && !line.starts_with("//") {
                hasher.write(line.as_bytes());
                hasher.write(b"\n");
            }
        }
        return Ok(());
    }
    for file in rust_files(path, "")? {
        hasher.write(format!("\0{file}\0").as_bytes());
        hash_path(&path.join(file), hasher)?;
    }
    Ok(())
}

/// Lists the Rust files below `folder` in a fixed order, as relative paths that start with `prefix`.
/// Hidden files, such as an editor's locks, are left out.
fn rust_files(folder: &Path, prefix: &str) -> Result<Vec<String>, Error> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).map_err(Error::at(folder))? {
        let entry = entry.map_err(Error::at(folder))?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if name.starts_with('.') {
            continue;
        }
        if entry.path().is_dir() {
            files.extend(rust_files(&entry.path(), &format!("{prefix}{name}/"))?);
        } else if name.ends_with(".rs") {
            files.push(format!("{prefix}{name}"));
        }
    }
    files.sort();
    Ok(files)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hash_of(files: &[(&str, &str)]) -> String {
        let folder = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let file = folder.path().join(name);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, text).unwrap();
        }
        Source { name: "kernels", path: folder.path().into() }.hash().unwrap()
    }

    const CODE: &str = "struct Params {\n    rows: u32,\n    columns: u32,\n}\n";

    #[test]
    fn line_endings_comments_and_other_files_change_nothing() {
        let expected = hash_of(&[("a/lib.rs", CODE)]);
        assert_eq!(hash_of(&[("a/lib.rs", &CODE.replace('\n', "\r\n"))]), expected);
        assert_eq!(hash_of(&[("a/lib.rs", &format!("//! About.\n\n{CODE}"))]), expected);
        let with_litter = [("a/lib.rs", CODE), ("a/lib.rs~", CODE), ("b/.#lib.rs", CODE)];
        assert_eq!(hash_of(&with_litter), expected);
    }

    #[test]
    fn code_and_file_names_change_the_hash() {
        let original = hash_of(&[("a/lib.rs", CODE)]);
        let swapped = "struct Params {\n    columns: u32,\n    rows: u32,\n}\n";
        assert_ne!(hash_of(&[("a/lib.rs", swapped)]), original);
        assert_ne!(hash_of(&[("b/lib.rs", CODE)]), original);
        assert_ne!(hash_of(&[("a/lib.rs", CODE), ("a/b/new.rs", CODE)]), original);
    }

    #[test]
    fn only_a_checkout_has_the_compilers_sources() {
        assert!(Source::of_compiler(tempfile::tempdir().unwrap().path()).is_empty());
    }
}
