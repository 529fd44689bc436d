//! What a rank keeps for its collectives, beside its communicator.

use warpweld_kernels::batch::Divisor;
use warpweld_kernels::collective::lamport::SENTINEL;
use warpweld_kernels::collective::workspace::{HEADER_BYTES, WORKSPACES};

use super::algorithm::{Algorithm, AlgorithmRule};
use super::heuristics::OccupancyLimit;
use super::kernels;
use super::settings::{Settings, WorkspaceLayout};
use crate::backend::DEFAULT_STREAM;
use crate::comm::options::CommOptions;
use crate::comm::topology::Topology;
use crate::comm::workspace::Workspace;
use crate::device::Device;
use crate::dtype::ElementType;
use crate::error::Result;
use crate::ops::moe;
use crate::ops::refusals::prepare_count;

/// The workspace's layout, and the tables that choose an algorithm and a grid.
pub(crate) struct Collectives {
    /// The element type of the group's options.
    pub element: ElementType,
    pub layout: WorkspaceLayout,
    /// The number of ranks, as kernels divide by it.
    pub(super) world: Divisor,
    /// How much of the GPU a kernel may fill.
    pub(super) occupancy: OccupancyLimit,
    /// The table of [`Algorithm::Auto`]: first for a group in which the switch does not sum, and then for
    /// one in which it does. Which of the two a group is, it learns only during its set-up.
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
            world: Divisor::new(world as u32),
            occupancy: OccupancyLimit::new(
                device.info(),
                topology.ranks_per_device(),
                options.max_blocks,
            ),
            rules: [false, true].map(rules),
        })
    }

    /// Loads the kernels and initialises this rank's workspace. No rank may make a call before all
    /// have done this.
    pub fn initialise(&self, device: &Device, addresses: &[u64], rank: usize) -> Result<()> {
        let mut entries = kernels::all(self.element, addresses.len());
        entries.extend(moe::kernels::plain(self.element));
        device.compile_ahead(&entries);
        kernels::prepare(device, self.element, addresses.len())?;
        moe::kernels::prepare_plain(device, self.element)?;
        initialise_workspace(device, &self.layout, addresses, rank)?;
        prepare_count(device)
    }

    /// The first rule that covers a message of this many bytes, whose input may be `symmetric`.
    pub(super) fn rule(
        &self,
        workspace: &Workspace,
        bytes: usize,
        symmetric: bool,
    ) -> AlgorithmRule {
        let covers = |rule: &&AlgorithmRule| {
            let one_piece = match rule.algorithm {
                Algorithm::LamportOneShot => self.layout.one_shot,
                Algorithm::LamportTwoShot => self.layout.two_shot,
                _ => usize::MAX,
            };
            bytes <= rule.up_to[usize::from(symmetric)].min(one_piece)
        };
        self.rules[usize::from(workspace.load_reduce.is_some())]
            .iter()
            .find(covers)
            .copied()
            .unwrap_or(AlgorithmRule::new(Algorithm::TwoShot, bytes))
    }
}

/// Writes the table of all ranks' workspaces into a zeroed header, and empties the Lamport slots.
fn initialise_workspace(
    device: &Device,
    layout: &WorkspaceLayout,
    addresses: &[u64],
    rank: usize,
) -> Result<()> {
    let (mut header, table) = (vec![0; HEADER_BYTES as usize], bytemuck::cast_slice(addresses));
    header[WORKSPACES as usize..][..table.len()].copy_from_slice(table);
    let (workspace, slots) = (addresses[rank], layout.slots[0]);
    let slot_words = (layout.areas[0] - slots) as usize / size_of::<u32>();
    // SAFETY: the workspace was allocated for this layout, and no kernel uses it before all ranks
    // have agreed that they are ready.
    unsafe {
        device.backend().write(DEFAULT_STREAM, workspace, &header)?;
        device.backend().fill(DEFAULT_STREAM, workspace + slots, SENTINEL, slot_words)
    }
}
