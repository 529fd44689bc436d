//! Accesses to global memory and fences, in the terms of PTX's memory model.

use std::fmt;

/// The memory order of an access.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// A plain access, which must not race with any other. Every other order is *strong*.
    Weak,
    /// A strong access that orders nothing by itself.
    Relaxed,
    /// The thread's later accesses are ordered after the release that this access reads.
    Acquire,
    /// The thread's earlier accesses are ordered before an acquire that reads this access.
    Release,
    /// Both an acquire and a release, for an atomic update.
    AcqRel,
}

/// The set of threads with which a strong access or a fence can synchronize.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// The threads of the same GPU: `.gpu`.
    Gpu,
    /// The threads of all GPUs and the host: `.sys`.
    System,
}

/// An access's order and scope. A weak access's scope means nothing.
pub type Semantics = (Order, Scope);

/// The kind of instruction that makes an access.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// `ld`.
    Load,
    /// `st`.
    Store,
    /// `atom` or `red`.
    Update,
    /// `multimem.ld_reduce`.
    MulticastLoad,
    /// `multimem.st`.
    MulticastStore,
}

impl Kind {
    pub(crate) fn reads(self) -> bool {
        !matches!(self, Self::Store | Self::MulticastStore)
    }

    pub(crate) fn writes(self) -> bool {
        !matches!(self, Self::Load | Self::MulticastLoad)
    }

    pub(crate) fn is_multicast(self) -> bool {
        matches!(self, Self::MulticastLoad | Self::MulticastStore)
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Load => "load",
            Self::Store => "store",
            Self::Update => "update",
            Self::MulticastLoad => "multimem load",
            Self::MulticastStore => "multimem store",
        })
    }
}

/// One instruction's access to global memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Access {
    /// The kind of instruction.
    pub kind: Kind,
    /// The address of the first byte.
    pub address: u64,
    /// The size in bytes: 1, 2, 4, 8 or 16.
    pub bytes: usize,
    /// The value that a store writes, in the low bytes. It is 0 for the other kinds.
    pub value: u128,
    /// The memory order.
    pub order: Order,
    /// The scope of that order.
    pub scope: Scope,
}

impl Access {
    pub(crate) fn new(kind: Kind, address: u64, bytes: usize, (order, scope): Semantics) -> Self {
        Self { kind, address, bytes, value: 0, order, scope }
    }
}

/// An instruction that only orders accesses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fence {
    /// `fence.acq_rel`.
    AcqRel(Scope),
    /// `fence.proxy.alias`.
    Alias,
}
