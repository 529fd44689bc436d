//! How a rank hands memory or a multicast object to the others.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use bytemuck::{Pod, Zeroable};

use super::descriptors::{Invitation, Server};
use crate::backend::share::{Attempt, SetupError, ShareableHandle};
use crate::backend::unique_number;
use crate::lock;

type Key = [u8; 16];

/// Where ranks in one process find what each other offers.
static SHELF: Mutex<BTreeMap<Key, Arc<dyn Any + Send + Sync>>> = Mutex::new(BTreeMap::new());

/// What travels through the bootstrap.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct Offer {
    key: Key,
    /// Whether `ticket` is an [`Invitation`] to fetch a descriptor.
    invites: u8,
    ticket: [u8; 64],
}

/// Keeps an offer open until it is dropped.
pub(crate) struct Standing {
    key: Key,
    _server: Option<Server>,
}

impl Offer {
    /// Offers `value` to ranks in this process, and `ticket` to the others.
    pub fn make<T: Any + Send + Sync>(
        value: T,
        ticket: Option<ShareableHandle>,
    ) -> Attempt<(Standing, Self)> {
        let (server, ticket) = match ticket {
            None => (None, [0; 64]),
            Some(ShareableHandle::Bytes(bytes)) => (None, bytes),
            Some(ShareableHandle::Descriptor(descriptor)) => {
                let (server, invitation) = Server::start(descriptor).map_err(|error| {
                    SetupError::refused(format!("a Unix socket cannot be served: {error}"))
                })?;
                (Some(server), bytemuck::cast(invitation))
            }
        };
        let key = unique_number().to_le_bytes();
        lock(&SHELF).insert(key, Arc::new(value));
        let offer = Self { key, invites: server.is_some().into(), ticket };
        Ok((Standing { key, _server: server }, offer))
    }

    /// The value, for a rank in the process that made the offer.
    pub fn value<T: Any + Clone>(&self) -> Attempt<T> {
        let value = lock(&SHELF).get(&self.key).and_then(|value| value.downcast_ref().cloned());
        value.ok_or_else(|| SetupError::refused("a rank left during set-up"))
    }

    pub fn ticket(&self) -> Attempt<ShareableHandle> {
        if self.invites == 0 {
            return Ok(ShareableHandle::Bytes(self.ticket));
        }
        let invitation: Invitation = bytemuck::cast(self.ticket);
        invitation.fetch().map(ShareableHandle::Descriptor).map_err(|error| {
            SetupError::refused(format!(
                "no descriptor came over the Unix socket: {error} (ranks need one user and one \
                 network namespace)"
            ))
        })
    }
}

impl Drop for Standing {
    fn drop(&mut self) {
        // Freeing memory can take long, so it happens after the lock is let go.
        let _value = lock(&SHELF).remove(&self.key);
    }
}
