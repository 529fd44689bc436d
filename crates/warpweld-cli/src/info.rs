//! `warpweld info`.

use anyhow::Result;
use serde_json::{Value, json};
use warpweld::{Device, DeviceInfo};

use crate::devices::Choice;
use crate::say;

pub fn run(choice: &Choice, as_json: bool) -> Result<()> {
    let devices = choice.resolve()?;
    let opened = devices.open(0..devices.count())?;
    let all: Vec<&DeviceInfo> = opened.iter().map(Device::info).collect();
    let no_gpu = devices.no_gpu.as_ref().map(ToString::to_string);
    let driver = all[0].driver_version.map(|cuda| format!("{}.{}", cuda / 1000, cuda % 1000 / 10));
    let (cuda, mpi) = (cfg!(feature = "cuda"), cfg!(feature = "mpi"));
    if as_json {
        let report = json!({
            "version": env!("CARGO_PKG_VERSION"),
            "features": { "cuda": cuda, "mpi": mpi },
            "device": if all[0].simulated { "sim" } else { "cuda" },
            "no_gpu_because": no_gpu,
            "driver": driver,
            "devices": all.iter().map(|info| describe(info, all.len())).collect::<Vec<_>>(),
        });
        return say(format!("{report:#}"));
    }
    let built = |present| if present { "with" } else { "without" };
    say(format!(
        "warpweld {}, {} CUDA, {} MPI",
        env!("CARGO_PKG_VERSION"),
        built(cuda),
        built(mpi)
    ))?;
    say(match (driver, no_gpu) {
        (Some(version), _) => format!("driver: CUDA {version}"),
        (None, Some(reason)) => format!("driver: not used ({reason})"),
        (None, None) => "driver: not used (the simulator was asked for)".into(),
    })?;
    for (ordinal, info) in all.iter().enumerate() {
        say(format!("device {ordinal}: {}", info.name))?;
        say(format!("  compute capability: {}", capability(info)))?;
        say(format!("  multiprocessors: {}", info.multiprocessors))?;
        say(format!("  PTX target: {}", info.target))?;
        say(format!("  peer access: {}", peer_access(info, all.len())))?;
        say(format!("  multicast: off ({})", why_no_multicast(info)))?;
    }
    Ok(())
}

fn describe(info: &DeviceInfo, devices: usize) -> Value {
    json!({
        "name": info.name,
        "compute_capability": capability(info),
        "multiprocessors": info.multiprocessors,
        "ptx_target": info.target.to_string(),
        "peers": info.peers,
        "peer_access": peer_access(info, devices),
        "multicast": false,
        "no_multicast_because": why_no_multicast(info),
    })
}

fn capability(info: &DeviceInfo) -> String {
    format!("{}.{}", info.capability / 10, info.capability % 10)
}

fn peer_access(info: &DeviceInfo, devices: usize) -> String {
    match info.peers.len() {
        _ if info.simulated => "every simulated GPU reaches every other".into(),
        0 if devices == 1 => "none (there is no other GPU)".into(),
        0 => "none (the driver reports no link to the other GPUs)".into(),
        _ => format!("GPUs {:?}", info.peers),
    }
}

fn why_no_multicast(info: &DeviceInfo) -> &'static str {
    if info.multicast { "this version does not use it" } else { "the device does not have it" }
}
