//! Device memory. Every access names its space and width, and its ordering and scope if it has any.
//!
//! # Safety
//! Every access needs an address that is aligned to the value's size and lies, with the whole
//! value, in memory that this GPU can reach. A plain access must not race with a write.

#[cfg(target_arch = "nvptx64")]
use core::arch::asm;
use core::marker::PhantomData;

use bytemuck::{Pod, Zeroable};

#[cfg(not(target_arch = "nvptx64"))]
use crate::sim;

/// Sixteen bytes, the widest access. Words 0 and 1 move as one indivisible scalar, as do 2 and 3.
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

#[cfg(not(target_arch = "nvptx64"))]
impl<T: Pod> DevPtr<T> {
    fn model_load(self) -> T {
        let bytes = sim::load(self.0, size_of::<T>()).to_le_bytes();
        bytemuck::pod_read_unaligned(&bytes[..size_of::<T>()])
    }

    fn model_store(self, value: T) {
        let mut bytes = [0; 16];
        bytes[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value));
        sim::store(self.0, size_of::<T>(), u128::from_le_bytes(bytes));
    }
}

/// Defines a load from its instruction, the text around that, and the registers that it fills.
macro_rules! load {
    ($name:ident -> $type:ty, $ptx:literal, $class:ident $register:ty) => {
        load!(@ $name, $type, $ptx, "", " {}, [{}];", $class $register, [value], value);
    };
    ($name:ident -> pair, $ptx:literal) => {
        load!(@ $name, [u32; 2], $ptx, "", " {{{}, {}}}, [{}];", reg32 u32, [a, b], [a, b]);
    };
    ($name:ident -> line, $ptx:literal) => {
        load!(@ $name, Line, $ptx, "{{ .reg .b64 a, b; ",
            " {{a, b}}, [{4}]; mov.b64 {{{0}, {1}}}, a; mov.b64 {{{2}, {3}}}, b; }}",
            reg32 u32, [a, b, c, d], [a, b, c, d]);
    };
    (@ $name:ident, $type:ty, $ptx:literal, $before:literal, $after:literal,
        $class:ident $register:ty, [$($part:ident),*], $whole:expr) => {
        #[doc = concat!("PTX: `", $ptx, "`.\n\n# Safety\nSee the [module](self).")]
        #[inline(always)]
        pub unsafe fn $name(self) -> $type {
            on! {
                gpu => {
                    $(let $part: $register;)*
                    // SAFETY: the caller vouches for the address.
                    unsafe {
                        asm!(concat!($before, $ptx, $after), $(out($class) $part,)*
                            in(reg64) self.0, options(nostack));
                    }
                    $whole
                },
                cpu => self.model_load(),
            }
        }
    };
}

/// Defines a store in the same way.
macro_rules! store {
    ($name:ident(pair), $ptx:literal) => {
        store!(@ $name, [u32; 2], $ptx, "", " [{}], {{{}, {}}};", reg32 u32, [a, b], [a, b]);
    };
    ($name:ident(line), $ptx:literal) => {
        store!(@ $name, Line, $ptx,
            "{{ .reg .b64 a, b; mov.b64 a, {{{1}, {2}}}; mov.b64 b, {{{3}, {4}}}; ",
            " [{0}], {{a, b}}; }}", reg32 u32, [a, b, c, d], [a, b, c, d]);
    };
    ($name:ident($type:ty), $ptx:literal, $class:ident $register:ty) => {
        store!(@ $name, $type, $ptx, "", " [{}], {};", $class $register, [part], part);
    };
    (@ $name:ident, $type:ty, $ptx:literal, $before:literal, $after:literal,
        $class:ident $register:ty, [$($part:ident),*], $whole:pat) => {
        #[doc = concat!("PTX: `", $ptx, "`.\n\n# Safety\nSee the [module](self).")]
        #[inline(always)]
        pub unsafe fn $name(self, value: $type) {
            on! {
                gpu => {
                    let $whole = value;
                    // SAFETY: the caller vouches for the address.
                    unsafe {
                        asm!(concat!($before, $ptx, $after), in(reg64) self.0,
                            $(in($class) <$register>::from($part),)* options(nostack));
                    }
                },
                cpu => self.model_store(value),
            }
        }
    };
}

