//! The state of the bytecode compiler, and the helpers that all kinds of step use.

use std::collections::BTreeMap;

use warpweld_kernels::plan::CodeWord;
use warpweld_plan::program::{Program, Rank};

use crate::comm::p2p_domains::P2pDomains;
use crate::ops::executor::access_map::AccessMap;
use crate::ops::executor::bytecode::Assembler;
use crate::ops::executor::error_flag::{OpLocation, Wait};
use crate::ops::executor::timeline::Timeline;
use crate::ops::executor::workspace::PlanLayout;

/// The rank and the memory that a plan is compiled for.
#[derive(Clone, Copy)]
pub(in crate::ops::executor) struct CompileTarget<'a> {
    pub rank: u32,
    pub domains: &'a P2pDomains,
    pub layout: PlanLayout,
    /// The offsets of the staging buffers, if every buffer that peers access is always staged.
    /// Ranks then need not exchange addresses.
    pub staging: Option<[u64; 2]>,
    /// The workspaces' multicast address, if NVLS may be used.
    pub multicast: Option<u64>,
    pub has_proxy: bool,
}

pub(in crate::ops::executor) struct Compiler<'a> {
    pub(super) program: &'a Program,
    pub(super) rank_program: &'a Rank,
    pub(super) accesses: &'a AccessMap,
    pub(super) target: CompileTarget<'a>,
    pub(super) assembler: Assembler,
    /// The waits that the wait ids in the bytecode refer to. Ids count from 1.
    pub(super) waits: &'a mut Vec<Wait>,
    pub(super) timeline: Option<&'a mut Timeline>,
    /// The op that is being compiled.
    pub(super) location: OpLocation,
    /// The unit of the pipeline that is being compiled.
    pub(super) unit: Option<u64>,
    /// The flags of every move.
    pub(super) move_flags: u32,
    /// The further flags of a move with packets.
    pub(super) packet_flags: u32,
    /// The flags, at this point of the block, of a signal whose counter no other block shares.
    pub(super) signal_flags: u32,
    /// Whether several blocks add to a counter, by the offset of this rank's end of it.
    pub(super) is_contended: BTreeMap<u64, bool>,
    /// The rank that stores each range of this rank's packets, by its first chunk.
    pub(super) senders: BTreeMap<u32, u32>,
}

impl Compiler<'_> {
    /// When tracing, takes a timestamp at the end of an op or at the start of the block.
    pub(super) fn timestamp(&mut self, ended: Option<OpLocation>) {
        if let Some(timeline) = &mut self.timeline {
            self.assembler.push(timeline.timestamp(self.location.block, ended));
        }
    }

    /// Sets an operand's argument, and gives it a new wait id for a timeout to report.
    pub(super) fn with_wait_id(
        &mut self,
        code_word: CodeWord,
        arg: u32,
        awaited: Option<u32>,
    ) -> CodeWord {
        self.waits.push(Wait { location: self.location, awaited });
        CodeWord { args: [arg, self.waits.len() as u32], ..code_word }
    }

    /// Returns the address of a rank's workspace. For a rank that is not mapped it returns 0, so
    /// the proxy receives a plain offset.
    pub(super) fn workspace(&self, rank: u32) -> u64 {
        self.target.domains.addresses[rank as usize].unwrap_or(0)
    }
}
