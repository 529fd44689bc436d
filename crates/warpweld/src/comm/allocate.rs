//! Allocates symmetric memory for the ranks of a communicator.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use super::bootstrap::Bootstrap;
use super::buffer::{Copies, Hold};
use super::communicator::Communicator;
use super::options::Transport;
use super::regions::Region;
use super::symmetric::{Ranks, Request, Symmetric};
use super::{agree, teardown};
use crate::backend::share::Attempt;
use crate::backend::{DEFAULT_STREAM, Memory};
use crate::{Buffer, Error, Result};

/// Far more than a GPU has, and little enough that rounding cannot overflow.
const MAX_BYTES: usize = 1 << 60;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Order {
    group: [u8; 16],
    rank: usize,
    size: usize,
    value: u64,
}

impl Communicator {
    /// Allocates a symmetric buffer, and registers it so that calls find it by address.
    pub fn symmetric_zeros<T: Pod>(
        &mut self,
        bootstrap: &dyn Bootstrap,
        len: usize,
    ) -> Result<Buffer<T>> {
        let bytes = len.checked_mul(size_of::<T>()).filter(|&bytes| bytes <= MAX_BYTES);
        let bytes = bytes.map(|bytes| bytes as u64).ok_or_else(|| Error::too_long(len));
        let setting = "the size of a symmetric buffer";
        let bytes =
            self.agree_on(bootstrap, setting, bytes, |bytes| format!("{bytes} bytes"))? as usize;
        let words = bytes.div_ceil(4).max(1);
        self.holds.retain(|hold| hold.buffer.strong_count() > 0);
        teardown::free_orphans(&self.device);
        let (symmetric, views) = self.connect(bootstrap, 4 * words)?.with_views(bootstrap)?;
        let table = self.initialise(&symmetric, &views, words).map_err(Into::into);
        let (symmetric, table) = symmetric.settle(bootstrap, table)?;
        let copies = Arc::new(Copies { symmetric, table });
        self.holds.push(Hold {
            buffer: Arc::downgrade(&copies),
            _replicas: copies.symmetric.neighbours(),
        });
        self.workspace_mut()?.regions.register(Region {
            bytes: copies.address()..copies.address() + bytes as u64,
            table: copies.table.address(),
            multicast: copies.symmetric.multicast(),
            owner: Arc::<Copies>::downgrade(&copies),
        });
        Ok(Buffer::from_memory(&self.device, Box::new(copies), len))
    }

    /// Checks that the bootstrap joins this healthy group's ranks, and that all have one value.
    pub(crate) fn agree_on(
        &self,
        bootstrap: &dyn Bootstrap,
        setting: &'static str,
        mine: Result<u64>,
        describe: impl Fn(u64) -> String,
    ) -> Result<u64> {
        let (group, rank, size) = (self.roster.name(), self.rank(), self.size());
        let order = self.check().and(mine).map(|value| (value, Order { group, rank, size, value }));
        let (value, orders) = agree::gather(bootstrap, order.map_err(Into::into))?;
        for (place, order) in orders.iter().enumerate() {
            let problem = if order.group != orders[0].group {
                format!("joins different groups, as its ranks 0 and {place}")
            } else if order.size != orders.len() {
                format!("has {} ranks, but the group has {}", orders.len(), order.size)
            } else if order.rank != place {
                format!("has the group's rank {} as its rank {place}", order.rank)
            } else {
                continue;
            };
            return Err(Error::argument("bootstrap", problem));
        }
        agree::same(&orders, setting, |order| describe(order.value)).map(|()| value)
    }

    pub(crate) fn connect(&self, bootstrap: &dyn Bootstrap, bytes: usize) -> Result<Symmetric> {
        let ranks = Ranks { device: &self.device, bootstrap, roster: &self.roster };
        let workspaces = &self.shared.as_ref().map_err(Error::clone)?.memory;
        let sharing = workspaces.props.sharing;
        let connect = |multicast| -> Attempt<Symmetric> {
            Symmetric::connect(ranks, Request { sharing, bytes, multicast, departures: None })
        };
        if workspaces.multicast().is_some() {
            match connect(true).and_then(|symmetric| symmetric.add_multicast(ranks)) {
                // A switch has room for only so many multicast objects.
                Err(setback)
                    if self.options.transport == Transport::Auto
                        && !agree::is_cut_off(&setback) =>
                {
                    tracing::warn!(%setback, "a symmetric buffer has no multicast view");
                }
                outcome => return Ok(outcome?),
            }
        }
        Ok(connect(false)?)
    }

    /// Zeroes this rank's copy, and gives the table of a [`Region`].
    pub(crate) fn initialise(
        &self,
        symmetric: &Symmetric,
        views: &[u64],
        words: usize,
    ) -> Result<Box<dyn Memory>> {
        let (backend, addresses) =
            (self.device.backend(), [&symmetric.addresses(), views].concat());
        let table = backend.allocate(size_of_val(&addresses[..]))?;
        // SAFETY: both were allocated with these sizes.
        unsafe {
            backend.write(DEFAULT_STREAM, table.address(), bytemuck::cast_slice(&addresses))?;
            backend.fill(DEFAULT_STREAM, symmetric.own.memory.address(), 0, words)?;
        }
        Ok(table)
    }
}
