//! Operands that have either the activations' type or `f32`, as the call decides.

use core::array::from_fn;

use bytemuck::{Zeroable, cast};
use warpweld_simt::global::Line;
use warpweld_simt::warp::warp_shuffle_xor;

use crate::element::{Element, Floats, PACK};
use crate::matrix::{Matrix, PackCoord, pack_from};

/// A pack of `T`, or a pack of `f32` that is moved as two packs of a 16-bit `T`. One sequence of predicated
/// accesses then serves both types, with no branch that would wait for a load.
#[derive(Clone, Copy, Zeroable)]
#[zeroable(bound = "")]
pub(super) struct Mixed<T: Element>([T::Pack; 2]);

impl<T: Element> Mixed<T> {
    /// Loads a pack, or gives zeros if it does not exist. `may_be_f32` is a constant, without which the
    /// kernel has no second load.
    ///
    /// # Safety
    /// The conditions of [`Matrix::load`] hold for the type that `is_f32` names.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn load(matrix: &Matrix, at: PackCoord, may_be_f32: bool, is_f32: bool) -> Self {
        let [first, second] = halves(at, is_f32);
        // SAFETY: the halves that exist cover exactly the pack's bytes.
        unsafe {
            let first = matrix.load::<T>(first);
            Self([first, if may_be_f32 { matrix.load::<T>(second) } else { Zeroable::zeroed() }])
        }
    }

    /// Stores a pack, which is rounded unless the matrix holds `f32`.
    ///
    /// # Safety
    /// The conditions of [`Matrix::store`] hold for the type that `is_f32` names.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn store(matrix: &Matrix, at: PackCoord, is_f32: bool, values: Floats) {
        let ([first, second], lines) = (halves(at, is_f32), cast::<_, [Line; 2]>(values));
        let pack = if is_f32 { pack_from::<T>(|_| lines[0]) } else { T::round(values) };
        // SAFETY: the halves that exist cover exactly the pack's bytes.
        unsafe {
            matrix.store::<T>(first, pack);
            if is_f32 {
                matrix.store::<T>(second, pack_from::<T>(|_| lines[1]));
            }
        }
    }

    /// Stores a pack of `f32` in a row of `packs`. Two lanes swap halves first, so that each store fills whole
    /// sectors, which halves the traffic to the L2 cache.
    ///
    /// # Safety
    /// The whole warp calls this, with consecutive packs from an even one on. They are whole and aligned, the
    /// matrix has those that exist, and no other warp touches them.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn store_by_pairs(matrix: &Matrix, at: PackCoord, packs: u32, values: Floats) {
        let ([low, high], is_odd) = (cast::<_, [[f32; PACK / 2]; 2]>(values), at.pack & 1 != 0);
        let sent = if is_odd { low } else { high };
        // SAFETY: the whole warp is here, and a half is stored only if its pack exists.
        unsafe {
            let received = from_fn(|i| warp_shuffle_xor(sent[i], 1));
            let lines = if is_odd { [received, high] } else { [low, received] };
            let even = at.pack & !1;
            let to = matrix.address::<f32>(PackCoord { pack: even, ..at }).cast::<Line>();
            let to = to.at(at.pack & 1);
            to.store_if(even < packs, cast(lines[0]));
            to.at(2).store_if(even + 1 < packs, cast(lines[1]));
        }
    }

    /// The pack, if it is not one of `f32`.
    #[cfg_attr(gpu, inline(always))]
    pub fn narrow(self) -> T::Pack {
        self.0[0]
    }

    /// Widens the pack exactly.
    #[cfg_attr(gpu, inline(always))]
    pub fn widen(self, is_f32: bool) -> Floats {
        let [first, second] = self.0;
        if is_f32 { cast([first[0], second[0]]) } else { T::widen(first) }
    }
}

/// The packs of 16-bit elements that hold the pack `at`. The second exists only for `f32`.
#[cfg_attr(gpu, inline(always))]
fn halves(at: PackCoord, is_f32: bool) -> [PackCoord; 2] {
    let shift = u32::from(is_f32);
    let (pack, count) = (at.pack << shift, at.elementwise.map(|count| count << shift));
    let rest = count.map(|count| count.saturating_sub(PACK as u32));
    [
        PackCoord { pack, elementwise: count, ..at },
        PackCoord { pack: pack + 1, elementwise: rest, exists: at.exists & is_f32, ..at },
    ]
}
