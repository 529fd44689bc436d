//! `multimem`: NVLS accesses at a multicast address, which stands for a copy of the same bytes on
//! each of several GPUs. Each 32-bit word moves separately. Before `sm_90` no instruction is
//! emitted.
//!
//! # Safety
//! Every call needs `sm_90`, and an address that is aligned to the value's size. The whole value
//! must lie in a multicast mapping. An access at a copy's unicast address is ordered against these
//! accesses only through an [alias fence](crate::thread::alias_fence).

#[cfg(target_arch = "nvptx64")]
use core::arch::asm;

#[cfg(target_arch = "nvptx64")]
use crate::arch::has_sm90;
#[cfg(not(target_arch = "nvptx64"))]
use crate::global::model::Qualifiers;
use crate::global::{DevPtr, Line};

/// Defines a store from its instruction, its operands and the words that fill them.
macro_rules! store {
    ($name:ident($type:ty), $ptx:literal, $operands:literal, [$($word:ident),*], $whole:pat) => {
        /// Stores the same bits into every copy.
        #[doc = concat!("PTX: `", $ptx, "`.\n\n# Safety\nThe address is aligned and multicast, as the [module](self) describes.")]
        #[inline(always)]
        pub unsafe fn $name(to: DevPtr<$type>, value: $type) {
            on! {
                gpu => if has_sm90() {
                    let $whole = value;
                    // SAFETY: the caller guarantees an aligned address in a multicast mapping.
                    unsafe {
                        asm!(concat!($ptx, " [{}], ", $operands, ";"), in(reg64) to.address(),
                            $(in(reg32) $word,)* options(nostack));
                    }
                },
                cpu => model::store(to, value, const { Qualifiers::of($ptx) }),
            }
        }
    };
}

store!(store_word(u32), "multimem.st.global.b32", "{}", [word], word);
store!(
    store_line(Line),
    "multimem.st.global.v4.f32",
    "{{{}, {}, {}, {}}}",
    [a, b, c, d],
    [a, b, c, d]
);
store!(
    store_line_relaxed_sys(Line),
    "multimem.st.relaxed.sys.global.v4.f32",
    "{{{}, {}, {}, {}}}",
    [a, b, c, d],
    [a, b, c, d]
);

/// Expands to one `multimem.ld_reduce`, given the suffix of its name and its model's sum of one
/// word.
macro_rules! sum {
    ($from:ident, $type:literal, $sum:expr) => {
        on! {
            gpu => if has_sm90() {
                let (a, b, c, d);
                // SAFETY: the caller guarantees an aligned address in a multicast mapping.
                unsafe {
                    asm!(concat!("multimem.ld_reduce.relaxed.sys.global.add", $type,
                            " {{{}, {}, {}, {}}}, [{}];"),
                        out(reg32) a, out(reg32) b, out(reg32) c, out(reg32) d,
                        in(reg64) $from.address(), options(nostack));
                }
                [a, b, c, d]
            } else {
                [0; 4]
            },
            cpu => model::reduce($from, $sum),
        }
    };
}

/// Sums four `f32` over all copies, in an unspecified order. PTX:
/// `multimem.ld_reduce.relaxed.sys.global.add.v4.f32`.
///
/// # Safety
/// The address is aligned and multicast, as the [module](self) describes.
#[inline(always)]
pub unsafe fn sum_f32(from: DevPtr<Line>) -> Line {
    sum!(from, ".v4.f32", model::sum_f32)
}

/// Sums eight `bf16` over all copies, in an unspecified order. The sums are rounded once if
/// `in_f32`, and otherwise after each addition. PTX:
/// `multimem.ld_reduce.relaxed.sys.global.add[.acc::f32].v4.bf16x2`.
///
/// # Safety
/// The address is aligned and multicast, as the [module](self) describes.
#[inline(always)]
pub unsafe fn sum_bf16(from: DevPtr<Line>, in_f32: bool) -> Line {
    if in_f32 {
        sum!(from, ".acc::f32.v4.bf16x2", model::sum_bf16::<true>)
    } else {
        sum!(from, ".v4.bf16x2", model::sum_bf16::<false>)
    }
}

/// Like [`sum_bf16`], for `f16`. PTX:
/// `multimem.ld_reduce.relaxed.sys.global.add[.acc::f32].v4.f16x2`.
///
/// # Safety
/// The address is aligned and multicast, as the [module](self) describes.
#[inline(always)]
pub unsafe fn sum_f16(from: DevPtr<Line>, in_f32: bool) -> Line {
    if in_f32 {
        sum!(from, ".acc::f32.v4.f16x2", model::sum_f16::<true>)
    } else {
        sum!(from, ".v4.f16x2", model::sum_f16::<false>)
    }
}

#[cfg(not(target_arch = "nvptx64"))]
mod model {
    use half::{bf16, f16};
    use warpweld_sim::{Order, Scope};

    use crate::global::model::{Qualifiers, from_bits, to_bits};
    use crate::global::{DevPtr, Line};
    use crate::sim;

    pub(super) fn store<T: bytemuck::Pod>(to: DevPtr<T>, value: T, qualifiers: Qualifiers) {
        require_sm90();
        sim::multicast_store(to.address(), size_of::<T>(), to_bits(value), qualifiers.semantics);
    }

    pub(super) fn reduce(from: DevPtr<Line>, sum: fn(&[u32]) -> u32) -> Line {
        require_sm90();
        let semantics = (Order::Relaxed, Scope::System);
        from_bits(sim::multicast_reduce(from.address(), size_of::<Line>(), semantics, sum))
    }

    fn require_sm90() {
        if let sm @ ..90 = sim::position().sm {
            sim::fault(format_args!("sm_{sm} has no `multimem`"));
        }
    }

    pub(super) fn sum_f32(words: &[u32]) -> u32 {
        words.iter().copied().map(f32::from_bits).sum::<f32>().to_bits()
    }

    pub(super) fn sum_bf16<const IN_F32: bool>(words: &[u32]) -> u32 {
        let widen = |bits| bf16::from_bits(bits).to_f32();
        sum_pairs::<IN_F32>(words, widen, |sum| bf16::from_f32(sum).to_bits())
    }

    pub(super) fn sum_f16<const IN_F32: bool>(words: &[u32]) -> u32 {
        let widen = |bits| f16::from_bits(bits).to_f32();
        sum_pairs::<IN_F32>(words, widen, |sum| f16::from_f32(sum).to_bits())
    }

    fn sum_pairs<const IN_F32: bool>(
        words: &[u32],
        widen: impl Fn(u16) -> f32,
        round: impl Fn(f32) -> u16,
    ) -> u32 {
        let add = |sum: f32, addend| if IN_F32 { sum + addend } else { widen(round(sum + addend)) };
        let sum_at = |shift: u32| {
            let addends = words.iter().map(|word| widen((word >> shift) as u16));
            u32::from(round(addends.fold(-0.0, add))) << shift
        };
        sum_at(0) | sum_at(16)
    }
}
