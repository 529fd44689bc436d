//! `cargo xtask ptx`: writes, or checks, the PTX that the host crates embed.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use warpweld_builder::{Builder, Error, Target, assemble, disassemble};
use warpweld_simt::entry::Entry;

use crate::machine::workspace;
use crate::tools;

const TARGETS: [Target; 4] = [Target::SM_80, Target::SM_90, Target::SM_90A, Target::SM_100A];
/// A kernel gets a module for one of these only if it uses the instruction. Otherwise its `sm_90` one
/// serves.
const SPECIFIC: [(Target, &str); 2] =
    [(Target::SM_90A, "wgmma."), (Target::SM_100A, "cvt.rn.satfinite.e2m1x2.f32")];

struct DeviceCrate {
    package: &'static str,
    entries: &'static [&'static Entry],
    output: &'static str,
}

fn device_crates() -> [DeviceCrate; 2] {
    [
        DeviceCrate {
            package: "warpweld-kernels",
            entries: warpweld_kernels::ENTRIES,
            output: "crates/warpweld/ptx",
        },
        DeviceCrate {
            package: "warpweld-test-kernels",
            entries: warpweld_test_kernels::ENTRIES,
            output: "tests/suite/ptx",
        },
    ]
}

pub fn run(check: bool) -> Result<()> {
    let ptxas = match tools::ptxas() {
        Err(missing) if !check => {
            eprintln!("registers and spills are not checked: {missing}");
            None
        }
        found => Some(found?),
    };
    let mut problems = Vec::new();
    for device_crate in device_crates() {
        let files = device_crate.generate()?;
        if let Some(ptxas) = &ptxas {
            problems.extend(device_crate.assemble(ptxas, &files)?);
        }
        let bytes: usize = files.values().map(String::len).sum();
        println!("{}: {bytes} bytes of PTX", device_crate.package);
        let folder = workspace().join(device_crate.output);
        if !check {
            replace(&folder, &files)?;
        } else if read(&folder)? != files {
            problems.push(format!("{} is stale; run `cargo xtask ptx`", device_crate.output));
        }
    }
    ensure!(problems.is_empty(), "{}", problems.join("\n"));
    ptxas.filter(|_| check).map_or(Ok(()), |ptxas| check_load_reduce(&ptxas))
}

/// The machine code is the only evidence of this instruction that needs no NVSwitch.
fn check_load_reduce(ptxas: &Path) -> Result<()> {
    let (nvdisasm, [library, _]) = (tools::nvdisasm()?, device_crates());
    for kernel in ["sum_bf16", "sum_f16", "sum_f32", "sum_rows_quantized_bf16"] {
        for target in [Target::SM_90, Target::SM_100A] {
            let file = |target: Target| {
                workspace().join(library.output).join(format!("{kernel}.{}.ptx", target.name()))
            };
            let module = fs::read_to_string(file(target))
                .or_else(|_| fs::read_to_string(file(Target::SM_90)))?;
            let count = disassemble(ptxas, &nvdisasm, target, &module)?.matches("LDGMC").count();
            ensure!(count > 0, "`{kernel}` has no multicast load-reduce on {}", target.name());
            println!("{kernel:34}{}: {count} multicast load-reduces", target.name());
        }
    }
    Ok(())
}

/// Runs clippy on the device crates as a GPU sees them. The other targets compile the same lines as `sm_90`.
pub fn lint() -> Result<()> {
    for device_crate in device_crates() {
        for target in [Target::SM_80, Target::SM_90] {
            device_crate.builder().lint(target).map_err(explain)?;
        }
    }
    Ok(())
}

type Files = BTreeMap<PathBuf, String>;

fn file_name(entry: &Entry, target: Target) -> String {
    format!("{}.{}.ptx", entry.name, target.name())
}

impl DeviceCrate {
    fn builder(&self) -> Builder {
        Builder::new(workspace(), self.package).fallback_rust_source(tools::rust_source())
    }

    /// Every module, and a Rust expression that names them, each in a `module!`, in the table's order.
    fn generate(&self) -> Result<Files> {
        let mut files = Files::new();
        for target in TARGETS {
            let modules = self.builder().build(target, self.entries).map_err(explain)?;
            let named = self.entries.iter().map(|e| file_name(e, target).into()).zip(modules);
            files.extend(named.filter(|(_, module)| {
                SPECIFIC
                    .iter()
                    .all(|&(chip, instruction)| chip != target || module.contains(instruction))
            }));
        }
        let mut index = String::from("// Written by `cargo xtask ptx`.\n&[\n");
        for entry in self.entries {
            let modules = TARGETS.map(|target| {
                let own = files.contains_key(Path::new(&file_name(entry, target)));
                let name = file_name(entry, if own { target } else { Target::SM_90 });
                format!("module!({name:?})")
            });
            writeln!(index, "    [{}],", modules.join(", "))?;
        }
        files.insert("index.rs".into(), index + "]\n");
        Ok(files)
    }

    /// Prints each kernel's registers, and returns the complaints.
    fn assemble(&self, ptxas: &Path, files: &Files) -> Result<Vec<String>> {
        let mut problems = Vec::new();
        for entry in self.entries {
            print!("{:32}", entry.name);
            for target in TARGETS {
                let name = file_name(entry, target);
                let Some(module) = files.get(Path::new(&name)) else { continue };
                let used = assemble(ptxas, target, module).context(name.clone())?;
                print!("  {}: {:3} registers", target.name(), used.registers);
                if used.stack_bytes + used.spill_bytes > 0 {
                    let (stack, spill) = (used.stack_bytes, used.spill_bytes);
                    problems.push(format!("{name} has {stack} bytes of stack and spills {spill}"));
                }
                if used.serialized {
                    problems.push(format!("{name} has its `wgmma` instructions serialized"));
                }
            }
            println!();
        }
        Ok(problems)
    }
}

fn explain(error: Error) -> anyhow::Error {
    match error {
        Error::NoRustSource => {
            anyhow!("{error}, or {}", tools::INSTALL)
        }
        other => other.into(),
    }
}

fn read(folder: &Path) -> Result<Files> {
    let mut files = Files::new();
    for file in fs::read_dir(folder).into_iter().flatten() {
        let file = file?;
        files.insert(file.file_name().into(), fs::read_to_string(file.path())?);
    }
    Ok(files)
}

/// Leaves unchanged files alone, so that nothing is rebuilt for them.
fn replace(folder: &Path, files: &Files) -> Result<()> {
    fs::create_dir_all(folder)?;
    let old = read(folder)?;
    for gone in old.keys().filter(|name| !files.contains_key(*name)) {
        fs::remove_file(folder.join(gone))?;
    }
    for (name, text) in files.iter().filter(|&(name, text)| old.get(name) != Some(text)) {
        fs::write(folder.join(name), text)?;
    }
    Ok(())
}
