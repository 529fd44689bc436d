//! Copies CPU tensors into the simulator's memory before a call, and its results back afterwards.
//!
//! Tensors that share bytes share their copy, and each keeps its strides and its alignment. So the library
//! makes the checks, and chooses the kernels, that it would for the same tensors on a GPU.

use std::ops::Range;
use std::ptr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;
use warpweld::{Buffer, Device, TensorRef};

use crate::error::raise;
use crate::tensor::overlap::span;

/// A copy has the same address as its original, modulo this number. PyTorch aligns CPU tensors to it.
const ALIGNMENT: usize = 64;

/// Host memory that the simulator can address, and the simulator's address of its first byte.
static ALIASES: Mutex<Vec<(Range<usize>, u64)>> = Mutex::new(Vec::new());

fn aliases() -> MutexGuard<'static, Vec<(Range<usize>, u64)>> {
    ALIASES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Keeps an [`alias`] in force.
pub(crate) struct Alias(Range<usize>);

/// Says that the bytes `host` are the simulator's memory at `address`. Tensors there are not copied.
pub(crate) fn alias(host: Range<usize>, address: u64) -> Alias {
    aliases().push((host.clone(), address));
    Alias(host)
}

impl Drop for Alias {
    fn drop(&mut self) {
        aliases().retain(|(host, _)| *host != self.0);
    }
}

fn aliased(host: usize) -> Option<u64> {
    let aliases = aliases();
    let (range, address) = aliases.iter().find(|(range, _)| range.contains(&host))?;
    Some(address + (host - range.start) as u64)
}

/// A copy of the bytes `host`, which starts at `host.start % ALIGNMENT` in its buffer.
struct Region {
    host: Range<usize>,
    buffer: Buffer<u8>,
    address: u64,
}

impl Region {
    fn offset(&self, host: usize) -> usize {
        self.host.start % ALIGNMENT + (host - self.host.start)
    }

    /// Where the host can reach the copy of its byte `host`.
    fn copy_of(&self, host: usize) -> *mut u8 {
        let base = self.buffer.host_pointer().expect("the simulator's memory is on the host");
        base.as_ptr().wrapping_add(self.offset(host))
    }
}

/// The copies of one call's tensors.
pub(crate) struct Staging(Vec<Region>);

impl Staging {
    /// Copies `tensors` to a simulated device.
    ///
    /// # Safety
    /// The tensors' addresses must be those of live host memory.
    pub unsafe fn new<'a>(
        device: &Device,
        tensors: impl Iterator<Item = TensorRef<'a>>,
    ) -> PyResult<Self> {
        let mut spans: Vec<_> = tensors.map(|tensor| span(&tensor)).collect();
        spans.retain(|span| !span.is_empty() && aliased(span.start).is_none());
        spans.sort_by_key(|span| span.start);
        spans.dedup_by(|next, merged| {
            let overlaps = next.start < merged.end;
            if overlaps {
                merged.end = merged.end.max(next.end);
            }
            overlaps
        });
        let copy = |host: Range<usize>| {
            let buffer = device.zeros::<u8>(host.start % ALIGNMENT + host.len())?;
            let address = buffer.view([buffer.len()])?.address();
            let region = Region { host: host.clone(), buffer, address };
            let original = ptr::with_exposed_provenance(host.start);
            // SAFETY: the caller has promised the original, and no kernel knows the new buffer yet.
            unsafe { ptr::copy_nonoverlapping(original, region.copy_of(host.start), host.len()) };
            Ok(region)
        };
        spans.into_iter().map(copy).collect::<Result<_, _>>().map(Self).map_err(raise)
    }

    fn region(&self, host: usize) -> Option<&Region> {
        self.0.iter().find(|region| region.host.contains(&host))
    }

    /// One of the tensors, as the simulator sees it. It is valid for as long as `self` lives.
    pub fn on_device(&self, tensor: TensorRef<'static>) -> PyResult<TensorRef<'static>> {
        let host = tensor.address() as usize;
        let copied = self.region(host).map(|region| region.address + region.offset(host) as u64);
        // Only an empty tensor is neither copied nor aliased.
        let address = copied.or_else(|| aliased(host)).unwrap_or(tensor.address());
        // SAFETY: the copy has the original's layout, and the simulator checks every access.
        unsafe { TensorRef::from_raw(address, tensor.dtype(), tensor.shape(), tensor.strides()) }
            .map_err(raise)
    }

    /// Copies the elements of one of the tensors back. The gaps between them may belong to another thread.
    ///
    /// # Safety
    /// The tensor must still be alive, and the call's kernels must have ended.
    pub unsafe fn copy_back(&self, tensor: &TensorRef<'_>) {
        let span = span(tensor);
        let Some(region) = self.region(span.start).filter(|_| !span.is_empty()) else { return };
        let (bytes, mut starts) = (tensor.dtype().bytes(), vec![span.start]);
        let mut axes: Vec<_> = tensor.strides().iter().zip(tensor.shape()).collect();
        axes.sort();
        // A run is as many elements as lie next to each other.
        let mut run = 1;
        for (&stride, &length) in axes {
            if stride == run {
                run *= length;
            } else {
                let repeat = |&start: &usize| (0..length).map(move |i| start + i * stride * bytes);
                starts = starts.iter().flat_map(repeat).collect();
            }
        }
        for start in starts {
            let original = ptr::with_exposed_provenance_mut(start);
            // SAFETY: each run lies within the tensor, which the caller has promised, and so within its copy.
            unsafe { ptr::copy_nonoverlapping(region.copy_of(start), original, run * bytes) };
        }
    }
}
