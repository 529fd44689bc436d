//! The producer of a schedule whose transport already has this rank's values.

use bytemuck::Zeroable;

use crate::element::Element;
use crate::fused::Producer;
use crate::matrix::PackCoord;

/// Stands for a producer that has already run. The transport loads this rank's `x` with all the others.
pub(super) struct Produced;

impl<T: Element> Producer<T> for Produced {
    type Loaded = ();

    #[cfg_attr(gpu, inline(always))]
    unsafe fn load(&self, _: PackCoord) {}

    #[cfg_attr(gpu, inline(always))]
    unsafe fn produce<const N: usize>(&self, _: [(); N]) -> [T::Pack; N] {
        [T::Pack::zeroed(); N]
    }
}
