//! What a device provides so that ranks can share memory.

use std::any::Any;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::memory::Memory;
use crate::{Error, Sharing};

/// Why a step of set-up did not succeed.
#[derive(Clone, Debug)]
pub(crate) enum SetupError {
    /// The machine does not allow this way of sharing. Another may do.
    Refused(Refusal),
    Failed(Error),
}

#[derive(Clone, Debug)]
pub(crate) struct Refusal {
    /// Who was refused. The ranks' agreement fills it in.
    pub rank: usize,
    /// Whose memory was out of reach, if it was one rank's.
    pub peer: Option<usize>,
    pub cause: String,
}

pub(crate) type Attempt<T> = Result<T, SetupError>;

impl SetupError {
    pub fn refused(cause: impl ToString) -> Self {
        Self::Refused(Refusal { rank: 0, peer: None, cause: cause.to_string() })
    }

    /// Names the rank whose memory a refusal is about.
    pub fn about(self, peer: usize) -> Self {
        match self {
            Self::Refused(refusal) => Self::Refused(Refusal { peer: Some(peer), ..refusal }),
            failed => failed,
        }
    }
}

impl From<Error> for SetupError {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl From<SetupError> for Error {
    fn from(setback: SetupError) -> Self {
        match setback {
            SetupError::Refused(Refusal { rank, cause, .. }) => Self::SetUp { rank, cause },
            SetupError::Failed(error) => error,
        }
    }
}

impl std::fmt::Display for SetupError {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Refused(Refusal { rank, peer: Some(peer), cause }) => {
                write!(formatter, "from rank {rank} to rank {peer}, {cause}")
            }
            Self::Refused(Refusal { rank, cause, .. }) => {
                write!(formatter, "on rank {rank}, {cause}")
            }
            Self::Failed(error) => error.fmt(formatter),
        }
    }
}

/// What every rank's copy of some symmetric memory is like.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "the simulator rounds nothing"))]
pub(crate) struct AllocProps {
    /// Never [`Sharing::Auto`].
    pub sharing: Sharing,
    pub bytes: usize,
    /// What the size is rounded to, and the addresses are aligned to.
    pub granule: usize,
    /// How many devices will share a multicast view of it.
    pub multicast: Option<usize>,
}

/// Lets another process use memory or a multicast object.
pub(crate) enum ShareableHandle {
    Bytes([u8; 64]),
    Descriptor(OwnedFd),
}

/// A rank's own copy of symmetric memory.
pub(crate) trait SharedMemory: Memory {
    fn export(&self) -> Attempt<ShareableHandle>;
}

/// What joins the copies into one view.
pub(crate) trait MulticastObject: Any + Send + Sync {
    fn export(&self) -> Attempt<ShareableHandle>;
}

pub(crate) trait Share {
    /// The least granule that the device needs, whatever the blueprint's is. A power of two.
    fn granule(&self, props: &AllocProps) -> Attempt<usize>;
    fn allocate_shared(&self, props: &AllocProps) -> Attempt<Box<dyn SharedMemory>>;
    fn import(&self, props: &AllocProps, ticket: ShareableHandle) -> Attempt<Box<dyn Memory>>;
    /// Lets kernels here use memory in the same address space.
    fn reach(&self, memory: &dyn SharedMemory) -> Attempt<()>;

    fn create_multicast(&self, props: &AllocProps) -> Attempt<Arc<dyn MulticastObject>>;
    fn import_multicast(
        &self,
        props: &AllocProps,
        ticket: ShareableHandle,
    ) -> Attempt<Arc<dyn MulticastObject>>;
    fn join_multicast(&self, object: &dyn MulticastObject) -> Attempt<()>;
    /// Binds this rank's copy and maps the view. It blocks until all devices have joined.
    /// `copies` has the address of every rank's copy.
    fn bind_multicast(
        &self,
        props: &AllocProps,
        object: Arc<dyn MulticastObject>,
        own: &dyn SharedMemory,
        copies: &[u64],
    ) -> Attempt<Box<dyn Memory>>;
}
