//! A block's shared memory: one dynamically sized array, addressed by byte offset.

#[cfg(target_arch = "nvptx64")]
use core::arch::asm;

#[cfg(not(target_arch = "nvptx64"))]
use warpweld_sim::{Proxy, Write};

use crate::global::Line;
#[cfg(not(target_arch = "nvptx64"))]
use crate::sim;

#[cfg(target_arch = "nvptx64")]
core::arch::global_asm!(".extern .shared .align 128 .b8 warpweld_shared[];");

/// An address in this block's shared memory.
#[derive(Clone, Copy)]
pub struct SharedPtr(pub(crate) u32);

impl SharedPtr {
    /// The address of the first byte, which is aligned to 128.
    #[inline(always)]
    pub fn base() -> Self {
        Self(arithmetic!("mov.u32 {}, warpweld_shared;", reg32, [], cpu => 0))
    }

    /// The address `bytes` further on.
    #[inline(always)]
    pub fn offset(self, bytes: u32) -> Self {
        Self(self.0 + bytes)
    }

    /// Rounds the address up to a multiple of `bytes`, which is a power of two.
    #[inline(always)]
    pub fn aligned(self, bytes: u32) -> Self {
        Self((self.0 + bytes - 1) & !(bytes - 1))
    }

    /// Returns the same address, in a form that `ptxas` keeps in a register. Otherwise it
    /// recomputes [`Self::base`] in each iteration of a loop, from a special register that is slow
    /// to read.
    ///
    /// # Safety
    /// The whole warp makes this call, with the same address.
    #[inline(always)]
    pub unsafe fn kept(self) -> Self {
        // SAFETY: the caller guarantees that the whole warp is here.
        Self(unsafe { crate::warp::warp_shuffle_idx(self.0, 0) })
    }

    /// PTX: `ld.shared.f32`.
    ///
    /// # Safety
    /// The address is aligned to 4 and in bounds, and no write races with this load.
    #[inline(always)]
    pub unsafe fn load_f32(self) -> f32 {
        on! {
            gpu => {
                let value;
                // SAFETY: the caller guarantees an aligned address in bounds, with no racing write.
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
    /// The address is aligned to 4 and in bounds, and no access races with this store.
    #[inline(always)]
    pub unsafe fn store_f32(self, value: f32) {
        on! {
            // SAFETY: the caller guarantees an aligned address in bounds, with no racing access.
            gpu => unsafe {
                asm!("st.shared.f32 [{}], {};", in(reg32) self.0, in(reg32) value, options(nostack))
            },
            cpu => sim::shared(None, self.0, |bytes| *bytes = value.to_le_bytes()),
        }
    }

    /// PTX: `ld.shared.b64`.
    ///
    /// # Safety
    /// The address is aligned to 8 and in bounds, and no write races with this load.
    #[inline(always)]
    pub unsafe fn load_u64(self) -> u64 {
        on! {
            gpu => {
                let value;
                // SAFETY: the caller guarantees an aligned address in bounds, with no racing write.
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
    /// The address is aligned to 8 and in bounds, and no access races with this store.
    #[inline(always)]
    pub unsafe fn store_u64(self, value: u64) {
        on! {
            // SAFETY: the caller guarantees an aligned address in bounds, with no racing access.
            gpu => unsafe {
                asm!("st.shared.b64 [{}], {};", in(reg32) self.0, in(reg64) value, options(nostack))
            },
            cpu => sim::shared(None, self.0, |bytes| *bytes = value.to_le_bytes()),
        }
    }

    /// PTX: `ld.shared.v2.f32`.
    ///
    /// # Safety
    /// The address is aligned to 8 and in bounds, and no write races with this load.
    #[inline(always)]
    pub unsafe fn load_f32x2(self) -> [f32; 2] {
        on! {
            gpu => {
                let (a, b);
                // SAFETY: the caller guarantees an aligned address in bounds, with no racing write.
                unsafe {
                    asm!("ld.shared.v2.f32 {{{}, {}}}, [{}];", out(reg32) a, out(reg32) b,
                        in(reg32) self.0, options(nostack));
                }
                [a, b]
            },
            cpu => sim::shared(None, self.0, |bytes: &mut [u8; 8]| bytemuck::cast(*bytes)),
        }
    }

    /// PTX: `st.shared.b16`.
    ///
    /// # Safety
    /// The address is aligned to 2 and in bounds, and no access races with this store.
    #[inline(always)]
    pub unsafe fn store_u16(self, value: u16) {
        on! {
            // SAFETY: the caller guarantees an aligned address in bounds, with no racing access.
            gpu => unsafe {
                asm!("st.shared.b16 [{}], {};", in(reg32) self.0, in(reg16) value, options(nostack))
            },
            cpu => sim::shared(None, self.0, |bytes| *bytes = value.to_le_bytes()),
        }
    }

    /// PTX: `ld.shared.v4.b32`.
    ///
    /// # Safety
    /// The address is aligned to 16 and in bounds, and no write races with this load.
    #[inline(always)]
    pub unsafe fn load_line(self) -> Line {
        on! {
            gpu => {
                let (a, b, c, d);
                // SAFETY: the caller guarantees an aligned address in bounds, with no racing write.
                unsafe {
                    asm!("ld.shared.v4.b32 {{{}, {}, {}, {}}}, [{}];", out(reg32) a, out(reg32) b,
                        out(reg32) c, out(reg32) d, in(reg32) self.0, options(nostack));
                }
                [a, b, c, d]
            },
            cpu => self.read_line(),
        }
    }

    /// PTX: `st.shared.v4.b32`.
    ///
    /// # Safety
    /// The address is aligned to 16 and in bounds, and no access races with this store.
    #[inline(always)]
    pub unsafe fn store_line(self, line: Line) {
        on! {
            // SAFETY: the caller guarantees an aligned address in bounds, with no racing access.
            gpu => unsafe {
                asm!("st.shared.v4.b32 [{}], {{{}, {}, {}, {}}};", in(reg32) self.0, in(reg32) line[0],
                    in(reg32) line[1], in(reg32) line[2], in(reg32) line[3], options(nostack))
            },
            cpu => self.write_line(line, Write::Store),
        }
    }
}

#[cfg(not(target_arch = "nvptx64"))]
impl SharedPtr {
    pub(crate) fn read_line(self) -> Line {
        let read = sim::shared_lines(|lines| {
            lines.read(self.0, Proxy::Generic).map_err(|why| (self.0, why))
        });
        bytemuck::cast(read)
    }

    pub(crate) fn write_line(self, line: Line, how: Write) {
        let bytes = bytemuck::cast(line);
        sim::shared_lines(|lines| lines.write(self.0, bytes, how).map_err(|why| (self.0, why)));
    }
}

/// Where the 128-byte swizzle puts the byte at `offset`. Each 16 bytes move within their row of 128
/// bytes, so that one column of eight rows covers all banks.
#[inline(always)]
pub const fn swizzled(offset: u32) -> u32 {
    offset ^ (offset >> 3 & 0x70)
}

/// Orders this thread's accesses to shared memory before those of `wgmma` and TMA that follow a
/// barrier. Only `sm_90a` code uses either, so on other targets this does nothing. PTX:
/// `fence.proxy.async.shared::cta`.
#[inline(always)]
pub fn proxy_fence() {
    if crate::arch::has_sm90a() {
        on! {
            // SAFETY: a fence only orders accesses, and has no precondition.
            gpu => unsafe { asm!("fence.proxy.async.shared::cta;", options(nostack)) },
            cpu => sim::shared_lines(|lines| {
                lines.proxy_fence();
                Ok(())
            }),
        }
    }
}
