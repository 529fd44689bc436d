//! Making a group: agree, allocate, map, initialise, agree again.

use bytemuck::{Pod, Zeroable};
use warpweld_kernels::collective::workspace::{HEADER_BYTES, PEERS};
use warpweld_kernels::collective::{EMPTY_WORD, Link};
use warpweld_simt::global::DevPtr;

use super::options::WorkspaceLayout;
use super::symmetric::Symmetric;
use super::{Bootstrap, Group, GroupOptions, agree, check_world, teardown};
use crate::all_reduce::{self, Budget};
use crate::device::backend::DEFAULT_STREAM;
use crate::{Device, Error, Result};

/// What a rank says of itself before anything is allocated. The version stays first.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Introduction {
    version: [u8; 32],
    host: [u8; 40],
    simulated: u64,
    message: u64,
    one_shot: u64,
    address_space: u128,
    gpu: u128,
}

pub(super) fn join(
    device: &Device,
    bootstrap: &dyn Bootstrap,
    options: &GroupOptions,
) -> Result<Group> {
    let (rank, world) = (bootstrap.rank(), bootstrap.size());
    check_world(world)?;
    let layout = options.layout(world);
    let me = layout.as_ref().map(|layout| introduce(device, layout));
    let ranks = agree::all_or_first_error(bootstrap, me)?;
    check_agreement(&ranks)?;
    let layout = layout?;
    teardown::free_orphans(device);

    let address_spaces: Vec<_> = ranks.iter().map(|rank| rank.address_space).collect();
    let finish = |workspaces: &Symmetric| {
        all_reduce::prepare(device, options.element, world)?;
        let peers: Vec<u64> =
            (1..=world).map(|step| workspaces.address((rank + step) % world)).collect();
        initialise(device, workspaces.address(rank), &layout, &peers)?;
        Ok((peers, device.backend().host_word()?))
    };
    let (workspaces, (peers, status)) =
        Symmetric::connect(device, bootstrap, &address_spaces, layout.bytes, finish)?;

    let link = Link {
        local: DevPtr::new(workspaces.address(rank)),
        near: std::array::from_fn(|step| DevPtr::new(peers.get(step).copied().unwrap_or(0))),
        status: DevPtr::new(status.address()),
        timeout_ns: options.timeout.as_nanos().try_into().unwrap_or(u64::MAX),
        rank: rank as u32,
        world: world as u32,
    };
    let sharers = ranks.iter().filter(|other| other.gpu == ranks[rank].gpu).count() as u32;
    let budget = Budget::new(device.info(), sharers, options.max_blocks);
    tracing::debug!(rank, world, sharers, bytes = layout.bytes, "joined a group");
    Ok(Group { workspaces, status, device: device.clone(), link, layout, budget, stream: None })
}

fn introduce(device: &Device, layout: &WorkspaceLayout) -> Introduction {
    // Containers on one host have different names but share the kernel's boot.
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    Introduction {
        version: padded(env!("CARGO_PKG_VERSION")),
        host: padded(boot.trim()),
        simulated: device.info().simulated.into(),
        message: layout.message as u64,
        one_shot: layout.one_shot as u64,
        address_space: device.backend().address_space(),
        gpu: device.backend().uuid(),
    }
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
    agree::same(ranks, "the largest message", |rank| format!("{} bytes", rank.message))?;
    agree::same(ranks, "the one-shot limit", |rank| format!("{} bytes", rank.one_shot))
}

fn initialise(
    device: &Device,
    workspace: u64,
    layout: &WorkspaceLayout,
    peers: &[u64],
) -> Result<()> {
    let mut header = vec![0; HEADER_BYTES as usize];
    header[PEERS as usize..][..size_of_val(peers)].copy_from_slice(bytemuck::cast_slice(peers));
    let slot_words = (layout.two_shot[0] - layout.slots[0]) as usize / size_of::<u32>();
    // SAFETY: the workspace has this layout, and no rank uses it before all have agreed.
    unsafe {
        device.backend().write(DEFAULT_STREAM, workspace, &header)?;
        device.backend().fill(DEFAULT_STREAM, workspace + layout.slots[0], EMPTY_WORD, slot_words)
    }
}
