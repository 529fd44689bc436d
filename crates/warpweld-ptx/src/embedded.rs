//! Finds a kernel's PTX module among the archives in a program.

use std::io::{self, Read};
use std::sync::OnceLock;

use lzma_rust2::XzReader;

use crate::delta::delta_decode;

/// A kernel has a module for one of these targets only if it uses an instruction of that target alone.
const SPECIFIC_TARGETS: [&str; 2] = ["sm_90a", "sm_100a"];
/// The target whose modules serve the other kernels there.
const FALLBACK_TARGET: &str = "sm_90";
/// The directive that each module starts with.
const MODULE_START: &str = ".version ";

/// The PTX of one device crate, as [`embed`](crate::embed) put it into the program.
pub struct Embedded {
    targets: &'static [&'static str],
    archives: &'static [EmbeddedArchive],
}

/// One archive of an [`Embedded`]. It is decompressed when one of its kernels is first needed.
pub struct EmbeddedArchive {
    target: &'static str,
    kernels: &'static [&'static str],
    compressed: &'static [u8],
    text: OnceLock<String>,
}

/// The program has no module of a kernel for a target.
#[derive(Debug, thiserror::Error)]
#[error(
    "this program has no {target} PTX of the kernel `{kernel}`, because it was built with \
     WARPWELD_PTX set to `none` or to a folder of other targets; build it again without that variable"
)]
pub struct MissingModule {
    kernel: String,
    target: String,
}

impl Embedded {
    /// Takes the targets that were compiled, and their archives.
    pub const fn new(
        targets: &'static [&'static str],
        archives: &'static [EmbeddedArchive],
    ) -> Self {
        Self { targets, archives }
    }

    /// Returns the module that runs `kernel` on `target`, such as `sm_90a`.
    pub fn module(&self, kernel: &str, target: &str) -> Result<&'static str, MissingModule> {
        let find = |target| self.archives.iter().find_map(|archive| archive.module(kernel, target));
        // If a target was not compiled, the kernel may need code of its own there.
        let may_fall_back = SPECIFIC_TARGETS.contains(&target) && self.targets.contains(&target);
        find(target)
            .or_else(|| may_fall_back.then(|| find(FALLBACK_TARGET))?)
            .ok_or_else(|| MissingModule { kernel: kernel.into(), target: target.into() })
    }
}

impl EmbeddedArchive {
    /// Takes an archive's target, the names of its kernels, and its bytes.
    pub const fn new(
        target: &'static str,
        kernels: &'static [&'static str],
        compressed: &'static [u8],
    ) -> Self {
        Self { target, kernels, compressed, text: OnceLock::new() }
    }

    fn module(&self, kernel: &str, target: &str) -> Option<&str> {
        if self.target != target || !self.kernels.contains(&kernel) {
            return None;
        }
        let text = self.text.get_or_init(|| {
            decompress(self.compressed).expect("the build script checked the archive's hash")
        });
        modules_in(text).find_map(|(name, module)| (name == kernel).then_some(module))
    }
}

/// Decompresses an archive.
pub fn decompress(archive: &[u8]) -> io::Result<String> {
    let mut text = String::new();
    XzReader::new(archive, false).read_to_string(&mut text)?;
    Ok(delta_decode(&text))
}

/// Cuts the text of an archive into its modules. Each comes with the name of its kernel.
pub fn modules_in(text: &str) -> impl Iterator<Item = (&str, &str)> {
    let mut starts = text.match_indices(MODULE_START).map(|(start, _)| start).peekable();
    std::iter::from_fn(move || {
        let module = &text[starts.next()?..starts.peek().copied().unwrap_or(text.len())];
        let (name, _) = module.split_once(".entry ")?.1.split_once('(')?;
        Some((name, module))
    })
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use lzma_rust2::{XzOptions, XzWriter};

    use super::*;

    fn module(kernel: &str, target: &str) -> String {
        format!(".version 8.2\n.target {target}\n.visible .entry {kernel}(\n)\n{{\nret;\n}}\n")
    }

    fn archive(target: &'static str, kernels: &'static [&'static str]) -> EmbeddedArchive {
        let mut writer = XzWriter::new(Vec::new(), XzOptions::with_preset(0)).unwrap();
        for kernel in kernels {
            writer.write_all(module(kernel, target).as_bytes()).unwrap();
        }
        EmbeddedArchive::new(target, kernels, writer.finish().unwrap().leak())
    }

    fn embedded() -> Embedded {
        let archives = vec![
            archive("sm_90", &["scan_wide", "scan", "copy"]),
            archive("sm_90", &["sum"]),
            archive("sm_90a", &["scan"]),
        ];
        Embedded::new(&["sm_90", "sm_90a"], archives.leak())
    }

    #[test]
    fn a_look_up_decompresses_only_the_kernels_own_archive() {
        let ptx = embedded();
        for kernel in ["scan_wide", "scan", "copy"] {
            assert_eq!(ptx.module(kernel, "sm_90").unwrap(), module(kernel, "sm_90"));
        }
        let opened = ptx.archives.iter().map(|archive| archive.text.get().is_some());
        assert_eq!(Vec::from_iter(opened), [true, false, false]);
    }

    #[test]
    fn only_a_specific_target_that_was_compiled_falls_back() {
        let ptx = embedded();
        assert_eq!(ptx.module("scan", "sm_90a").unwrap(), module("scan", "sm_90a"));
        assert_eq!(ptx.module("sum", "sm_90a").unwrap(), module("sum", "sm_90"));
        assert!(ptx.module("sum", "sm_100a").is_err() && ptx.module("sum", "sm_80").is_err());
    }

    #[test]
    fn a_program_with_no_ptx_names_the_kernel_and_the_remedy() {
        let message = Embedded::new(&[], &[]).module("sum", "sm_90").unwrap_err().to_string();
        assert!(["sm_90", "`sum`", "WARPWELD_PTX"].iter().all(|word| message.contains(word)));
    }
}
