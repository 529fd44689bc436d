//! What a group is made for.

use std::time::Duration;

use crate::Element;
use crate::ops::collective::Settings;

/// How ranks come to reach each other's memory. [`Auto`](Self::Auto) tries the others in order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Sharing {
    /// The first way that works for all ranks. If none does, the group has no shared memory.
    #[default]
    Auto,
    /// Plain pointers, among the threads of one process.
    InProcess,
    /// Fabric handles, which also cross the hosts of one NVLink domain. They need an IMEX channel.
    Fabric,
    /// File descriptors, sent over a Unix socket. They need one user and one network namespace.
    Descriptors,
    /// CUDA's older IPC handles, on one host. They allow no multicast.
    LegacyIpc,
}

/// How data travels between ranks that share memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// Multicast if all ranks have it and it passes its test, and else peer to peer.
    #[default]
    Auto,
    /// Loads and stores that each reach one rank.
    PeerToPeer,
    /// Also loads and stores that reach all ranks at once, through an NVSwitch.
    Multicast,
}

/// How to make a [`Group`](crate::Group). All ranks must agree on all but the timeout and the cap
/// on blocks.
#[derive(Clone, Debug)]
pub struct GroupOptions {
    pub(crate) collectives: Settings,
    pub(crate) timeout: Duration,
    pub(super) sharing: Sharing,
    pub(super) transport: Transport,
    /// Stands in for the real host, in tests.
    pub(crate) host: Option<String>,
    /// Off only for a mock driver, which runs no kernels.
    pub(crate) tests_multicast: bool,
}

impl GroupOptions {
    /// For messages of up to `max_tokens` rows of `hidden` elements of `T`, whose kernels are loaded
    /// when the group is made.
    ///
    /// Any other shape or type may be sent. A larger message goes through in pieces.
    pub fn new<T: Element>(max_tokens: usize, hidden: usize) -> Self {
        Self {
            collectives: Settings::new(T::TYPE, max_tokens, hidden),
            timeout: Duration::from_secs(60),
            sharing: Sharing::Auto,
            transport: Transport::Auto,
            host: None,
            tests_multicast: true,
        }
    }

    /// How long a kernel, or the group's drop, waits for another rank. The default is a minute.
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Insists on one way of sharing memory. If it cannot be had, all ranks get
    /// [`Error::Unavailable`](crate::Error::Unavailable).
    #[must_use]
    pub fn sharing(mut self, sharing: Sharing) -> Self {
        self.sharing = sharing;
        self
    }

    /// Turns multicast off, or insists on it. If it cannot be had, all ranks get
    /// [`Error::Unavailable`](crate::Error::Unavailable).
    #[must_use]
    pub fn transport(mut self, transport: Transport) -> Self {
        self.transport = transport;
        self
    }
}
