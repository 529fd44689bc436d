//! Steering the compiler and the simulator.

use crate::global::DevPtr;
use crate::shared::SharedPtr;

/// Keeps the assembler from unrolling the loop whose body starts with this.
/// PTX: `.pragma "nounroll"`.
#[inline(always)]
pub fn no_unroll() {
    // SAFETY: no instruction.
    #[cfg(target_arch = "nvptx64")]
    unsafe {
        core::arch::asm!(".pragma \"nounroll\";", options(nomem, nostack));
    }
}

/// `value`, which LLVM can no longer see through. A loop that it bounds is not unrolled.
#[inline(always)]
pub fn opaque(value: u32) -> u32 {
    arithmetic!("mov.b32 {}, {};", reg32, [reg32 value], cpu => value)
}

/// [`opaque`] for an address. Constant offsets from it stay immediates of their accesses.
#[inline(always)]
pub fn opaque_address<T>(pointer: DevPtr<T>) -> DevPtr<T> {
    let address = pointer.address();
    DevPtr::new(arithmetic!("mov.b64 {}, {};", reg64, [reg64 address], cpu => address))
}

/// [`opaque_address`] for shared memory.
#[inline(always)]
pub fn opaque_shared(pointer: SharedPtr) -> SharedPtr {
    SharedPtr(opaque(pointer.0))
}

/// `value`, which LLVM must now have worked out: neither it nor its uses move past the instructions
/// around this point.
#[inline(always)]
pub fn settle(value: f32) -> f32 {
    on! {
        gpu => {
            let mut value = value;
            // SAFETY: no instruction.
            unsafe { core::arch::asm!("// {}", inout(reg32) value, options(nostack)) };
            value
        },
        cpu => value,
    }
}

/// `value`, as if it changed with a loop's `counter`, which is below 2^31. What follows from it is then
/// worked out in each turn, and takes no registers between them.
#[inline(always)]
pub fn afresh(value: u32, counter: u32) -> u32 {
    value + (opaque(counter) >> 31)
}

/// Tells the simulator that a protocol between GPUs has broken down and is being reported, so that races
/// no longer mean a fault in the kernel. It is no instruction.
#[inline(always)]
pub fn stop_race_check() {
    #[cfg(not(target_arch = "nvptx64"))]
    crate::sim::stop_race_check();
}
