//! Hands a rank's memory, or a multicast object, to the other ranks.
//!
//! A rank in the same process takes a reference from a table. A rank in another process gets a handle
//! to import, either in the bootstrap's bytes or, for a file descriptor, over a Unix socket.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use bytemuck::{Pod, Zeroable};

use super::descriptors::{Endpoint, Server};
use crate::backend::random_id;
use crate::backend::share::{SetupError, SetupResult, ShareableHandle};
use crate::sync::lock;

type Key = [u8; 16];

/// The table in which the ranks of this process find each other's exports.
static IN_PROCESS: Mutex<BTreeMap<Key, Arc<dyn Any + Send + Sync>>> = Mutex::new(BTreeMap::new());

/// The description of an export, which travels through the bootstrap.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct ExportedHandle {
    /// The export's key in [`IN_PROCESS`].
    key: Key,
    /// Whether `handle` is an [`Endpoint`] from which to fetch a descriptor, and not the handle itself.
    is_endpoint: u8,
    handle: [u8; 64],
}

/// Keeps an export available to the other ranks until it is dropped.
pub(crate) struct ExportGuard {
    key: Key,
    _server: Option<Server>,
}

impl ExportedHandle {
    /// Exports `value` to the ranks in this process, and `handle` to the others.
    pub fn make<T: Any + Send + Sync>(
        value: T,
        handle: Option<ShareableHandle>,
    ) -> SetupResult<(ExportGuard, Self)> {
        let (server, handle) = match handle {
            None => (None, [0; 64]),
            Some(ShareableHandle::Bytes(bytes)) => (None, bytes),
            Some(ShareableHandle::Descriptor(descriptor)) => {
                let (server, endpoint) = Server::start(descriptor).map_err(|error| {
                    SetupError::refused(format!("a Unix socket cannot be served: {error}"))
                })?;
                (Some(server), bytemuck::cast(endpoint))
            }
        };
        let key = random_id().to_le_bytes();
        lock(&IN_PROCESS).insert(key, Arc::new(value));
        let export = Self { key, is_endpoint: server.is_some().into(), handle };
        Ok((ExportGuard { key, _server: server }, export))
    }

    /// The exported value, for a rank in the exporter's process.
    pub fn value<T: Any + Clone>(&self) -> SetupResult<T> {
        let value =
            lock(&IN_PROCESS).get(&self.key).and_then(|value| value.downcast_ref().cloned());
        value.ok_or_else(|| SetupError::refused("a rank left during set-up"))
    }

    /// The handle to import, for a rank in any process.
    pub fn handle(&self) -> SetupResult<ShareableHandle> {
        if self.is_endpoint == 0 {
            return Ok(ShareableHandle::Bytes(self.handle));
        }
        let endpoint: Endpoint = bytemuck::cast(self.handle);
        endpoint.fetch().map(ShareableHandle::Descriptor).map_err(|error| {
            SetupError::refused(format!(
                "no descriptor came over the Unix socket: {error} (ranks need one user and one \
                 network namespace)"
            ))
        })
    }
}

impl Drop for ExportGuard {
    fn drop(&mut self) {
        // Freeing memory can take long, so it happens after the lock is released.
        let _value = lock(&IN_PROCESS).remove(&self.key);
    }
}
