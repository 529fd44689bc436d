//! Finds the addresses of CUDA tensors, and keeps the events by which cudarc orders their uses.

use std::cell::Cell;
use std::sync::{Arc, Mutex};

use candle_core::cuda::cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, SyncOnDrop};
use candle_core::cuda::{CudaStorageSlice as Slice, WrapErr};
use candle_core::{CpuStorage, CudaStorage, InplaceOp1, Layout, Result, Storage, Tensor, bail};

pub type Stream = Arc<CudaStream>;

/// Uses a stream once, and waits for it. Streams that are first used at the same moment can end up in
/// one hardware queue, where ranks that share the GPU would wait for each other.
pub fn use_in_turn(stream: &CudaStream) -> Result<()> {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    stream.record_event(None).w()?.synchronize().w()
}

/// Orders `stream` behind other streams' uses of a tensor, and returns the address of its storage.
pub fn begin_use(tensor: &Tensor, is_written: bool, stream: &CudaStream) -> Result<u64> {
    // The guard would record the use now, but the kernel has not been enqueued yet.
    Use { stream, end: |guard| std::mem::forget(guard), address: Cell::new(0) }
        .of(tensor, is_written)
}

/// Makes other streams' later uses of a tensor wait for what `stream` has been given so far.
pub fn record_use(tensor: &Tensor, is_written: bool, stream: &CudaStream) -> Result<()> {
    Use { stream, end: |guard| drop(guard), address: Cell::new(0) }.of(tensor, is_written).map(drop)
}

struct Use<'a> {
    stream: &'a CudaStream,
    /// Takes cudarc's guard, whose drop records an event.
    end: fn(SyncOnDrop<'_>),
    address: Cell<u64>,
}

/// Calls `$method` on a storage's slice, whatever its type.
macro_rules! pointer {
    ($slice:expr, $method:ident, $stream:expr) => {
        match $slice {
            Slice::F16(slice) => slice.$method($stream),
            Slice::BF16(slice) => slice.$method($stream),
            Slice::F32(slice) => slice.$method($stream),
            Slice::F8E4M3(slice) => slice.$method($stream),
            Slice::U8(slice) | Slice::F8E8M0(slice) => slice.$method($stream),
            Slice::I32(slice) => slice.$method($stream),
            Slice::U32(slice) => slice.$method($stream),
            _ => bail!("no kernel takes this type"),
        }
    };
}

impl Use<'_> {
    fn of(&self, tensor: &Tensor, is_written: bool) -> Result<u64> {
        if is_written {
            // Only an operation in place gets a mutable storage.
            tensor.inplace_op1(self)?;
        } else {
            let (storage, _) = tensor.storage_and_layout();
            let Storage::Cuda(storage) = &*storage else { bail!("the tensor is not on a GPU") };
            self.take(pointer!(&storage.slice, device_ptr, self.stream));
        }
        Ok(self.address.get())
    }

    fn take(&self, (address, guard): (u64, SyncOnDrop<'_>)) {
        self.address.set(address);
        (self.end)(guard);
    }
}

impl InplaceOp1 for Use<'_> {
    fn name(&self) -> &'static str {
        "warpweld"
    }

    fn cpu_fwd(&self, _: &mut CpuStorage, _: &Layout) -> Result<()> {
        bail!("the tensor is not on a GPU")
    }

    fn cuda_fwd(&self, storage: &mut CudaStorage, _: &Layout) -> Result<()> {
        self.take(pointer!(&mut storage.slice, device_ptr_mut, self.stream));
        Ok(())
    }
}
