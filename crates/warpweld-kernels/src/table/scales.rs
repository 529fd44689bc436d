//! The kernels that touch only scales.

use crate::quantizers::{GlobalScaleParams, MoveScalesParams, global_scale, move_scales};

kernels! {
    scales:

    /// Runs before and after [`quantize::amax`](super::quantize::amax), to make NVFP4's global scale.
    nvfp4_global(GlobalScaleParams), max_threads [32] = global_scale;
    /// Copies scales from one layout to another.
    relayout(MoveScalesParams), max_threads [1024] = move_scales;
}
