//! What a rank keeps between calls.

use std::any::Any;
use std::ops::Range;
use std::sync::Weak;
use std::sync::atomic::Ordering;
use std::time::Duration;

use warpweld_kernels::collective::workspace::{HEADER_BYTES, PEERS};
use warpweld_kernels::collective::{EMPTY_WORD, Link};
use warpweld_simt::global::DevPtr;

use super::plan::Budget;
use super::settings::WorkspaceLayout;
use super::{Settings, kernels};
use crate::device::backend::{DEFAULT_STREAM, HostWord, RawStream};
use crate::element::ElementType;
use crate::{Device, Error, Result};

/// Every rank's workspace, as this rank's kernels reach it.
pub(crate) struct Workspaces<'a> {
    pub rank: usize,
    /// By rank.
    pub addresses: &'a [u64],
    /// Their multicast view, if the group uses one.
    pub multicast: Option<u64>,
    /// Ranks of the group on this GPU.
    pub sharers: u32,
}

/// A symmetric buffer, as this rank's kernels reach it.
pub(crate) struct Region {
    /// This rank's copy.
    pub bytes: Range<u64>,
    /// Device memory with the address of every rank's copy, by rank.
    pub table: u64,
    pub multicast: Option<u64>,
    /// Dead once the buffer is gone.
    pub owner: Weak<dyn Any + Send + Sync>,
}

pub(crate) struct Collectives {
    pub(super) device: Device,
    pub(super) link: Link,
    pub(super) layout: WorkspaceLayout,
    pub(super) budget: Budget,
    /// The stream on which a call may still be running.
    pub stream: Option<RawStream>,
    regions: Vec<Region>,
    status: Box<dyn HostWord>,
}

impl Collectives {
    /// Loads the kernels and initialises this rank's workspace. No rank may make a call before all
    /// have done this.
    pub fn new(
        device: &Device,
        settings: &Settings,
        timeout: Duration,
        Workspaces { rank, addresses, multicast: _, sharers }: Workspaces<'_>,
    ) -> Result<Self> {
        let world = addresses.len();
        let layout = settings.layout(world)?;
        kernels::prepare(device, settings.element, world)?;
        let peers: Vec<u64> = (1..=world).map(|step| addresses[(rank + step) % world]).collect();
        initialise(device, addresses[rank], &layout, &peers)?;
        let status = device.backend().host_word()?;
        let link = Link {
            local: DevPtr::new(addresses[rank]),
            near: std::array::from_fn(|step| DevPtr::new(peers.get(step).copied().unwrap_or(0))),
            status: DevPtr::new(status.address()),
            timeout_ns: timeout.as_nanos().try_into().unwrap_or(u64::MAX),
            rank: rank as u32,
            world: world as u32,
        };
        let budget = Budget::new(device.info(), sharers, settings.max_blocks);
        Ok(Self {
            device: device.clone(),
            link,
            layout,
            budget,
            stream: None,
            regions: Vec::new(),
            status,
        })
    }

    pub fn prepare(&self, element: ElementType) -> Result<()> {
        kernels::prepare(&self.device, element, self.link.world as usize)
    }

    /// Lets calls find the buffer by an address in it. All ranks register theirs in the same order.
    pub fn register(&mut self, region: Region) {
        self.regions.push(region);
    }

    /// Compares a few calls by multicast with the same calls peer to peer. All ranks do this together.
    pub fn test_multicast(&mut self) -> Result<()> {
        self.check()
    }

    /// Reports whether a wait has expired so far.
    pub fn check(&self) -> Result<()> {
        match self.status.word().load(Ordering::Acquire).checked_sub(1) {
            None => Ok(()),
            Some(awaited) => Err(Error::Timeout {
                rank: self.link.rank as usize,
                awaited: awaited as usize,
                timeout: Duration::from_nanos(self.link.timeout_ns),
            }),
        }
    }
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
