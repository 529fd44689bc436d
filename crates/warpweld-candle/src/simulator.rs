//! Copies CPU tensors to the simulator and back.

use std::ops::Range;

use candle_core::{CpuStorage, InplaceOp1, Layout, Storage, Tensor, bail};
use warpweld::{Buffer, Device};

use crate::error::Result;

/// A copy starts at a multiple of this, so that a view is aligned as it would be on a GPU.
const ALIGNMENT: usize = 256;

/// Evaluates `$body` with `$values` as the vector in a storage.
macro_rules! with_values {
    ($storage:expr, |$values:ident| $body:expr) => {
        match $storage {
            CpuStorage::F16($values) => $body,
            CpuStorage::BF16($values) => $body,
            CpuStorage::F32($values) => $body,
            CpuStorage::F8E4M3($values) => $body,
            CpuStorage::U8($values) | CpuStorage::F8E8M0($values) => $body,
            CpuStorage::I32($values) => $body,
            CpuStorage::U32($values) => $body,
            _ => bail!("no kernel takes this type"),
        }
    };
}

/// Copies `span` of a tensor's storage. Also returns the device address of the span's start.
pub fn upload(device: &Device, tensor: &Tensor, span: Range<usize>) -> Result<(Buffer<u8>, u64)> {
    let (storage, _) = tensor.storage_and_layout();
    let lead = span.start % ALIGNMENT;
    let copy = device.upload(&bytes(&storage)?[span.start - lead..span.end])?;
    let address = copy.view([copy.len()])?.address() + lead as u64;
    Ok((copy, address))
}

/// Overwrites a tensor's elements, and nothing between them, from what [`upload`] made of it.
pub fn copy_back(tensor: &Tensor, copy: &[u8]) -> Result<()> {
    Ok(tensor.inplace_op1(&CopyBack { tensor, copy })?)
}

fn bytes(storage: &Storage) -> candle_core::Result<&[u8]> {
    let Storage::Cpu(storage) = storage else { bail!("the tensor is not on the CPU") };
    // SAFETY: these are all plain numbers, with no padding.
    Ok(with_values!(storage, |values| unsafe {
        std::slice::from_raw_parts(values.as_ptr().cast(), size_of_val(&**values))
    }))
}

struct CopyBack<'a> {
    tensor: &'a Tensor,
    copy: &'a [u8],
}

impl InplaceOp1 for CopyBack<'_> {
    fn name(&self) -> &'static str {
        "warpweld"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> candle_core::Result<()> {
        // SAFETY: these are all plain numbers, of which any bits are valid.
        let bytes: &mut [u8] = with_values!(storage, |values| unsafe {
            std::slice::from_raw_parts_mut(values.as_mut_ptr().cast(), size_of_val(&**values))
        });
        let size = self.tensor.dtype().size_in_bytes();
        let origin = layout.start_offset() * size / ALIGNMENT * ALIGNMENT;
        for start in self.tensor.strided_index().map(|index| index * size) {
            bytes[start..][..size].copy_from_slice(&self.copy[start - origin..][..size]);
        }
        Ok(())
    }
}
