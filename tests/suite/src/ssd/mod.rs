//! Tests of Mamba-2. Results are held to the reference by relative error, for each sequence and head.

mod call;
mod case;
mod conv;
mod gated_norm;
mod graphs;
mod huge;
mod non_finite;
mod range;
mod refusals;
mod rounding;
mod shapes;
mod stage;
mod states;
mod tables;
mod tensor;
mod values;

use anyhow::{Result, ensure};
use warpweld::{Device, Error, Stream, Target};
use warpweld_reference::Storage;

use crate::harness::{Machine, Test};

pub fn tests() -> Vec<Test> {
    let of_the_scan =
        [shapes::tests(), states::tests(), values::tests(), graphs::tests(), huge::tests()];
    let of_extremes = [range::tests(), non_finite::tests(), rounding::tests(), tables::tests()];
    let of_others = [stage::tests(), conv::tests(), gated_norm::tests(), refusals::tests()];
    [of_the_scan.concat(), of_extremes.concat(), of_others.concat()].concat()
}

/// A type of activations.
trait Half: warpweld::Half + Storage {}

impl<T: warpweld::Half + Storage> Half for T {}

/// A type of states.
trait State: warpweld::Element + Storage {}

impl<T: warpweld::Element + Storage> State for T {}

/// The bound on the relative error of results that pass through `T`.
pub fn tolerance<T: Storage>() -> f64 {
    if T::epsilon().widen() > 1e-3 { 1e-2 } else { 2e-3 }
}

/// The machine's device. The simulator's runs `wgmma`, unless it is to run `sm_80` code.
fn device(machine: Machine) -> Result<Device> {
    let device = machine.device(0)?;
    let hopper = machine.simulated && !machine.forced_sm80;
    Ok(if hopper { device.with_target(Target::Sm90a)? } else { device })
}

/// Succeeds if waiting reports this entry of a table, for one of `sequences`, until that is cleared.
fn reported(
    stream: &Stream,
    device: &Device,
    entry: (&str, i32),
    sequences: &[usize],
) -> Result<()> {
    let waits = [stream.synchronize(), stream.synchronize()];
    device.clear_error();
    for wait in waits {
        let is_named = matches!(&wait, Err(Error::TableEntry { table, sequence, value, .. })
            if (*table, *value) == entry && sequences.contains(sequence));
        ensure!(is_named, "{entry:?} of sequence {sequences:?} gave {wait:?}");
    }
    Ok(stream.synchronize()?)
}
