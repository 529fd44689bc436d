//! The options of `cargo xtask ptx`, and its steps.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::builder::PossibleValuesParser;
use warpweld_builder::Target;
use warpweld_ptx::Manifest;

use super::compare::compare;
use super::device_crate::{DEVICE_CRATES, DeviceCrate, LIBRARY, TARGETS};
use super::folder::{self, Module, texts_of};
use super::ptxas;
use crate::tools;

/// The limit on a crate's archives. Every program with the `cuda` feature embeds them.
const MAX_COMPRESSED_BYTES: usize = 4_000_000;

#[derive(clap::Args)]
#[group(id = "ptx options")]
pub struct Options {
    /// Also refreshes the archives and the table that are committed.
    #[arg(long, conflicts_with_all = ["check", "target", "no_ptxas"])]
    ship: bool,
    /// Compiles nothing. Fails unless the committed archives were made from these sources, all their
    /// kernels assemble for every chip, and NVLS reaches the machine code.
    #[arg(long, conflicts_with_all = ["no_ptxas", "target", "compare"])]
    check: bool,
    /// Compiles for this target only. It may be repeated: an H100 needs sm_90 and sm_90a.
    #[arg(long, value_parser = PossibleValuesParser::new(TARGETS.map(Target::name)))]
    target: Vec<String>,
    /// Compiles this device crate only.
    #[arg(long, value_parser = PossibleValuesParser::new(DEVICE_CRATES.map(|it| it.package)))]
    package: Option<String>,
    /// Says which kernels of the library, or of `--package`, have other instructions than in this
    /// folder of archives or `.ptx` files, and fails if any has. Names do not count.
    #[arg(long, value_name = "FOLDER")]
    compare: Option<PathBuf>,
    /// Saves time by not asking ptxas for registers and spills.
    #[arg(long)]
    no_ptxas: bool,
}

impl Options {
    fn wants(&self, target: &str) -> bool {
        self.target.is_empty() || self.target.iter().any(|name| name == target)
    }
}

pub fn run(options: &Options) -> Result<()> {
    let ptxas = match tools::ptxas() {
        _ if options.no_ptxas => None,
        Err(missing) if !options.ship && !options.check => {
            eprintln!("registers and spills are not checked: {missing}");
            None
        }
        found => Some(found?),
    };
    // Read first, because this run may overwrite the folder.
    let mut baseline = options.compare.as_deref().map(folder::read).transpose()?;
    ensure!(baseline.as_ref().is_none_or(|it| !it.is_empty()), "`--compare` found no PTX there");
    let mut problems = Vec::new();
    for device_crate in DEVICE_CRATES {
        if options.package.as_ref().is_some_and(|package| package != device_crate.package) {
            continue;
        }
        if let Some(ptxas) = ptxas.as_deref().filter(|_| options.check) {
            check_shipped(device_crate, ptxas)?;
            continue;
        }
        let modules = build(device_crate, options, ptxas.as_deref(), &mut problems)?;
        if let Some(baseline) = baseline.take() {
            let comparison = compare(&baseline, &texts_of(&modules));
            println!("{}", comparison.lines.join("\n"));
            if comparison.differences > 0 {
                problems.push(format!("{} modules differ", comparison.differences));
            }
        }
    }
    ensure!(problems.is_empty(), "{}", problems.join("\n"));
    Ok(())
}

/// Compiles a crate, and writes its PTX folders. Spills and the like are added to `problems`. They
/// keep the PTX from being shipped, but not from being read or tried.
fn build(
    device_crate: &DeviceCrate,
    options: &Options,
    ptxas: Option<&Path>,
    problems: &mut Vec<String>,
) -> Result<Vec<Module>> {
    let targets = Vec::from_iter(TARGETS.into_iter().filter(|it| options.wants(it.name())));
    let hashes = hash_sources(device_crate)?;
    let modules = device_crate.compile(&targets)?;
    ensure!(hash_sources(device_crate)? == hashes, "the kernels were edited meanwhile; run again");

    let mut files = folder::pack(&modules, &targets, hashes)?;
    let compressed_bytes: usize = files.values().map(Vec::len).sum();
    if compressed_bytes > MAX_COMPRESSED_BYTES {
        problems.push(format!("the archives must not exceed {MAX_COMPRESSED_BYTES} bytes"));
    }
    if let Some(ptxas) = ptxas {
        let report = ptxas::report(ptxas, &modules)?;
        print!("{}", report.table);
        problems.extend(report.problems);
        files.insert(ptxas::TABLE_FILE.into(), report.table.into());
    }
    if options.ship && problems.is_empty() {
        folder::write(&device_crate.shipped_folder(), &files)?;
    }
    files.extend(modules.iter().map(|module| (module.file_name(), module.text.clone().into())));
    let output = device_crate.development_folder();
    folder::write(&output, &files)?;
    let bytes: usize = modules.iter().map(|module| module.text.len()).sum();
    println!("{}: {bytes} bytes of PTX, {compressed_bytes} compressed", output.display());
    Ok(modules)
}

fn hash_sources(device_crate: &DeviceCrate) -> Result<BTreeMap<String, String>> {
    device_crate.sources().iter().map(|source| Ok((source.name.into(), source.hash()?))).collect()
}

/// Registers and spills need no check, because `--ship` refuses PTX that fails it.
fn check_shipped(device_crate: &DeviceCrate, ptxas: &Path) -> Result<()> {
    let shipped = device_crate.shipped_folder();
    let fresh = Manifest::read_fresh(&shipped, &device_crate.sources());
    fresh.context("run `cargo xtask ptx --ship`")?;
    let texts = folder::read(&shipped)?;
    ptxas::check_chips(ptxas, &texts)?;
    if device_crate.package == LIBRARY.package {
        ptxas::check_load_reduce(ptxas, &texts)?;
    }
    Ok(())
}
