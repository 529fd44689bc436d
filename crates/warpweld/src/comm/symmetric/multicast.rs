//! Gives symmetric memory an NVLS multicast mapping, through which one access reaches every copy.

use std::sync::Arc;

use bytemuck::Zeroable;

use super::export::{ExportGuard, ExportedHandle};
use super::memory::{Ranks, SymmetricMemory};
use crate::backend::share::{AllocProps, MulticastObject, SetupResult};
use crate::comm::agree;

/// The rank that creates the multicast object.
const CREATOR: usize = 0;

impl SymmetricMemory {
    /// Binds every rank's copy to a new multicast object. After an error, no rank holds any memory.
    pub fn add_multicast(self, ranks: Ranks<'_>) -> SetupResult<Self> {
        let object = match join(ranks, &self.props) {
            Ok(object) => object,
            Err(error) => return Err(self.free_after(ranks.bootstrap, error)),
        };
        let (backend, own) = (ranks.device.backend(), &*self.own.memory);
        let view = backend.bind_multicast(&self.props, object, own, &self.addresses());
        // No rank may use the mapping before all have bound their copies.
        let (symmetric, view) = self.agree_or_free(ranks.bootstrap, view)?;
        symmetric.own.multicast.get_or_init(|| view);
        Ok(symmetric)
    }
}

/// Creates the object and adds every rank's device to it. It returns only once all devices are in,
/// because binding would otherwise block.
fn join(ranks: Ranks<'_>, props: &AllocProps) -> SetupResult<Arc<dyn MulticastObject>> {
    let Ranks { device, bootstrap, topology } = ranks;
    let (_guard, exports) = agree::gather(bootstrap, create(ranks, props))?;
    let object = if topology.is_remote(CREATOR) {
        exports[CREATOR]
            .handle()
            .and_then(|handle| device.backend().import_multicast(props, handle))
    } else {
        exports[CREATOR].value()
    };
    let object: Arc<dyn MulticastObject> = agree::all(bootstrap, object)?;
    agree::all(bootstrap, device.backend().join_multicast(&*object))?;
    Ok(object)
}

fn create(
    ranks: Ranks<'_>,
    props: &AllocProps,
) -> SetupResult<(Option<ExportGuard>, ExportedHandle)> {
    if ranks.topology.rank != CREATOR {
        return Ok((None, ExportedHandle::zeroed()));
    }
    let object = ranks.device.backend().create_multicast(props)?;
    let exported = !ranks.topology.remote_ranks().is_empty();
    let handle = exported.then(|| object.export()).transpose()?;
    ExportedHandle::make(object, handle).map(|(guard, export)| (Some(guard), export))
}
