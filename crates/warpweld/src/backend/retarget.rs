//! Decides whether a device can run the PTX of a target.

use crate::arch::{DeviceInfo, Target};
use crate::error::{Error, Result};

/// Describes the device as running `target`'s PTX, unless the GPU or its driver cannot.
pub(crate) fn retarget(info: DeviceInfo, target: Target) -> Result<DeviceInfo> {
    if !info.simulated && !target.runs_on(info.capability) {
        return Err(Error::GpuTooOld { name: info.name, found: info.capability, target });
    }
    let needed = target.least_driver();
    match info.driver_version {
        Some(found) if found < needed => Err(Error::DriverTooOld { found, needed, target }),
        _ => Ok(DeviceInfo { target, ..info }),
    }
}
