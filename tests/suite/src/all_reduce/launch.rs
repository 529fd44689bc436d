//! Launches a described call through the typed builders.

use anyhow::{Result, bail, ensure};
use warpweld::{
    DecodeScale, Device, E8m0, Element, EncodeScale, Format, Group, QuantizedMut, ShardedResidual,
    Stream, View, ViewMut,
};

use super::call::{Call, EPS, Method, shard};
use super::place::Placement;
use super::steps::{Further, Quant, Residual};
use crate::harness::image::{TensorLocation, Uploaded};
use crate::quantize::PerTensorScale;

/// # Safety
/// The placement must describe this call's tensors, of type `T`, in `memory`, which must stay allocated
/// until the call has run.
pub unsafe fn launch<T: Element>(
    (call, placement): &(Call, Placement),
    memory: &Uploaded,
    (device, group): (&Device, &mut Group),
    stream: &Stream,
) -> Result<()> {
    let (shape @ [tokens, hidden], dependent) = (call.shape, call.dependent);
    let own = shard(tokens, group.rank(), group.size());
    ensure!(group.shard(tokens) == own, "the shard is {:?}, not {own:?}", group.shard(tokens));
    // SAFETY: the caller has promised that every location holds a live tensor of this shape and type.
    unsafe {
        macro_rules! matrix {
            ($view:ident, $location:expr) => {
                $view::<_, 2>::from_raw_strided(
                    memory.address($location)?,
                    shape,
                    [$location.stride, 1],
                )
            };
        }
        let input: View<T, 2> = matrix!(View, placement.input);
        let other = match (call.method, placement.output) {
            (Method::ReduceScatter, Some(to)) => {
                Some(group.reduce_scatter(input, matrix!(ViewMut, to).narrow(0, own)?))
            }
            (Method::AllGather, Some(to)) => {
                Some(group.all_gather(input.narrow(0, own)?, matrix!(ViewMut, to)))
            }
            (Method::Barrier, _) => Some(group.barrier()),
            _ => None,
        };
        if let Some(other) = other {
            return Ok(other.dependent_launch(dependent).launch(stream)?);
        }

        let vector = |location: TensorLocation| {
            memory.address(location).map(|at| View::<T, 1>::from_raw(at, [hidden]))
        };
        let (is_wide, residual) = (call.further == Further::Gpt2, call.steps.residual);
        // The builders share their methods, but no trait.
        macro_rules! with_steps {
            ($builder:expr) => {{
                let mut built = $builder.dependent_launch(dependent);
                if let Some(location) = placement.bias {
                    built = built.bias(vector(location)?);
                }
                if let Some(location) = placement.sandwich {
                    built = built.sandwich_norm(vector(location)?, EPS).weight_bias(1.0);
                }
                if let Some(location) = placement.branch {
                    let [own, other, both] = Further::FACTORS;
                    built = built.add_branch(matrix!(View, location), own, other).scale(both);
                }
                built = match (placement.residual, residual == Residual::InPlace) {
                    _ if residual.is_sharded() => built,
                    (Some(at), true) if is_wide => built.add_residual_f32(matrix!(ViewMut, at)),
                    (Some(at), true) => built.add_residual(matrix!(ViewMut, at)),
                    (Some(at), false) if is_wide => built.add_residual_from_f32(matrix!(View, at)),
                    (Some(at), false) => built.add_residual_from(matrix!(View, at)),
                    (None, _) => built,
                };
                built = match placement.residual_out {
                    Some(at) if is_wide => built.residual_out_f32(matrix!(ViewMut, at)),
                    Some(at) => built.residual_out(matrix!(ViewMut, at)),
                    None => built,
                };
                built = match placement.gamma {
                    Some(at) if is_wide => built.layer_norm(vector(at)?, EPS),
                    Some(at) => built.rms_norm(vector(at)?, EPS),
                    None => built,
                };
                if let Some(location) = placement.beta {
                    built = built.beta(vector(location)?);
                }
                if let Some(location) = placement.output {
                    built = built.output(matrix!(ViewMut, location));
                }
                if let Some((quant, locations)) = call.steps.quant.zip(placement.quantized) {
                    built = built.quantize(destination(quant, shape, locations, memory)?);
                }
                built
            }};
        }
        let experts = placement.experts.as_ref().map(|it| it.experts(memory, input)).transpose()?;
        if let (Method::Alone, Some(experts)) = (call.method, experts) {
            return Ok(with_steps!(device.moe_finalize(experts)).launch(stream)?);
        }

        let (mut narrow, mut wide) = match placement.residual.filter(|_| residual.is_sharded()) {
            Some(at) if is_wide => (None, Some(group.shard_residual(matrix!(ViewMut, at)))),
            Some(at) => (Some(group.shard_residual(matrix!(ViewMut, at))), None),
            None => (None, None),
        };
        macro_rules! all_reduce {
            ($builder:expr) => {{
                let built = match (with_steps!($builder), &mut narrow, &mut wide) {
                    (built, Some(sharded), _) => built.add_sharded_residual(sharded),
                    (built, _, Some(sharded)) => built.add_sharded_residual_f32(sharded),
                    (built, None, None) => built,
                };
                match call.method {
                    Method::By(algorithm) => built.algorithm(algorithm).launch(stream)?,
                    // Dropping a `Deferred` must finish it too.
                    _ if tokens % 2 == 0 => drop(built.launch_deferred(stream)?),
                    _ => built.launch_deferred(stream)?.finish()?,
                }
            }};
        }
        match experts {
            Some(experts) => all_reduce!(group.all_reduce_moe(experts)),
            None => all_reduce!(group.all_reduce(input)),
        }
        end_sharding(call, narrow, group, stream)?;
        end_sharding(call, wide, group, stream)
    }
}

