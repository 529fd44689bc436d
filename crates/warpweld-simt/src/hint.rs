//! Hints to LLVM, `ptxas` and the simulator. None of them changes a result.

use crate::global::DevPtr;
use crate::shared::SharedPtr;

/// Keeps `ptxas` from unrolling the loop whose body starts with this call. PTX:
/// `.pragma "nounroll"`.
#[inline(always)]
pub fn no_unroll() {
    // SAFETY: a pragma executes nothing.
    #[cfg(target_arch = "nvptx64")]
    unsafe {
        core::arch::asm!(".pragma \"nounroll\";", options(nomem, nostack));
    }
}

/// Returns `value`, but hides it from LLVM's optimiser. A loop with such a bound is not unrolled.
#[inline(always)]
pub fn opaque(value: u32) -> u32 {
    arithmetic!("mov.b32 {}, {};", reg32, [reg32 value], cpu => value)
}

/// Like [`opaque`], for a global address. Constant offsets from the result stay immediates of their
/// accesses.
#[inline(always)]
pub fn opaque_address<T>(pointer: DevPtr<T>) -> DevPtr<T> {
    let address = pointer.address();
    DevPtr::new(arithmetic!("mov.b64 {}, {};", reg64, [reg64 address], cpu => address))
}

/// Like [`opaque_address`], for shared memory.
#[inline(always)]
pub fn opaque_shared(pointer: SharedPtr) -> SharedPtr {
    SharedPtr(opaque(pointer.0))
}

/// Returns `value`, and pins it to this point: LLVM must have computed it by here, and cannot move
/// its uses above the preceding instructions.
#[inline(always)]
pub fn settle(value: f32) -> f32 {
    on! {
        gpu => {
            let mut value = value;
            // SAFETY: the assembly is only a comment.
            unsafe { core::arch::asm!("// {}", inout(reg32) value, options(nostack)) };
            value
        },
        cpu => value,
    }
}

/// Returns `value`, but makes it seem to depend on a loop's `counter`, which must be below 2^31.
/// What is computed from the result is then not hoisted out of the loop, and so holds no registers
/// between iterations.
#[inline(always)]
pub fn afresh(value: u32, counter: u32) -> u32 {
    value + (opaque(counter) >> 31)
}

/// Tells the simulator that a protocol between GPUs has broken down and that the kernel is
/// reporting this, so further races are not the kernel's fault. It emits no instruction.
#[inline(always)]
pub fn stop_race_check() {
    #[cfg(not(target_arch = "nvptx64"))]
    crate::sim::stop_race_check();
}
