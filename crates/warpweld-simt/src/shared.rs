//! A block's shared memory: one dynamically sized array, addressed by byte offset.

#[cfg(target_arch = "nvptx64")]
use core::arch::asm;

#[cfg(not(target_arch = "nvptx64"))]
use crate::sim;

#[cfg(target_arch = "nvptx64")]
core::arch::global_asm!(".extern .shared .align 128 .b8 warpweld_shared[];");

/// An address in this block's shared memory.
#[derive(Clone, Copy)]
pub struct SharedPtr(pub(crate) u32);

impl SharedPtr {
    /// The first byte, which is aligned to 128.
    #[inline(always)]
    pub fn base() -> Self {
        Self(arithmetic!("mov.u32 {}, warpweld_shared;", reg32, [], cpu => 0))
    }

    /// The address `bytes` further on.
    #[inline(always)]
    pub fn offset(self, bytes: u32) -> Self {
        Self(self.0 + bytes)
    }

    /// PTX: `ld.shared.f32`.
    ///
    /// # Safety
    /// The address is aligned and in bounds, and no write races with this.
    #[inline(always)]
    pub unsafe fn load_f32(self) -> f32 {
        on! {
            gpu => {
                let value;
                // SAFETY: the caller vouches for the address.
                unsafe {
                    asm!("ld.shared.f32 {}, [{}];", out(reg32) value, in(reg32) self.0,
                        options(nostack));
                }
                value
            },
            cpu => sim::shared(None, self.0, |bytes| f32::from_le_bytes(*bytes)),
        }
    }

    /// PTX: `st.shared.f32`.
    ///
    /// # Safety
    /// The address is aligned and in bounds, and no access races with this.
    #[inline(always)]
    pub unsafe fn store_f32(self, value: f32) {
        on! {
            // SAFETY: the caller vouches for the address.
            gpu => unsafe {
                asm!("st.shared.f32 [{}], {};", in(reg32) self.0, in(reg32) value, options(nostack))
            },
            cpu => sim::shared(None, self.0, |bytes| *bytes = value.to_le_bytes()),
        }
    }

    /// PTX: `ld.shared.b64`.
    ///
    /// # Safety
    /// As for [`Self::load_f32`].
    #[inline(always)]
    pub unsafe fn load_u64(self) -> u64 {
        on! {
            gpu => {
                let value;
                // SAFETY: the caller vouches for the address.
                unsafe {
                    asm!("ld.shared.b64 {}, [{}];", out(reg64) value, in(reg32) self.0,
                        options(nostack));
                }
                value
            },
            cpu => sim::shared(None, self.0, |bytes| u64::from_le_bytes(*bytes)),
        }
    }

    /// PTX: `st.shared.b64`.
    ///
    /// # Safety
    /// As for [`Self::store_f32`].
    #[inline(always)]
    pub unsafe fn store_u64(self, value: u64) {
        on! {
            // SAFETY: the caller vouches for the address.
            gpu => unsafe {
                asm!("st.shared.b64 [{}], {};", in(reg32) self.0, in(reg64) value, options(nostack))
            },
            cpu => sim::shared(None, self.0, |bytes| *bytes = value.to_le_bytes()),
        }
    }
}