impl DevPtr<u8> {
    load!(@ load, u8, "ld.global.u8", "", " {}, [{}];", reg16 u16, [value], value as u8);
    store!(store(u8), "st.global.u8", reg16 u16);
}

impl DevPtr<u16> {
    load!(load -> u16, "ld.global.b16", reg16 u16);
    store!(store(u16), "st.global.b16", reg16 u16);
}

impl DevPtr<u64> {
    load!(load -> u64, "ld.global.b64", reg64 u64);
}

impl DevPtr<[u32; 2]> {
    load!(load -> pair, "ld.global.v2.b32");
    load!(load_relaxed_gpu -> pair, "ld.relaxed.gpu.global.v2.b32");
    store!(store(pair), "st.global.v2.b32");
}

impl DevPtr<Line> {
    load!(load -> line, "ld.global.v2.b64");
    load!(load_relaxed_sys -> line, "ld.relaxed.sys.global.v2.b64");
    store!(store(line), "st.global.v2.b64");
    store!(store_relaxed_sys(line), "st.relaxed.sys.global.v2.b64");

    /// [`Self::load`] if `wanted`, else zeros. With no branch, the assembler keeps it together with
    /// the loads around it. PTX: `@p ld.global.v4.b32`.
    ///
    /// # Safety
    /// See the [module](self), if `wanted`.
    #[inline(always)]
    pub unsafe fn load_if(self, wanted: bool) -> Line {
        on! {
            gpu => {
                let [mut a, mut b, mut c, mut d] = [0; 4];
                // SAFETY: the caller vouches for the address.
                unsafe {
                    asm!("{{ .reg .pred p; setp.ne.u32 p, {5}, 0;",
                        "@p ld.global.v4.b32 {{{0}, {1}, {2}, {3}}}, [{4}]; }}",
                        inout(reg32) a, inout(reg32) b, inout(reg32) c, inout(reg32) d,
                        in(reg64) self.0, in(reg32) u32::from(wanted), options(nostack));
                }
                [a, b, c, d]
            },
            cpu => if wanted { self.model_load() } else { [0; 4] },
        }
    }
}

impl DevPtr<u32> {
    load!(load -> u32, "ld.global.b32", reg32 u32);
    load!(load_relaxed_gpu -> u32, "ld.relaxed.gpu.global.b32", reg32 u32);
    load!(load_acquire_sys -> u32, "ld.acquire.sys.global.b32", reg32 u32);
    store!(store(u32), "st.global.b32", reg32 u32);
    store!(store_relaxed_gpu(u32), "st.relaxed.gpu.global.b32", reg32 u32);
    store!(store_relaxed_sys(u32), "st.relaxed.sys.global.b32", reg32 u32);

    /// Raises the word to at least `value`. PTX: `red.relaxed.gpu.global.max.u32`.
    ///
    /// # Safety
    /// See the [module](self).
    #[inline(always)]
    pub unsafe fn max_relaxed_gpu(self, value: u32) {
        on! {
            // SAFETY: the caller vouches for the address.
            gpu => unsafe {
                asm!("red.relaxed.gpu.global.max.u32 [{}], {};", in(reg64) self.0, in(reg32) value,
                    options(nostack))
            },
            cpu => _ = sim::update(self.0, |old| old.max(value)),
        }
    }

    /// Counts up, wrapping to 0 after `last`, and returns the old count.
    /// PTX: `atom.relaxed.gpu.global.inc.u32`.
    ///
    /// # Safety
    /// See the [module](self).
    #[inline(always)]
    pub unsafe fn increment_relaxed_gpu(self, last: u32) -> u32 {
        on! {
            gpu => {
                let old;
                // SAFETY: the caller vouches for the address.
                unsafe {
                    asm!("atom.relaxed.gpu.global.inc.u32 {}, [{}], {};",
                        out(reg32) old, in(reg64) self.0, in(reg32) last, options(nostack));
                }
                old
            },
            cpu => sim::update(self.0, |count| if count >= last { 0 } else { count + 1 }),
        }
    }
}
