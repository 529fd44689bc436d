//! What an access to device memory is, in the terms of PTX's memory model.

use std::fmt;

/// What an access orders.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// An ordinary access, which may race with nothing. All the others are *strong*.
    Weak,
    /// Orders nothing by itself.
    Relaxed,
    /// What follows it comes after the release that it reads.
    Acquire,
    /// What precedes it comes before an acquire that reads it.
    Release,
    /// Both, for an update.
    AcqRel,
}

/// The threads towards which a strong access or a fence has its effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// Those of the same GPU.
    Gpu,
    /// All.
    System,
}

/// An access's order and scope. A weak access's scope means nothing.
pub type Semantics = (Order, Scope);

/// What an access does.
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

/// One instruction's access to device memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Access {
    /// What it does.
    pub kind: Kind,
    /// Its first byte.
    pub address: u64,
    /// Its size: 1, 2, 4, 8 or 16.
    pub bytes: usize,
    /// What a store writes, in the low bytes. It is 0 for the other kinds.
    pub value: u128,
    /// What it orders.
    pub order: Order,
    /// Towards whom.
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
