//! Device memory. Every access names its space and width, and its ordering and scope if it has any.
//!
//! # Safety
//! Every access needs an address that is aligned to the value's size and lies, with the whole
//! value, in memory that this GPU can reach. A plain access must not race with a write.

mod access;
#[cfg(not(target_arch = "nvptx64"))]
pub(crate) mod model;

use core::marker::PhantomData;

use bytemuck::{Pod, Zeroable};

/// Sixteen bytes, the widest access. Words 0 and 1 move as one indivisible scalar, as do 2 and 3,
/// unless an access says that it moves words.
pub type Line = [u32; 4];

/// A device address. The host can compute with it but not dereference it.
#[repr(transparent)]
pub struct DevPtr<T>(u64, PhantomData<T>);

impl<T> Clone for DevPtr<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for DevPtr<T> {}

// SAFETY: a transparent `u64`.
unsafe impl<T> Zeroable for DevPtr<T> {}
// SAFETY: a transparent `u64`.
unsafe impl<T: 'static> Pod for DevPtr<T> {}

impl<T> DevPtr<T> {
    /// Stands for an argument that was not given.
    pub const NULL: Self = Self::new(0);

    /// Wraps an address.
    #[inline(always)]
    pub const fn new(address: u64) -> Self {
        Self(address, PhantomData)
    }

    /// The address.
    #[inline(always)]
    pub const fn address(self) -> u64 {
        self.0
    }

    /// Whether this is [`Self::NULL`].
    #[inline(always)]
    pub const fn is_null(self) -> bool {
        self.0 == 0
    }

    /// The address of element `index`.
    #[inline(always)]
    pub const fn at(self, index: u32) -> Self {
        self.offset(index as u64 * size_of::<T>() as u64)
    }

    /// The address `bytes` further on, as that of a `U`.
    #[inline(always)]
    pub const fn offset<U>(self, bytes: u64) -> DevPtr<U> {
        DevPtr::new(self.0.wrapping_add(bytes))
    }

    /// The same address as that of a `U`.
    #[inline(always)]
    pub const fn cast<U>(self) -> DevPtr<U> {
        DevPtr::new(self.0)
    }
}
