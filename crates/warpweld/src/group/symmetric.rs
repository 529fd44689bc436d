//! Memory of which every rank has a copy, and can reach every other rank's.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use bytemuck::{Pod, Zeroable};

use super::{Bootstrap, agree};
use crate::device::backend::{Memory, Placement, ShareHandle, unique_number};
use crate::{Device, Error, Result, lock};

/// A rank's own copy. Ranks in the same address space share it, so it outlives all their kernels.
pub(super) struct Replica {
    pub memory: Box<dyn Memory>,
    pub device: Device,
}

/// Where ranks in one address space find each other's copies while they connect.
static REPLICAS: Mutex<BTreeMap<u128, Weak<Replica>>> = Mutex::new(BTreeMap::new());

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Offer {
    key: u128,
    handle: ShareHandle,
}

enum Mapping {
    Direct(Arc<Replica>),
    Imported(Box<dyn Memory>),
}

pub(super) struct Symmetric {
    /// By rank. Declared first, so that imports are closed before this rank's copy is freed.
    mappings: Vec<Mapping>,
    own: Arc<Replica>,
}

impl Symmetric {
    /// Allocates `bytes` on every rank and maps all copies. `finish` then prepares this rank's part.
    /// If anything fails on any rank, all return the same error and hold nothing.
    pub fn connect<R>(
        device: &Device,
        bootstrap: &dyn Bootstrap,
        address_spaces: &[u128],
        bytes: usize,
        finish: impl FnOnce(&Self) -> Result<R>,
    ) -> Result<(Self, R)> {
        let here = device.backend().address_space();
        let exported = address_spaces.iter().any(|&space| space != here);
        let offered = offer(device, bytes, exported);
        let offers =
            agree::all_or_first_error(bootstrap, offered.as_ref().map(|(_, offer)| *offer))?;
        let mut symmetric = Self { mappings: Vec::new(), own: offered?.0 };
        let mapped = offers.iter().zip(address_spaces).try_for_each(|(offer, &space)| {
            symmetric.mappings.push(map(device, offer, space == here)?);
            Ok(())
        });
        let finished = mapped.and_then(|()| finish(&symmetric));
        match agree::all_or_first_error(bootstrap, finished.as_ref().map(|_| ())) {
            Ok(_) => Ok((symmetric, finished?)),
            Err(error) => {
                // No copy may be freed while another process still has it open.
                symmetric.mappings.clear();
                if let Error::SetUp { .. } = error {
                    agree::all_or_first_error(bootstrap, Ok(()))?;
                }
                Err(error)
            }
        }
    }

    /// The address of a rank's copy, as this rank's kernels see it.
    pub fn address(&self, rank: usize) -> u64 {
        match &self.mappings[rank] {
            Mapping::Direct(replica) => replica.memory.address(),
            Mapping::Imported(memory) => memory.address(),
        }
    }

    /// The ranks in other address spaces, which may still use this rank's copy after it is freed.
    pub fn distant_ranks(&self) -> Vec<usize> {
        let distant = |&rank: &usize| matches!(self.mappings[rank], Mapping::Imported(_));
        (0..self.mappings.len()).filter(distant).collect()
    }

    /// Lets go of the other ranks' copies, each just after `farewell` has had the address of a
    /// distant one. [`Self::address`] must not be used after this.
    pub fn unmap_peers(&mut self, mut farewell: impl FnMut(u64)) {
        for mapping in self.mappings.drain(..) {
            if let Mapping::Imported(memory) = mapping {
                farewell(memory.address());
            }
        }
    }

    /// A hold on this rank's copy.
    pub fn own(&self) -> Arc<Replica> {
        Arc::clone(&self.own)
    }
}

fn offer(device: &Device, bytes: usize, exported: bool) -> Result<(Arc<Replica>, Offer)> {
    let memory = device.backend().allocate(bytes, Placement::Shareable)?;
    let handle = if exported { memory.export()? } else { Zeroable::zeroed() };
    let (own, key) = (Arc::new(Replica { memory, device: device.clone() }), unique_number());
    let mut replicas = lock(&REPLICAS);
    replicas.retain(|_, replica| replica.strong_count() > 0);
    replicas.insert(key, Arc::downgrade(&own));
    Ok((own, Offer { key, handle }))
}

fn map(device: &Device, offer: &Offer, same_address_space: bool) -> Result<Mapping> {
    if !same_address_space {
        return device.backend().import(&offer.handle).map(Mapping::Imported);
    }
    let replica = lock(&REPLICAS).get(&offer.key).and_then(Weak::upgrade);
    let replica = replica.ok_or(Error::Bootstrap { cause: "a rank left during set-up".into() })?;
    device.backend().reach(replica.device.backend())?;
    Ok(Mapping::Direct(replica))
}
