//! Steering the compiler.

use crate::global::DevPtr;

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
