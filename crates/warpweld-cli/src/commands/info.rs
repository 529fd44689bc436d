//! `warpweld info`.

use anyhow::Result;
use serde_json::{Value, json};
use warpweld::{
    Bootstrap, Device, DeviceInfo, Error, Group, GroupOptions, Sharing, ThreadBootstrap, Transport,
    bf16,
};

use crate::devices::options::DeviceOptions;
use crate::files::say;

/// Each way of sharing, with its key in JSON and its name in text.
const WAYS: [(Sharing, &str, &str); 4] = [
    (Sharing::InProcess, "in_process", "in one process"),
    (Sharing::Fabric, "fabric", "by fabric handles"),
    (Sharing::Descriptors, "descriptors", "by file descriptors"),
    (Sharing::LegacyIpc, "legacy_ipc", "by legacy IPC"),
];

pub fn run(choice: &DeviceOptions, as_json: bool) -> Result<()> {
    let devices = choice.resolve()?;
    let opened = devices.open(0..devices.count())?;
    let all: Vec<&DeviceInfo> = opened.iter().map(Device::info).collect();
    let no_gpu = devices.no_gpu.as_ref().map(ToString::to_string);
    let driver = all[0].driver_version.map(|cuda| format!("{}.{}", cuda / 1000, cuda % 1000 / 10));
    let (cuda, mpi) = (cfg!(feature = "cuda"), cfg!(feature = "mpi"));
    let obstacles = WAYS.map(|(way, ..)| obstacle(&opened, way, Transport::PeerToPeer));
    let no_multicast = obstacle(&opened, Sharing::Auto, Transport::Multicast);
    if as_json {
        let sharing = WAYS.iter().zip(obstacles).map(|(&(_, key, _), obstacle)| {
            (key, json!({ "works": obstacle.is_none(), "why_not": obstacle }))
        });
        let describe = |info: &&DeviceInfo| describe(info, all.len(), no_multicast.as_deref());
        let report = json!({
            "version": env!("CARGO_PKG_VERSION"),
            "features": { "cuda": cuda, "mpi": mpi },
            "device": if all[0].simulated { "sim" } else { "cuda" },
            "no_gpu_because": no_gpu,
            "driver": driver,
            "sharing": sharing.collect::<Value>(),
            "devices": all.iter().map(describe).collect::<Vec<_>>(),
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
    }
    for ((.., name), obstacle) in WAYS.iter().zip(obstacles) {
        say(format!("sharing {name}: {}", verdict(obstacle)))?;
    }
    say(format!("multicast: {}", verdict(no_multicast)))
}

/// Why a group with a thread for each device cannot be made this way.
fn obstacle(devices: &[Device], sharing: Sharing, transport: Transport) -> Option<String> {
    let options = GroupOptions::new::<bf16>(1, 4096).sharing(sharing).transport(transport);
    let ends = ThreadBootstrap::run(devices.len(), |bootstrap| {
        Group::new(&devices[bootstrap.rank()], &bootstrap, &options).map(drop)
    });
    match ends.and_then(|ends| ends.into_iter().collect()) {
        Ok(()) => None,
        Err(Error::Unavailable { cause, .. }) => Some(cause),
        Err(error) => Some(error.to_string()),
    }
}

fn verdict(obstacle: Option<String>) -> String {
    obstacle.map_or("works".into(), |cause| format!("off ({cause})"))
}

fn describe(info: &DeviceInfo, devices: usize, no_multicast: Option<&str>) -> Value {
    json!({
        "name": info.name,
        "compute_capability": capability(info),
        "multiprocessors": info.multiprocessors,
        "ptx_target": info.target.to_string(),
        "peers": info.peers,
        "peer_access": peer_access(info, devices),
        "multicast": no_multicast.is_none(),
        "no_multicast_because": no_multicast,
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
