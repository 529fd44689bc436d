//! Compiles the exchange by which ranks learn the addresses of each other's inputs and outputs.

use std::collections::BTreeMap;

use bytemuck::Zeroable;
use warpweld_kernels::plan::{CodeWord, MAILBOX_BYTES, Opcode};
use warpweld_plan::program::Step;

use super::compiler::{CompileTarget, Compiler};
use crate::ops::executor::bytecode::Instruction;
use crate::ops::executor::steps;

impl Compiler<'_> {
    fn mailbox(&self, reader: u32, buffer_index: u32) -> CodeWord {
        let mailboxes = self.target.layout.mailboxes;
        CodeWord {
            value: self.workspace(reader)
                + mailboxes.start
                + u64::from(buffer_index) * MAILBOX_BYTES,
            stride: mailboxes.stride,
            ..CodeWord::zeroed()
        }
    }

    /// Makes block 0 send the addresses of this rank's buffers to the peers that access them.
    pub(super) fn send_addresses(&mut self) {
        let CompileTarget { rank, staging: None, .. } = self.target else { return };
        let mut mailboxes = Vec::new();
        for (buffer_type, pairs) in
            self.accesses.caller_buffers.iter().enumerate().filter(|_| self.location.block == 0)
        {
            for &(reader, _) in pairs.iter().filter(|&&(_, owner)| owner == rank) {
                let to = self.mailbox(reader, buffer_index(rank, buffer_type));
                mailboxes.push(CodeWord { args: [buffer_index(reader, buffer_type), 0], ..to });
            }
        }
        if !mailboxes.is_empty() {
            self.assembler.push(Instruction::new(Opcode::SEND_ADDRESSES, mailboxes));
        }
    }

    /// Receives the addresses of the peers' buffers that these steps access.
    pub(super) fn receive_addresses(&mut self, steps: &[Step]) {
        let CompileTarget { rank, staging: None, .. } = self.target else { return };
        let sides = steps::flatten(steps)
            .filter_map(|step| steps::ranges(&step.action))
            .flat_map(|(sides, _)| sides);
        let used = sides.flat_map(|ranges| steps::resolve(self.program, ranges));
        let used = used.filter(|resolved| resolved.is_callers() && resolved.owner != rank);
        let needed: BTreeMap<_, _> = used
            .map(|resolved| {
                (buffer_index(resolved.owner, resolved.buffer_type as usize), resolved.owner)
            })
            .collect();
        if !needed.is_empty() {
            let mailboxes = needed
                .into_iter()
                .map(|(buffer_index, owner)| {
                    self.with_wait_id(self.mailbox(rank, buffer_index), buffer_index, Some(owner))
                })
                .collect();
            self.assembler.push(Instruction::new(Opcode::RECEIVE_ADDRESSES, mailboxes));
            self.timestamp(Some(self.location));
            // Addresses are resolved when a page is loaded, so the steps that use them start a new
            // page.
            self.assembler.new_page();
        }
    }
}

/// Returns the index of a rank's input or output among the mailboxes, and among the variables of
/// the peers.
fn buffer_index(rank: u32, buffer_type: usize) -> u32 {
    2 * rank + buffer_type as u32
}
