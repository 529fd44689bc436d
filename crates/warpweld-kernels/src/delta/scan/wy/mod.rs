//! The WY pass, which solves the triangular system of every chunk at once.
//!
//! Let `Γ[i, l]` be the decay from token `l` to token `i`, and `ρ` and `σ` the factors of `k` and `q`, which
//! hold their norms and the scale. Token `i` adds `k[i]` times a mix of the chunk's residuals to the state,
//! and `Z[j, i]` is the share of residual `j` in that mix:
//!
//! ```text
//! L[i, l] = -beta[i] ρ[i]² Γ[i, l] (K Kᵀ)[i, l]    for l < i, else 0
//! M[i, l] = σ[i] Γ[i, l] (Q Kᵀ)[i, l]              for l <= i, else 0
//! Z       = diag(beta ρ) (I - Lᵀ)⁻¹
//! N       = Z Mᵀ
//! ```
//!
//! A CTA is one warpgroup, with 16 tokens in each warp. It computes `K Kᵀ` and `Q Kᵀ` once for up to four
//! value heads. For each of those, a warp writes its rows of `L` and `M` to shared memory, and inverts its
//! block of the diagonal in `f32`. It then finds its rows of `Z` by substitution, a block at a time.
//! Those products take [split](crate::tile::Split) operands, unless the chunk is well conditioned (`conditioning.rs`).

mod conditioning;
mod gates;
mod kernel;
mod smem;
mod solve;
mod system;

pub use kernel::{WyParams, chunk_places, wy};
pub use smem::{MAX_HEADS, shared_bytes};
