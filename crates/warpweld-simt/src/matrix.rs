//! Warp-level tensor core instructions: `ldmatrix`, `stmatrix` and `mma`.
//!
//! Their 16-bit fragments consist of 8 x 8 matrices. Lane `l` holds two elements of each matrix in
//! one register: row `l / 4`, columns `2 * (l % 4)` and `2 * (l % 4) + 1`.
//!
//! # Safety
//! Every lane of the warp must make each call, in uniform control flow.

#[cfg(target_arch = "nvptx64")]
use core::arch::asm;

use crate::shared::SharedPtr;

/// The element type of a matrix product's operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Operand {
    /// IEEE half precision.
    F16,
    /// bfloat16, the upper half of an `f32`.
    Bf16,
}

/// Loads four matrices. Lane `l` passes the address of row `l % 8` of matrix `l / 8`. PTX:
/// `ldmatrix.x4`.
///
/// # Safety
/// The whole warp makes this call in uniform control flow. Each row is 16 aligned bytes in bounds,
/// and no write races with the load.
#[inline(always)]
pub unsafe fn load<const TRANSPOSED: bool>(row: SharedPtr) -> [u32; 4] {
    on! {
        gpu => {
            let (a, b, c, d);
            macro_rules! load {
                ($ptx:literal) => {
                    asm!(concat!($ptx, " {{{}, {}, {}, {}}}, [{}];"), out(reg32) a, out(reg32) b,
                        out(reg32) c, out(reg32) d, in(reg32) row.0, options(nostack))
                };
            }
            // SAFETY: the caller guarantees that the whole warp is here, with aligned rows in
            // bounds.
            unsafe {
                match TRANSPOSED {
                    true => load!("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16"),
                    false => load!("ldmatrix.sync.aligned.m8n8.x4.shared.b16"),
                }
            }
            [a, b, c, d]
        },
        cpu => model::load(row, TRANSPOSED),
    }
}

/// Stores four matrices, in the layout of [`load`]. PTX: `stmatrix.x4`.
///
/// # Safety
/// The target is `sm_90` or later, and the whole warp makes this call in uniform control flow. Each
/// row is 16 aligned bytes in bounds, and no access races with the store.
#[inline(always)]
pub unsafe fn store<const TRANSPOSED: bool>(row: SharedPtr, matrices: [u32; 4]) {
    on! {
        gpu => {
            let [a, b, c, d] = matrices;
            macro_rules! store {
                ($ptx:literal) => {
                    asm!(concat!($ptx, " [{}], {{{}, {}, {}, {}}};"), in(reg32) row.0, in(reg32) a,
                        in(reg32) b, in(reg32) c, in(reg32) d, options(nostack))
                };
            }
            // SAFETY: the caller guarantees `sm_90`, and that the whole warp is here, with aligned
            // rows in bounds.
            unsafe {
                match TRANSPOSED {
                    true => store!("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16"),
                    false => store!("stmatrix.sync.aligned.m8n8.x4.shared.b16"),
                }
            }
        },
        cpu => model::store(row, matrices, TRANSPOSED),
    }
}

/// Returns `sums + a * b`, where `a` is 16 x 16 and `b` is 16 x 8. PTX: `mma.m16n8k16`.
///
/// The registers of `a` are its upper left, lower left, upper right and lower right 8 x 8 matrices.
/// Those of `b` are the left and right matrices of its transpose. `sums` holds the lane's two
/// accumulators of the upper matrix, and then its two of the lower.
///
/// # Safety
/// The whole warp makes this call in uniform control flow.
#[inline(always)]
pub unsafe fn multiply(operand: Operand, sums: [f32; 4], a: [u32; 4], b: [u32; 2]) -> [f32; 4] {
    on! {
        gpu => {
            let (w, x, y, z);
            macro_rules! multiply {
                ($ptx:literal) => {
                    asm!(concat!($ptx, " {{{},{},{},{}}},{{{},{},{},{}}},{{{},{}}},{{{},{},{},{}}};"),
                        out(reg32) w, out(reg32) x, out(reg32) y, out(reg32) z,
                        in(reg32) a[0], in(reg32) a[1], in(reg32) a[2], in(reg32) a[3],
                        in(reg32) b[0], in(reg32) b[1], in(reg32) sums[0], in(reg32) sums[1],
                        in(reg32) sums[2], in(reg32) sums[3], options(nomem, nostack))
                };
            }
            // SAFETY: the caller guarantees that the whole warp is here. The instruction uses only
            // registers.
            unsafe {
                match operand {
                    Operand::F16 => multiply!("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"),
                    Operand::Bf16 => multiply!("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"),
                }
            }
            [w, x, y, z]
        },
        cpu => model::multiply(operand, sums, a, b),
    }
}

