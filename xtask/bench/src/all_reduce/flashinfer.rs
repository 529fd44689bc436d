//! FlashInfer's one-shot all-reduce, through the C function in flashinfer.cu.

use std::ffi::c_void;
use std::path::Path;

use anyhow::{Result, ensure};
use warpweld::{Buffer, Device, Stream, bf16};

use super::case::Case;
use super::operands::{EPS, Operands};
use crate::peer_library::{self, address};

pub const NAME: &str = "FlashInfer 0.6.8.post1 one-shot";
const LAMPORT_SLOTS: usize = 3;

/// The arguments of the C function. It matches `Call` in flashinfer.cu.
#[repr(C)]
struct Call {
    table: u64,
    input: u64,
    sum: u64,
    residual: u64,
    residual_out: u64,
    gamma: u64,
    codes: u64,
    decode_scale: u64,
    stream: *mut c_void,
    eps: f32,
    ranks: u32,
    rank: u32,
    tokens: u32,
    hidden: u32,
    trigger_at_end: u32,
}

pub struct FlashInfer {
    one_shot: unsafe extern "C" fn(&Call) -> i32,
}

impl FlashInfer {
    pub fn load(folder: &Path) -> Result<Option<Self>> {
        // SAFETY: the library is built from flashinfer.cu, whose function has this signature.
        let entry = unsafe { peer_library::function(folder, "flashinfer", "flashinfer_one_shot") }?;
        Ok(entry.map(|one_shot| Self { one_shot }))
    }

    /// # Safety
    /// The workspace and the operands were made for this case, and outlive the kernel.
    pub unsafe fn launch(
        &self,
        case: Case,
        (workspace, rank): (&Workspace, usize),
        operands: &Operands,
        trigger_at_end: bool,
        stream: &Stream,
    ) -> Result<()> {
        let if_fused = |address| if case.fused { address } else { 0 };
        let call = Call {
            table: address(&workspace.tables[rank]),
            input: address(&operands.input),
            sum: if case.fused { 0 } else { address(&operands.sum) },
            residual: if_fused(address(&operands.residual)),
            residual_out: if_fused(address(&operands.sum)),
            gamma: if_fused(address(&operands.gamma)),
            codes: if_fused(address(&operands.codes)),
            decode_scale: if_fused(address(&operands.scale)),
            stream: stream.as_raw(),
            eps: EPS,
            ranks: case.ranks as u32,
            rank: rank as u32,
            tokens: case.tokens as u32,
            hidden: case.hidden as u32,
            trigger_at_end: trigger_at_end.into(),
        };
        // SAFETY: `call` holds addresses in the workspace and the operands, which the caller made for
        // this case and keeps alive.
        let status = unsafe { (self.one_shot)(&call) };
        ensure!(status == 0, "FlashInfer's launch failed with CUDA error {status}");
        Ok(())
    }
}

/// Every rank's table of pointers, and the buffers that the tables point to.
pub struct Workspace {
    tables: Vec<Buffer<u64>>,
    _lamport_buffers: Vec<Buffer<bf16>>,
    _counters: Vec<Buffer<u32>>,
}

impl Workspace {
    pub fn new(device: &Device, case: Case) -> Result<Self> {
        let slot = case.ranks * case.tokens * case.hidden;
        let (mut lamport_buffers, mut counters) = (Vec::new(), Vec::new());
        for _ in 0..case.ranks {
            lamport_buffers.push(device.upload(&vec![bf16::NEG_ZERO; LAMPORT_SLOTS * slot])?);
            counters.push(device.upload(&[0, 0, 0, (slot * size_of::<bf16>()) as u32, 0])?);
        }
        let table = |counters| {
            // The first two rows of the table serve only the two-shot.
            let mut table = vec![0; 2 * case.ranks];
            table.extend(lamport_buffers.iter().map(address).chain([address(counters)]));
            device.upload(&table)
        };
        let tables = counters.iter().map(table).collect::<Result<_, _>>()?;
        Ok(Self { tables, _lamport_buffers: lamport_buffers, _counters: counters })
    }
}
