//! The types, tolerances and devices that all Mamba-2 tests use.

use anyhow::{Result, ensure};
use warpweld::{Device, Error, Stream, Target};
use warpweld_reference::Storage;

use crate::harness::Machine;

/// A type of activations.
pub trait Half: warpweld::Half + Storage {}

impl<T: warpweld::Half + Storage> Half for T {}

/// A type of states.
pub trait State: warpweld::Element + Storage {}

impl<T: warpweld::Element + Storage> State for T {}

/// The bound on the relative error of results that pass through `T`.
pub fn tolerance<T: Storage>() -> f64 {
    if T::epsilon().widen() > 1e-3 { 1e-2 } else { 2e-3 }
}

/// The machine's device. A simulated one runs the `sm_90a` code, unless the test asks for `sm_80`.
pub fn device(machine: Machine) -> Result<Device> {
    let device = machine.device(0)?;
    let hopper = machine.simulated && !machine.forced_sm80;
    Ok(if hopper { device.with_target(Target::Sm90a)? } else { device })
}

/// Checks that every wait reports this table and value, for one of `sequences`, until the error is
/// cleared.
pub fn reported(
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
