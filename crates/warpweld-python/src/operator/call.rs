//! Runs one call on the device of its tensors: a GPU, or the simulator.

use pyo3::prelude::*;
use warpweld::{Buffer, DType, Device, StreamRef, TensorMut};

use crate::device::{self, Kind, Opened, Simulated};
use crate::error::{raise, refuse};
use crate::staging::Staging;
use crate::tensor::{Operand, Place};
use crate::torch::Torch;
use crate::wait::interruptible;

/// What an operator's function launches its kernels through.
pub(crate) struct Call<'py> {
    pub py: Python<'py>,
    pub device: &'static Device,
    opened: &'static Opened,
    /// Scratch from PyTorch. Its allocator reuses memory only in stream order, so this can go at the launch.
    tensors: Vec<Bound<'py, PyAny>>,
    /// Scratch on the simulator.
    buffers: Vec<Buffer<u8>>,
}

impl<'py> Call<'py> {
    /// Runs `launch` on the current stream, without the GIL: a kernel's first launch compiles it.
    pub fn launch(
        &self,
        launch: impl FnOnce(&Device, StreamRef<'_>) -> warpweld::Result<()> + Send,
    ) -> PyResult<()> {
        let (device, stream) = (self.device, self.opened.stream(self.py)?);
        self.py.detach(|| launch(device, stream)).map_err(raise)
    }

    /// A vector of bytes for the call's kernels. It must not be used after the operator's function returns.
    pub fn scratch<'a>(&mut self, bytes: usize) -> PyResult<TensorMut<'a>> {
        let address = if let Kind::Gpu { ordinal } = self.opened.kind {
            let tensor = Torch::get(self.py)?.empty(self.py, ordinal, bytes)?;
            self.tensors.push_mut(tensor).call_method0("data_ptr")?.extract()?
        } else {
            let buffer = self.device.zeros(bytes).map_err(raise)?;
            self.buffers.push_mut(buffer).view([bytes]).map_err(raise)?.address()
        };
        // SAFETY: the memory is new, and `self` keeps it for as long as the kernels need.
        unsafe { TensorMut::from_raw(address, DType::U8, &[bytes], &[1]) }.map_err(raise)
    }

    /// Gives `launch` the operands as their device sees them. The operator writes those that `written` marks.
    ///
    /// # Safety
    /// The operands must be memory at `place` that stays alive until this returns.
    pub(super) unsafe fn run(
        py: Python<'py>,
        place: Place,
        operands: &[Operand<'static>],
        written: impl Iterator<Item = bool>,
        launch: impl FnOnce(&mut Self, &[Operand<'static>]) -> PyResult<()>,
    ) -> PyResult<()> {
        if place.0.is_none() && !device::is_simulating() {
            let remedy = "move it to a GPU, or make the call within `with warpweld.simulator():`";
            return Err(refuse(operands[0].name, format!("is on the CPU; {remedy}")));
        }
        let opened = device::open(place.0)?;
        let mut call =
            Self { py, device: &opened.device, opened, tensors: Vec::new(), buffers: Vec::new() };
        match &opened.kind {
            Kind::Gpu { .. } => launch(&mut call, operands),
            // SAFETY: the caller has promised live host memory.
            Kind::Simulated(simulated) => unsafe {
                call.simulate(simulated, operands, written, launch)
            },
        }
    }

    /// # Safety
    /// The operands must be host memory that stays alive until this returns.
    unsafe fn simulate(
        mut self,
        simulated: &'static Simulated,
        operands: &[Operand<'static>],
        written: impl Iterator<Item = bool>,
        launch: impl FnOnce(&mut Self, &[Operand<'static>]) -> PyResult<()>,
    ) -> PyResult<()> {
        let (device, turn) = (self.device, simulated.turn(self.py)?);
        // SAFETY: the caller has promised the memory.
        let staging = unsafe { Staging::new(device, operands.iter().map(|operand| operand.view)) }?;
        let staged = |operand: &Operand<'static>| {
            staging.on_device(operand.view).map(|view| Operand { view, ..*operand })
        };
        launch(&mut self, &operands.iter().map(staged).collect::<PyResult<Vec<_>>>()?)?;
        let scratch = self.buffers;
        // Freeing the copies waits for the device, so the turn lasts until they are gone.
        let (_turn, staging, outcome) = interruptible(self.py, move || {
            let outcome = simulated.stream.synchronize();
            // The call itself reports its failure, so later calls need not.
            device.clear_error();
            drop(scratch);
            (turn, staging, outcome)
        })?;
        // A failed call's outputs are NaN, and those go back too.
        for (operand, _) in operands.iter().zip(written).filter(|&(_, is_written)| is_written) {
            // SAFETY: the caller has promised the memory, and the stream has been waited for.
            unsafe { staging.copy_back(&operand.view) };
        }
        outcome.map_err(raise)
    }
}
