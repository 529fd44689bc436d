//! What a rank keeps for its collectives, beside its communicator.

use warpweld_kernels::collective::lamport::EMPTY_WORD;
use warpweld_kernels::collective::workspace::{HEADER_BYTES, WORKSPACES};

use super::algorithm::{Algorithm, AlgorithmRule};
use super::heuristics::OccupancyLimit;
use super::kernels;
use super::settings::{Settings, WorkspaceLayout};
use crate::backend::DEFAULT_STREAM;
use crate::comm::options::CommOptions;
use crate::comm::roster::Topology;
use crate::comm::workspace::Workspace;
use crate::dtype::ElementType;
use crate::ops::refusals::prepare_count;
use crate::{Device, Result};

/// The workspace's layout, and the tables that choose an algorithm and a grid.
pub(crate) struct Collectives {
    /// The element type of the group's options.
    pub element: ElementType,
    pub layout: WorkspaceLayout,
    pub budget: OccupancyLimit,
    /// A planted fault.
    #[cfg(feature = "internals")]
    pub drops_last_barriers: bool,
    /// The rules without and with `load_reduce` in effect.
    rules: [Vec<AlgorithmRule>; 2],
}

impl Collectives {
    pub fn new(
        device: &Device,
        topology: &Topology,
        settings: &Settings,
        options: &CommOptions,
    ) -> Result<Self> {
        let world = topology.size();
        let rules = |load_reduces| {
            settings.rules.clone().unwrap_or_else(|| AlgorithmRule::defaults(world, load_reduces))
        };
        Ok(Self {
            element: settings.element,
            layout: settings.layout(options, world)?,
            budget: OccupancyLimit::new(
                device.info(),
                topology.ranks_per_device(),
                options.max_blocks,
            ),
            #[cfg(feature = "internals")]
            drops_last_barriers: false,
            rules: [false, true].map(rules),
        })
    }

    /// Loads the kernels and initialises this rank's workspace. No rank may make a call before all
    /// have done this.
    pub fn initialise(&self, device: &Device, addresses: &[u64], rank: usize) -> Result<()> {
        device.compile_ahead(&kernels::all(self.element, addresses.len()));
        kernels::prepare(device, self.element, addresses.len())?;
        initialise(device, &self.layout, addresses, rank)?;
        prepare_count(device)
    }

    pub fn prepare(workspace: &Workspace, element: ElementType) -> Result<()> {
        kernels::prepare(&workspace.device, element, workspace.device_comm.world as usize)
    }

    /// What [`Algorithm::Auto`] stands for.
    pub(crate) fn rule(
        &self,
        workspace: &Workspace,
        bytes: usize,
        symmetric: bool,
    ) -> AlgorithmRule {
        let covers = |rule: &&AlgorithmRule| {
            let piece = match rule.algorithm {
                Algorithm::LamportOneShot => self.layout.one_shot,
                Algorithm::LamportTwoShot => self.layout.two_shot,
                _ => usize::MAX,
            };
            bytes <= rule.up_to[usize::from(symmetric)].min(piece)
        };
        self.rules[usize::from(workspace.load_reduce.is_some())]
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
