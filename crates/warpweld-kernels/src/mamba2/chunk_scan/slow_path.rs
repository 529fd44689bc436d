//! The slow path, for outputs that the tensor cores left NaN or infinite.
//!
//! Multiplied by the zeros above the diagonal of `M`, a NaN or an infinity in `x` reaches up to 15
//! earlier rows. So each output that is not finite is computed again by itself, from only the terms
//! that it really has.

use warpweld_simt::global::DevPtr;
use warpweld_simt::hint::{no_unroll, opaque};
use warpweld_simt::math::fma;
use warpweld_simt::warp::lane_id;

use super::decay::decay_between;
use super::params::{ChunkScanParams, ROWS};
use super::work_tile::WorkTile;
use crate::element::Half;
use crate::recurrent::math::{exp, silu};
use crate::recurrent::tensor::float_or_zero;
use crate::tile::{SmemTile, WARP_ROWS, WARP_TILES};

impl<T: Half, const TAIL_FRAGS: usize> WorkTile<'_, T, TAIL_FRAGS> {
    /// The first of the two channels that this lane takes, if the head has them.
    #[cfg_attr(gpu, inline(always))]
    fn lane_channel(&self) -> Option<u32> {
        Some(self.first_channel + 2 * lane_id()).filter(|&channel| channel < self.channels)
    }

    /// Stores NaN in this warp's share of the head tile's outputs.
    ///
    /// # Safety
    /// The operands are valid.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn store_nan(&self) {
        let Some(channel) = self.lane_channel() else { return };
        let mut row = self.first_row + self.warp;
        while row < self.length.min(self.first_row + ROWS) {
            no_unroll();
            for at in 0..2 {
                let to = self.params.y.at(self.token + row, self.head, channel + at);
                // SAFETY: the row and the channel exist in `y`, and no other warp has that row.
                unsafe { to.store(T::round_pair([f32::NAN; 2]) as u16) }
            }
            row += WARP_TILES as u32;
        }
    }

    /// Recomputes those outputs in a warp tile that are not finite. `tile` starts at row `first` of
    /// the chunk.
    ///
    /// # Safety
    /// The operands are valid. This warp has written the warp tile and then synchronized, and no
    /// other warp uses it.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn recompute(&self, tile: SmemTile<T>, warp_tile: u32, first: u32) {
        let Some(channel) = self.lane_channel() else { return };
        let rows = self.length.saturating_sub(first + WARP_ROWS * warp_tile).min(WARP_ROWS);
        for index in 0..opaque(2 * rows) {
            no_unroll();
            let (row, at) = (WARP_ROWS * warp_tile + index / 2, index % 2);
            let pair = tile.element(row, 2 * lane_id());
            // SAFETY: no other lane touches this pair, and both its row and its channels exist.
            unsafe {
                if !T::widen_one((pair.load_f32().to_bits() >> (16 * at)) as u16).is_finite() {
                    let y = self.output(first + row, channel + at);
                    pair.offset(2 * at).store_u16(T::round_pair([y; 2]) as u16);
                }
            }
        }
    }

    /// Computes one output in `f32`. Each sum stops once it is NaN, because no further term can
    /// change it.
    ///
    /// # Safety
    /// The operands are valid, the chunk has that row, and the head has that channel.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn output(&self, row: u32, channel: u32) -> f32 {
        let ChunkScanParams { x, c, z, chunk, state_size, channels, .. } = *self.params;
        let dense = |base: DevPtr<u8>, row: u64, columns: u32| {
            base.offset::<u16>(2 * row * u64::from(columns))
        };
        // SAFETY: the row and the channel exist. Only the state's columns, and the chunk's rows up
        // to this one, are read.
        unsafe {
            let half = |from: DevPtr<u16>| T::widen_one(from.load());
            let float = |all, row| f32::from_bits(self.vector(all).at(row).load());
            let (token, later) = (self.token + row, float(self.params.da, row));
            let (mut sum, mut column) = (0.0f32, 0);
            while (column < state_size) & !sum.is_nan() {
                no_unroll();
                let os_row = self.head_index() * u64::from(state_size) + u64::from(column);
                let os = half(dense(self.params.os, os_row, channels).at(channel));
                sum = fma(half(c.at(token, self.group, column)), os, sum);
                column += 1;
            }
            let cb_row = self.group_index() * u64::from(chunk) + u64::from(row);
            let (cb, mut sum, mut column) =
                (dense(self.params.cb, cb_row, chunk), sum * exp(later), 0);
            while (column <= row) & !sum.is_nan() {
                no_unroll();
                let earlier = float(self.params.da, column);
                let decay = match later {
                    _ if column == row => 1.0,
                    f32::NEG_INFINITY => 0.0,
                    ..=0.0 => decay_between(earlier, later),
                    _ => exp(later - earlier),
                };
                let m_values = half(cb.at(column)) * decay * float(self.params.dc, column);
                sum = fma(m_values, half(x.at(self.token + column, self.head, channel)), sum);
                column += 1;
            }
            if !self.params.d.is_null() {
                let own = half(x.at(token, self.head, channel));
                sum = fma(float_or_zero(self.params.d, self.head), own, sum);
            }
            if z.is_given() { sum * silu(half(z.at(token, self.head, channel))) } else { sum }
        }
    }
}
