//! The launches of a call on one GPU that may end in a quantizer, whatever produces its values.

use bytemuck::{Pod, Zeroable};
use warpweld_kernels::quantizers::{GlobalScaleParams, QuantizeParams};
use warpweld_kernels::table::scales;
use warpweld_simt::entry::Kernel;
use warpweld_simt::warp::WARP_SIZE;

use crate::device::{Device, LaunchConfig, Submission};
use crate::error::Result;
use crate::ops::operands::Operands;
use crate::ops::quantize::heuristics;
use crate::ops::quantize::quantized::QuantizedTensorMut;
use crate::ops::quantize::row_counts::{bad_count_record, check_batch};
use crate::tensor::TensorRef;

/// Checks `to` and `row_counts` against the shape of `operands`, which is that of the quantized values.
/// Returns parameters that have the batch, the quantized tensor and its padding, and nothing else.
#[inline]
pub(crate) fn check_destination(
    device: &Device,
    operands: &mut Operands,
    to: Option<&QuantizedTensorMut<'_>>,
    row_counts: Option<&TensorRef<'_>>,
) -> Result<QuantizeParams> {
    let mut params = QuantizeParams::zeroed();
    params.batch = check_batch(device, operands, row_counts)?;
    if let Some(to) = to {
        (params.rows.quantized, params.padding) = to.check(operands, row_counts.is_some())?;
    }
    Ok(params)
}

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
    /// Loads what a call may need beside the kernels that it chooses.
    pub fn prepare(device: &Device) -> Result<()> {
        bad_count_record(device)?;
        device.prepare(&scales::nvfp4_global.entry).map(drop)
    }

    /// Enqueues the kernel that `choose` gives, after those that measure global scales. Empty input gets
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
        let rows = &params.as_mut().rows;
        let (shape, by_rows) = (rows.shape, rows.quantized.needs_amax());
        // An empty row still has a per-token scale.
        let has_work = shape.rows > 0 && (shape.packs > 0 || by_rows);
        let choose = |params: &mut P| has_work.then(|| choose(params)).transpose();
        let run = |choice: Option<(&'static Kernel<P>, LaunchConfig)>, params: &P| {
            let Some((kernel, config)) = choice else { return Ok(()) };
            // SAFETY: the operands are checked, and this kernel and its grid were chosen for them.
            unsafe { device.launch(stream, kernel, LaunchConfig { dependent, ..config }, params) }
        };
        // All kernels are chosen before the first is launched, so that a refused call writes nothing.
        let quantizer = choose(&mut params)?;
        let count = to.map_or(0, QuantizedTensorMut::computed_global_scales);
        if count > 0 && !by_rows {
            // Each global scale's word is zeroed, raised to the amax, and then turned into the scale.
            let mut amax_params = params;
            let measuring = amax_params.as_mut();
            let scales = measuring.rows.quantized.scale;
            (measuring.rows, measuring.padding) = (measuring.rows.measuring(), Zeroable::zeroed());
            // This pass has no output, and a gap would give that an address.
            measuring.gaps.output = 0;
            let amax_kernel = choose(&mut amax_params)?;
            let update_scale = |measured: bool| {
                let config = heuristics::grid(count.div_ceil(WARP_SIZE), WARP_SIZE);
                let config = LaunchConfig { dependent, ..config };
                let params = GlobalScaleParams { scales, count, measured: measured.into() };
                // SAFETY: the check has found `count` scales, and they are borrowed for writing.
                unsafe { device.launch(stream, &scales::nvfp4_global, config, &params) }
            };
            update_scale(false)?;
            run(amax_kernel, &amax_params)?;
            update_scale(true)?;
        }
        run(quantizer, &params)
    }
}
