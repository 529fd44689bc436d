//! One simulated GPU. Its memory, copies and streams have modules of their own.

use super::machine::Machine;
use crate::fault::Fault;
use crate::traffic::Traffic;

/// One GPU of a machine. Clones are the same GPU.
#[derive(Clone)]
pub struct Gpu {
    pub(crate) machine: Machine,
    pub(crate) index: usize,
}

impl Machine {
    /// Adds a GPU.
    pub fn add_gpu(&self) -> Gpu {
        let mut state = self.state();
        state.traffic.push(Traffic::default());
        Gpu { machine: self.clone(), index: state.traffic.len() - 1 }
    }
}

impl Gpu {
    /// The machine that this GPU belongs to.
    pub fn machine(&self) -> &Machine {
        &self.machine
    }

    /// Waits for all streams of this GPU. It returns a sticky fault, or a race of the awaited work.
    pub fn synchronize(&self) -> Result<(), Fault> {
        self.machine.synchronize(|_, gpu| gpu == self.index)
    }

    /// Waits for all streams of this GPU, but leaves races for a later wait to return. Use it where an error
    /// could not reach the user, as in a destructor. It fails only if the machine has stopped.
    pub fn wait_idle(&self) -> Result<(), Fault> {
        self.machine.wait_for_streams(|_, gpu| gpu == self.index).0.check()
    }

    /// The link traffic that this GPU's kernels have caused so far.
    pub fn traffic(&self) -> Traffic {
        self.machine.state().traffic[self.index]
    }
}
