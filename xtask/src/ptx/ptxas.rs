//! Checks modules with NVIDIA's assembler, which needs no GPU.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;
use warpweld_builder::{Target, assemble, disassemble, validate};
use warpweld_ptx::module_for;

use super::device_crate::TARGETS;
use super::folder::{Module, Texts};
use crate::tools;

/// The name of the table in a PTX folder.
pub const TABLE_FILE: &str = "resources.txt";
const SM_REGISTERS: u32 = 1 << 16;
/// A kernel of each type that reduces in the switch, and a fused one.
const NVLS_KERNELS: [&str; 4] =
    ["reduce_plain_bf16", "reduce_plain_f16", "reduce_plain_f32", "reduce_quantized_bf16"];

/// Each chip as ptxas names it, and the target that the library runs there.
const CHIPS: [(&str, &str); 7] = [
    ("sm_80", "sm_80"),
    ("sm_86", "sm_80"),
    ("sm_89", "sm_89"),
    ("sm_90a", "sm_90a"),
    ("sm_100a", "sm_100a"),
    ("sm_103", "sm_100f"),
    ("sm_120", "sm_120f"),
];

/// What ptxas says about some modules.
pub struct Report {
    /// A line for each module, with its registers, stack, spills and size.
    pub table: String,
    /// A sentence for each module that uses local memory, lacks registers, or has its `wgmma` serialized.
    pub problems: Vec<String>,
}

pub fn report(ptxas: &Path, modules: &[Module]) -> Result<Report> {
    let mut table = String::from(
        "# Written by `cargo xtask ptx`. Stack and spills are bytes for each thread.\n\
         # A kernel with no line for sm_89 runs its sm_80 code there. On sm_90a and Blackwell, sm_90 serves.\n",
    );
    let mut add_line = |[kernel, target, registers, stack, spills, bytes]: [&str; 6]| {
        writeln!(table, "{kernel:55} {target:7} {registers:>9} {stack:>5} {spills:>6} {bytes:>9}")
    };
    add_line(["kernel", "target", "registers", "stack", "spills", "PTX bytes"])?;
    let mut problems = Vec::new();
    let measure = |it: &Module| assemble(ptxas, it.target, &it.text).context(it.file_name());
    let resources: Vec<_> = modules.par_iter().map(measure).collect::<Result<_>>()?;
    for (module @ Module { kernel, target, text }, used) in modules.iter().zip(resources) {
        let file = module.file_name();
        let [registers, stack, spills] =
            [used.registers, used.stack_bytes, used.spill_bytes].map(|count| count.to_string());
        add_line([kernel, target.name(), &registers, &stack, &spills, &text.len().to_string()])?;
        if used.stack_bytes + used.spill_bytes > 0 {
            problems.push(format!("{file} has {stack} bytes of stack and spills {spills}"));
        }
        if let Some(share) = register_share(text).filter(|&share| share != used.registers) {
            problems.push(format!(
                "{file} starts with {registers} registers and not {share}, so `setmaxnreg` would hang"
            ));
        }
        if used.serialized {
            problems.push(format!("{file} has its `wgmma` instructions serialized"));
        }
    }
    Ok(Report { table, problems })
}

/// If a kernel's roles trade registers, they count on the whole register file. This is then what each
/// thread must start with.
fn register_share(module: &str) -> Option<u32> {
    let threads: u32 = module.split_once(".maxntid ")?.1.lines().next()?.parse().ok()?;
    module.contains("setmaxnreg").then(|| SM_REGISTERS / threads / 8 * 8)
}

/// Assembles every kernel for every chip, from the module that the library would load there.
pub fn check_chips(ptxas: &Path, texts: &Texts) -> Result<()> {
    let kernels = BTreeSet::from_iter(texts.keys().map(|(_, kernel)| kernel));
    kernels.par_iter().try_for_each(|&kernel| {
        let stored = |target: &str| texts.get(&(target.into(), kernel.clone())).map(String::as_str);
        CHIPS.iter().try_for_each(|(chip, target)| {
            let module = module_for(target, &TARGETS.map(Target::name), stored);
            let module = module.with_context(|| format!("`{kernel}` has no code for {chip}"))?;
            validate(ptxas, chip, &module).with_context(|| format!("`{kernel}` on {chip}"))
        })
    })?;
    println!("{} kernels assemble for {}", kernels.len(), CHIPS.map(|it| it.0).join(", "));
    Ok(())
}

/// Checks that the NVLS reduction reaches the machine code. Without an NVSwitch, the machine code is
/// the only evidence of this instruction.
pub fn check_load_reduce(ptxas: &Path, texts: &Texts) -> Result<()> {
    let nvdisasm = tools::nvdisasm()?;
    for kernel in NVLS_KERNELS {
        let find = |target: Target| texts.get(&(target.name().into(), kernel.into()));
        for target in [Target::SM_90, Target::SM_100A] {
            let module = find(target).or_else(|| find(Target::SM_90));
            let module = module.with_context(|| format!("there is no kernel `{kernel}`"))?;
            let code = disassemble(ptxas, &nvdisasm, target, module)?;
            let (count, target) = (code.matches("LDGMC").count(), target.name());
            ensure!(count > 0, "`{kernel}` has no multicast load-reduce on {target}");
            println!("{kernel} has {count} multicast load-reduces on {target}");
        }
    }
    Ok(())
}