fn end_sharding<Z: Element>(
    call: &Call,
    sharded: Option<ShardedResidual<'_, Z>>,
    group: &mut Group,
    stream: &Stream,
) -> Result<()> {
    match sharded {
        Some(sharded) if call.steps.residual == Residual::Gathered => {
            group.gather_residual(sharded).dependent_launch(call.dependent).launch(stream)?;
        }
        Some(sharded) => sharded.discard(),
        None => {}
    }
    Ok(())
}

/// # Safety
/// The three locations must hold the codes, the written scales and the given scale of this format and shape,
/// and stay allocated until the call has run.
unsafe fn destination<'a>(
    Quant { format, layout, scale, restricted }: Quant,
    shape: [usize; 2],
    [codes, scales, given]: [TensorLocation; 3],
    memory: &Uploaded,
) -> Result<QuantizedMut<'a, 2>> {
    let (len, given) = (format.scales_len(layout, shape)?, memory.address(given)?);
    let decodes = matches!(scale, PerTensorScale::Decode(_));
    // SAFETY: the caller has promised that the locations hold live tensors of this format's sizes.
    unsafe {
        macro_rules! with {
            ($constructor:ident, $scales:expr) => {{
                let (address, shape) = (memory.address(codes)?, format.codes_shape(shape)?);
                let codes = ViewMut::from_raw_strided(address, shape, [codes.stride, 1]);
                QuantizedMut::$constructor(codes, $scales)
            }};
        }
        macro_rules! scales {
            ($type:ty) => {
                ViewMut::<$type, 1>::from_raw(memory.address(scales)?, [len])
            };
        }
        let encode = View::<EncodeScale, 1>::from_raw(given, [1]);
        let decode = View::<DecodeScale, 1>::from_raw(given, [1]);
        let to = match format {
            Format::Int8 => with!(int8, encode),
            Format::Fp8 if decodes => with!(fp8, decode),
            Format::Fp8 => with!(fp8, encode),
            Format::Int8PerToken => with!(int8_per_token, scales!(_)),
            Format::Fp8PerToken if restricted => with!(fp8_per_token, scales!(_)).min_scale(true),
            Format::Fp8PerToken => with!(fp8_per_token, scales!(_)),
            Format::Fp8PerGroup if restricted => with!(fp8_per_group, scales!(E8m0)),
            Format::Fp8PerGroup => with!(fp8_per_group, scales!(DecodeScale)),
            Format::Nvfp4 if scale == PerTensorScale::Absent => with!(nvfp4, scales!(_)),
            Format::Nvfp4 if decodes => with!(nvfp4, scales!(_)).global_scale(decode),
            Format::Nvfp4 => with!(nvfp4, scales!(_)).global_scale(encode),
            Format::Mxfp4 => with!(mxfp4, scales!(_)),
            Format::Mxfp8 => with!(mxfp8, scales!(_)),
            _ => bail!("no all-reduce writes {format:?}"),
        };
        Ok(to.layout(layout))
    }
}
