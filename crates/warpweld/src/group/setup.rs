//! Making a group: agree, allocate, map, initialise, agree again.

use bytemuck::{Pod, Zeroable};

use super::symmetric::Symmetric;
use super::{Bootstrap, Group, GroupOptions, agree, check_world, teardown};
use crate::collective::{Collectives, Summary, Workspaces};
use crate::{Device, Error, Result};

/// What a rank says of itself before anything is allocated. The version stays first.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Introduction {
    version: [u8; 32],
    host: [u8; 40],
    simulated: u64,
    settings: Summary,
    address_space: [u8; 16],
    gpu: [u8; 16],
}

pub(super) fn join(
    device: &Device,
    bootstrap: &dyn Bootstrap,
    options: &GroupOptions,
) -> Result<Group> {
    let (rank, world) = (bootstrap.rank(), bootstrap.size());
    check_world(world)?;
    let me = introduce(device, options, world);
    let ranks = agree::all_or_first_error(bootstrap, me.as_ref().copied())?;
    check_agreement(&ranks)?;
    teardown::free_orphans(device);

    let address_spaces: Vec<_> =
        ranks.iter().map(|rank| u128::from_le_bytes(rank.address_space)).collect();
    let sharers = ranks.iter().filter(|other| other.gpu == ranks[rank].gpu).count() as u32;
    let (bytes, timeout) = (ranks[rank].settings.workspace as usize, options.timeout);
    let finish = |workspaces: &Symmetric| {
        let addresses: &Vec<_> = &(0..world).map(|rank| workspaces.address(rank)).collect();
        let workspaces = Workspaces { rank, addresses, multicast: None, sharers };
        Collectives::new(device, &options.collectives, timeout, workspaces)
    };
    let (workspaces, collectives) =
        Symmetric::connect(device, bootstrap, &address_spaces, bytes, finish)?;
    tracing::debug!(rank, world, sharers, bytes, "joined a group");
    Ok(Group { workspaces, collectives, device: device.clone(), rank, size: world, timeout })
}

fn introduce(device: &Device, options: &GroupOptions, world: usize) -> Result<Introduction> {
    if options.timeout.is_zero() {
        return Err(Error::argument("timeout", "must not be zero"));
    }
    // Containers on one host have different names but share the kernel's boot.
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    Ok(Introduction {
        version: padded(env!("CARGO_PKG_VERSION")),
        host: padded(boot.trim()),
        simulated: device.info().simulated.into(),
        settings: options.collectives.summary(world)?,
        address_space: device.backend().address_space().to_le_bytes(),
        gpu: device.backend().uuid().to_le_bytes(),
    })
}

fn padded<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|index| text.as_bytes().get(index).copied().unwrap_or(0))
}

fn check_agreement(ranks: &[Introduction]) -> Result<(), Error> {
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim_end_matches('\0').to_owned();
    let kind =
        |rank: &Introduction| if rank.simulated == 0 { "a GPU" } else { "the simulator" }.into();
    agree::same(ranks, "the version of warpweld", |rank| text(&rank.version))?;
    agree::same(ranks, "the kind of device", kind)?;
    agree::same(ranks, "the host, which they must share", |rank| {
        format!("boot {}", text(&rank.host))
    })?;
    for (index, (setting, _)) in ranks[0].settings.described().into_iter().enumerate() {
        agree::same(ranks, setting, |rank| rank.settings.described().swap_remove(index).1)?;
    }
    Ok(())
}
