//! Buffers of which every rank has a copy.

use std::sync::{Arc, Weak};

use super::replica::Replica;
use super::symmetric::Symmetric;
use crate::backend::Memory;
#[cfg(feature = "internals")]
use crate::{Buffer, Error, Result, backend::DEFAULT_STREAM};

pub(super) struct Copies {
    /// Declared first, because dropping it waits for the kernels that read the table.
    pub symmetric: Symmetric,
    pub table: Box<dyn Memory>,
}

/// Keeps the copies of a buffer that ranks of one process share until they are next together.
/// Whoever dropped it last would otherwise free them all, and wait on each GPU for a kernel that may
/// be waiting for this very rank.
pub(super) struct Hold {
    pub buffer: Weak<Copies>,
    pub _replicas: Vec<Arc<Replica>>,
}

impl Memory for Arc<Copies> {
    fn address(&self) -> u64 {
        self.symmetric.own.memory.address()
    }
}

/// Reads every rank's copy, at the addresses that kernels are given.
#[cfg(feature = "internals")]
pub fn read_copies<T: bytemuck::Pod>(buffer: &Buffer<T>) -> Result<Vec<Vec<T>>> {
    let copies = (&**buffer.memory as &dyn std::any::Any).downcast_ref::<Arc<Copies>>();
    let copies = copies.ok_or_else(|| Error::argument("buffer", "is not symmetric"))?;
    // SAFETY: the table and the copies have these sizes, and live as long as the buffer.
    let read =
        |from, to: &mut [u8]| unsafe { buffer.device.backend().read(DEFAULT_STREAM, from, to) };
    let mut table = vec![0u64; copies.symmetric.mappings.len()];
    read(copies.table.address(), bytemuck::cast_slice_mut(&mut table))?;
    let read_copy = |address| {
        let mut copy = vec![T::zeroed(); buffer.len()];
        read(address, bytemuck::cast_slice_mut(&mut copy)).map(|()| copy)
    };
    table.into_iter().map(read_copy).collect()
}
