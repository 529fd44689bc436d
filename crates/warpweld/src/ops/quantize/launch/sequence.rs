//! The launches of a call on one GPU that may end in a quantizer, whatever produces its values.

use bytemuck::{Pod, Zeroable};
use warpweld_kernels::quantizers::{GlobalScaleParams, QuantizeParams};
use warpweld_kernels::table::scales;
use warpweld_simt::entry::Kernel;
use warpweld_simt::warp::WARP_SIZE;

use crate::device::{Device, LaunchConfig, Submission};
use crate::error::Result;
use crate::ops::quantize::heuristics;
use crate::ops::quantize::quantized::QuantizedTensorMut;

/// What a call's launches have in common.
pub(crate) struct Sequence<'a> {
    pub device: &'a Device,
    pub stream: Submission<'a>,
    /// The tensor that receives the values quantized, once it has passed its check.
    pub to: Option<&'a QuantizedTensorMut<'a>>,
    /// Whether the launches use PDL.
    pub dependent: bool,
}

impl Sequence<'_> {
    /// Enqueues the kernel that `choose` gives, after those that compute a global scale. Empty input gets
    /// no kernel.
    ///
    /// # Safety
    /// Every operand in `params` has been checked against their shape. `choose` gives a kernel and a grid
    /// that suit the parameters as it leaves them.
    pub unsafe fn launch<P: Pod + AsMut<QuantizeParams>>(
        &self,
        mut params: P,
        choose: impl Fn(&mut P) -> Result<(&'static Kernel<P>, LaunchConfig)>,
    ) -> Result<()> {
        let Self { device, stream, to, dependent } = *self;
        let shape = params.as_mut().rows.shape;
        // An empty row still has a per-token scale.
        let is_per_token = to.is_some_and(|to| to.format.is_per_token());
        let has_work = shape.rows > 0 && (shape.packs > 0 || is_per_token);
        let choose = |params: &mut P| has_work.then(|| choose(params)).transpose();
        let run = |choice: Option<(&'static Kernel<P>, LaunchConfig)>, params: &P| {
            let Some((kernel, config)) = choice else { return Ok(()) };
            // SAFETY: the operands are checked, and this kernel and its grid were chosen for them.
            unsafe { device.launch(stream, kernel, LaunchConfig { dependent, ..config }, params) }
        };
        // All kernels are chosen before the first is launched, so that a refused call writes nothing.
        let quantizer = choose(&mut params)?;
        if to.is_some_and(QuantizedTensorMut::computes_global_scale) {
            // The global scale's word is zeroed, raised to the amax, and then turned into the scale.
            let mut amax_params = params;
            let measuring = amax_params.as_mut();
            let scale = measuring.rows.quantized.scale;
            (measuring.rows, measuring.padding) = (measuring.rows.measuring(), Zeroable::zeroed());
            let amax_kernel = choose(&mut amax_params)?;
            let update_scale = |measured: bool| {
                let config = LaunchConfig { dependent, ..heuristics::grid(1, WARP_SIZE) };
                let params = GlobalScaleParams { scale, measured: measured.into() };
                // SAFETY: the check has found `scale` to be one `f32`, and it is borrowed for writing.
                unsafe { device.launch(stream, &scales::nvfp4_global, config, &params) }
            };
            update_scale(false)?;
            run(amax_kernel, &amax_params)?;
            update_scale(true)?;
        }
        run(quantizer, &params)
    }
}
