//! What a rank keeps between calls.

use std::any::Any;
use std::ops::Range;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use warpweld_kernels::collective::lamport::EMPTY_WORD;
use warpweld_kernels::collective::workspace::{HEADER_BYTES, WORKSPACES};
use warpweld_kernels::collective::{DeviceComm, Header};
use warpweld_simt::global::DevPtr;

use super::heuristics::OccupancyLimit;
use super::settings::WorkspaceLayout;
use super::status::Status;
use super::{Accumulation, Algorithm, AlgorithmRule, Settings, kernels};
use crate::backend::DEFAULT_STREAM;
use crate::device::LastStream;
use crate::device::failures::Watched;
use crate::dtype::ElementType;
use crate::{Device, Error, Result};

/// Every rank's workspace, as this rank's kernels reach it.
pub(crate) struct Workspaces<'a> {
    pub rank: usize,
    /// By rank.
    pub addresses: &'a [u64],
    /// Their multicast view, if the group uses one.
    pub multicast: Option<u64>,
    /// Ranks of the group on this GPU.
    pub ranks_per_device: u32,
}

/// A symmetric buffer, as this rank's kernels reach it.
pub(crate) struct Region {
    /// This rank's copy.
    pub bytes: Range<u64>,
    /// Device memory with the address of every rank's copy, by rank, and then the address at which each
    /// rank sees this one's.
    pub table: u64,
    pub multicast: Option<u64>,
    /// Dead once the buffer is gone.
    pub owner: Weak<dyn Any + Send + Sync>,
}

pub(crate) struct Collectives {
    pub(super) device: Device,
    pub(super) element: ElementType,
    pub(super) link: DeviceComm,
    pub(super) layout: WorkspaceLayout,
    pub(super) budget: OccupancyLimit,
    /// `None` also without multicast.
    pub load_reduce: Option<Accumulation>,
    /// Each with a number that is the same on all ranks.
    pub(super) regions: Vec<(u64, Region)>,
    /// Whether sums wait in a slot for their [`Deferred`](super::Deferred).
    pub(super) defers: bool,
    pub stream: LastStream,
    /// A planted fault.
    #[cfg(feature = "internals")]
    pub drops_last_barriers: bool,
    rules: Vec<AlgorithmRule>,
    regions_made: u64,
    pub(super) status: Arc<Watched<Status>>,
}

impl Collectives {
    /// Loads the kernels and initialises this rank's workspace. No rank may make a call before all
    /// have done this.
    pub fn new(
        device: &Device,
        settings: &Settings,
        timeout: Duration,
        Workspaces { rank, addresses, multicast, ranks_per_device }: Workspaces<'_>,
    ) -> Result<Self> {
        let world = addresses.len();
        let layout = settings.layout(world)?;
        device.compile_ahead(&kernels::all(settings.element, world));
        kernels::prepare(device, settings.element, world)?;
        initialise(device, &layout, addresses, rank)?;
        crate::group::prepare_count(device)?;
        let word = device.backend().host_words(1)?;
        let link = DeviceComm {
            local: DevPtr::new(addresses[rank]),
            multicast: DevPtr::new(multicast.unwrap_or(0)),
            near: std::array::from_fn(|step| DevPtr::new(addresses[(rank + 1 + step) % world])),
            status: DevPtr::new(word.address()),
            timeout_ns: timeout.as_nanos().try_into().unwrap_or(u64::MAX),
            rank: rank as u32,
            world: world as u32,
        };
        let load_reduce = multicast.and(settings.load_reduce);
        let defaults = || AlgorithmRule::defaults(world, load_reduce.is_some());
        Ok(Self {
            device: device.clone(),
            element: settings.element,
            link,
            layout,
            budget: OccupancyLimit::new(device.info(), ranks_per_device, settings.max_blocks),
            load_reduce,
            regions: Vec::new(),
            defers: false,
            stream: LastStream::default(),
            #[cfg(feature = "internals")]
            drops_last_barriers: false,
            rules: settings.rules.clone().unwrap_or_else(defaults),
            regions_made: 0,
            status: device.watch(Status {
                word,
                rank,
                timeout_ns: link.timeout_ns.into(),
                broken: OnceLock::new(),
            }),
        })
    }

    pub fn prepare(&self, element: ElementType) -> Result<()> {
        kernels::prepare(&self.device, element, self.link.world as usize)
    }

    /// Lets calls find the buffer by an address in it. All ranks register theirs in the same order.
    pub fn register(&mut self, region: Region) {
        self.regions.retain(|(_, region)| region.owner.strong_count() > 0);
        self.regions_made += 1;
        self.regions.push((self.regions_made, region));
    }

    /// The symmetric buffer that has all these bytes, and its number.
    pub fn region_of(&self, bytes: Range<u64>) -> Option<&(u64, Region)> {
        self.regions.iter().find(|(_, region)| {
            region.bytes.start <= bytes.start
                && bytes.end <= region.bytes.end
                && region.owner.strong_count() > 0
        })
    }

    /// Reports whether a wait or a launch has failed so far.
    pub fn check(&self) -> Result<()> {
        // A live `Deferred` borrows the group, so whoever gets here has forgotten it.
        if self.defers {
            let problem = "holds the sums of a `Deferred` that was forgotten; make a new group";
            self.status.broken.get_or_init(|| Error::argument("group", problem));
        }
        self.status.check()
    }

    pub fn has_failed(&self) -> bool {
        self.status.is_set()
    }

    pub fn header(&self) -> Header {
        Header(self.link.local)
    }

    /// What [`Algorithm::Auto`] stands for.
    pub(super) fn rule(&self, bytes: usize, symmetric: bool) -> AlgorithmRule {
        let covers = |rule: &&AlgorithmRule| {
            let piece = match rule.algorithm {
                Algorithm::LamportOneShot => self.layout.one_shot,
                Algorithm::LamportTwoShot => self.layout.two_shot,
                _ => usize::MAX,
            };
            bytes <= rule.up_to[usize::from(symmetric)].min(piece)
        };
        self.rules
            .iter()
            .find(covers)
            .copied()
            .unwrap_or(AlgorithmRule::new(Algorithm::TwoShot, bytes))
    }
}

fn initialise(
    device: &Device,
    layout: &WorkspaceLayout,
    addresses: &[u64],
    rank: usize,
) -> Result<()> {
    let (mut header, table) = (vec![0; HEADER_BYTES as usize], bytemuck::cast_slice(addresses));
    header[WORKSPACES as usize..][..table.len()].copy_from_slice(table);
    let (workspace, slots) = (addresses[rank], layout.slots[0]);
    let slot_words = (layout.areas[0] - slots) as usize / size_of::<u32>();
    // SAFETY: the workspace has this layout, and no rank uses it before all have agreed.
    unsafe {
        device.backend().write(DEFAULT_STREAM, workspace, &header)?;
        device.backend().fill(DEFAULT_STREAM, workspace + slots, EMPTY_WORD, slot_words)
    }
}
