//! Copies of whole tiles by the tensor memory accelerator (`sm_90` and later).

use bytemuck::{Pod, Zeroable};

use crate::mbarrier::MBarrier;
use crate::shared::SharedPtr;

/// Rows in a tile, and 16-bit elements in a row.
pub const TILE: u32 = 64;
/// What a tile's copy counts on its barrier, however much of it lies outside the tensor.
pub const TILE_BYTES: u32 = TILE * TILE * 2;

/// The driver's description of a tensor of 16-bit elements with three axes, to be read in tiles of
/// [`TILE`] on the first and the last of them, with the 128-byte swizzle.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct TensorMap(pub [u64; 16]);

impl TensorMap {
    /// What the simulator takes for a map. `strides` are bytes; the last axis is dense.
    pub fn simulated(address: u64, shape: [u64; 3], strides: [u64; 2]) -> Self {
        let mut words = [0; 16];
        words[0] = address;
        words[1..4].copy_from_slice(&shape);
        words[4..6].copy_from_slice(&strides);
        Self(words)
    }
}

/// Starts to copy the tile whose first element is at `index`. What lies outside the tensor becomes
/// zero. PTX: `cp.async.bulk.tensor.3d`.
///
/// The hardware reads `map` where it lies among the kernel's parameters, at byte `OFFSET`.
///
/// # Safety
/// The target is `sm_90` or later, and `OFFSET` is as described and a multiple of 64. `to` is aligned
/// to 1024, and nobody touches the tile until `barrier` has seen its bytes.
#[inline(always)]
pub unsafe fn copy_tile<const OFFSET: usize>(
    to: SharedPtr,
    map: &TensorMap,
    index: [u32; 3],
    barrier: MBarrier,
) {
    on! {
        // SAFETY: the caller's duty. The builder puts the parameter's name in.
        gpu => unsafe {
            let _ = map;
            core::arch::asm!("{{ .reg .b64 map; mov.b64 map, warpweld_params;",
                "cvta.param.u64 map, map; add.u64 map, map, {};",
                "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes \
                    [{}], [map, {{{}, {}, {}}}], [{}]; }}",
                const OFFSET, in(reg32) to.0, in(reg32) index[2], in(reg32) index[1],
                in(reg32) index[0], in(reg32) barrier.0.0, options(nostack))
        },
        // SAFETY: the caller's duty.
        cpu => unsafe { model(to, map, index, barrier) },
    }
}

/// # Safety
/// As for [`copy_tile`].
#[cfg(not(target_arch = "nvptx64"))]
unsafe fn model(to: SharedPtr, map: &TensorMap, index: [u32; 3], barrier: MBarrier) {
    use crate::global::{DevPtr, Line};

    let [address, rows, planes, columns, row_bytes, plane_bytes, ..] = map.0;
    if !to.0.is_multiple_of(1024) || !columns.is_multiple_of(8) {
        crate::sim::fault(format_args!("a bulk copy of rows of {columns} goes to {}", to.0));
    }
    for line in 0..TILE_BYTES / 16 {
        let [row, plane, column] =
            [index[0] + line / 8, index[1], index[2] + line % 8 * 8].map(u64::from);
        let from =
            DevPtr::<Line>::new(address + row * row_bytes + plane * plane_bytes + 2 * column);
        // SAFETY: the map describes live memory.
        let data = unsafe { from.load_if(row < rows && plane < planes && column < columns) };
        let how = warpweld_sim::Write::Bulk(barrier.0.0);
        SharedPtr(crate::shared::swizzled(to.0 + 16 * line)).write_line(data, how);
    }
    barrier.count_bytes(TILE_BYTES);
}