/// Returns `sums + a * b` in TF32, where `a` is 16 x 8 and `b` is 8 x 8. The lowest 13 bits of each
/// operand are ignored. PTX: `mma.m16n8k8`.
///
/// Lane `l` holds the elements at `k = l % 4` and `k = l % 4 + 4`. `a` has the first of these for
/// rows `l / 4` and `l / 4 + 8`, and then the second for both rows. `b` has both for column
/// `l / 4`. `sums` is as in [`multiply`].
///
/// # Safety
/// The whole warp makes this call in uniform control flow.
#[inline(always)]
pub unsafe fn multiply_tf32(sums: [f32; 4], a: [f32; 4], b: [f32; 2]) -> [f32; 4] {
    on! {
        gpu => {
            let (w, x, y, z);
            // SAFETY: the caller guarantees that the whole warp is here. The instruction uses only
            // registers.
            unsafe {
                asm!("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 \
                    {{{},{},{},{}}},{{{},{},{},{}}},{{{},{}}},{{{},{},{},{}}};",
                    out(reg32) w, out(reg32) x, out(reg32) y, out(reg32) z,
                    in(reg32) a[0], in(reg32) a[1], in(reg32) a[2], in(reg32) a[3],
                    in(reg32) b[0], in(reg32) b[1], in(reg32) sums[0], in(reg32) sums[1],
                    in(reg32) sums[2], in(reg32) sums[3], options(nomem, nostack));
            }
            [w, x, y, z]
        },
        cpu => model::multiply_tf32(sums, a, b),
    }
}

/// Tensor cores add a row's products in an order of their own, and truncate. So these models match
/// the GPU bit for bit only where the sums are exact.
#[cfg(not(target_arch = "nvptx64"))]
pub(crate) mod model {
    use core::array::from_fn;

    use warpweld_sim::Write;

    use super::{Operand, SharedPtr};
    use crate::convert::{from_bf16x2, from_f16x2};
    use crate::{sim, warp};

    fn half(pair: u32, index: usize) -> u32 {
        pair >> (16 * (index % 2)) & 0xFFFF
    }

    pub(super) fn load(row: SharedPtr, transposed: bool) -> [u32; 4] {
        let lane = warp::lane_id() as usize;
        sim::warp_exchange(row.read_line(), |rows| {
            from_fn(|matrix| {
                let row = |row: usize| rows[8 * matrix + row];
                let of_column = |from| half(row(2 * (lane % 4) + from)[lane / 8], lane / 4);
                if transposed { of_column(0) | of_column(1) << 16 } else { row(lane / 4)[lane % 4] }
            })
        })
    }

    pub(super) fn store(to: SharedPtr, matrices: [u32; 4], transposed: bool) {
        let lane = warp::lane_id() as usize;
        let (matrix, row) = (lane / 8, lane % 8);
        let line = sim::warp_exchange(matrices, |lanes| {
            let of_row = |from: usize| half(lanes[4 * from + row / 2][matrix], row);
            from_fn(|pair| match transposed {
                true => of_row(2 * pair) | of_row(2 * pair + 1) << 16,
                false => lanes[4 * row + pair][matrix],
            })
        });
        to.write_line(line, Write::Store);
    }

    #[inline]
    pub(crate) fn widen(operand: Operand, pairs: [u32; 8]) -> [f32; 16] {
        bytemuck::cast(match operand {
            Operand::F16 => pairs.map(from_f16x2),
            Operand::Bf16 => pairs.map(from_bf16x2),
        })
    }

    /// Gathers one row of two matrices that lie side by side. The lanes hold those matrices in
    /// these two `registers`.
    #[inline]
    pub(crate) fn row(lanes: &[[u32; 6]], row: usize, registers: [usize; 2]) -> [u32; 8] {
        from_fn(|pair| lanes[4 * row + pair % 4][registers[pair / 4]])
    }

    #[inline]
    pub(crate) fn dot(a: &[f32; 16], b: &[f32; 16]) -> f32 {
        let quarters: [f32; 4] = from_fn(|k| {
            (a[k] * b[k] + a[k + 4] * b[k + 4]) + (a[k + 8] * b[k + 8] + a[k + 12] * b[k + 12])
        });
        (quarters[0] + quarters[2]) + (quarters[1] + quarters[3])
    }

    pub(super) fn multiply(operand: Operand, sums: [f32; 4], a: [u32; 4], b: [u32; 2]) -> [f32; 4] {
        let lane = warp::lane_id() as usize;
        sim::warp_exchange([a[0], a[1], a[2], a[3], b[0], b[1]], |lanes| {
            let rows = [[0, 2], [1, 3]].map(|pair| widen(operand, row(lanes, lane / 4, pair)));
            let columns = [0, 1].map(|at| widen(operand, row(lanes, 2 * (lane % 4) + at, [4, 5])));
            from_fn(|at| sums[at] + dot(&rows[at / 2], &columns[at % 2]))
        })
    }

    pub(super) fn multiply_tf32(sums: [f32; 4], a: [f32; 4], b: [f32; 2]) -> [f32; 4] {
        let lane = warp::lane_id() as usize;
        let operands = [a[0], a[1], a[2], a[3], b[0], b[1]].map(|value| value.to_bits() & !0x1FFF);
        sim::warp_exchange(operands, |lanes| {
            from_fn(|at| {
                let (row, column) = (lane / 4, 2 * (lane % 4) + at % 2);
                let product = |term: usize| {
                    f32::from_bits(lanes[4 * row + term % 4][at / 2 + 2 * (term / 4)])
                        * f32::from_bits(lanes[4 * column + term % 4][4 + term / 4])
                };
                sums[at] + (0..8).map(product).sum::<f32>()
            })
        })
    }
}
