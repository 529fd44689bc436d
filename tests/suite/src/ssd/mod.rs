//! Tests of Mamba-2. Results are held to the reference by relative error, for each sequence and head.

mod call;
mod case;
mod conv;
mod gated_norm;
mod graphs;
mod huge;
mod refusals;
mod shapes;
mod stage;
mod states;
mod tensor;
mod values;

use anyhow::Result;
use warpweld::{Device, Target};
use warpweld_reference::Storage;

use crate::harness::{Machine, Test};

pub fn tests() -> Vec<Test> {
    let of_the_scan =
        [shapes::tests(), states::tests(), values::tests(), graphs::tests(), huge::tests()];
    [of_the_scan.concat(), stage::tests(), conv::tests(), gated_norm::tests(), refusals::tests()]
        .concat()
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
