//! Steering the compiler.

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
