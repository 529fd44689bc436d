//! The driver's NVLS multicast objects.

use std::sync::Arc;

use super::context::{InContext, Owned};
use super::driver::{self, CUdevice, CUmulticastObjectProp, returned};
use super::gpu::Gpu;
use super::vmm::{Mapped, Mapping, Reference, handle_type};
use crate::backend::Memory;
use crate::backend::share::{AllocProps, MulticastObject};
use crate::error::Result;

/// The recommended granularity can be 512 MiB, so it is used only if rounding up to it adds no more
/// than the size divided by this number.
const TOLERATED_WASTE: usize = 8;

/// A rank's binding to a multicast object, and its mapping of the object. The fields are dropped in
/// this order.
pub(super) struct MulticastMapping {
    _binding: InContext<Owned<(u64, CUdevice, usize)>>,
    mapping: InContext<Mapping>,
    _object: Arc<dyn MulticastObject>,
}

fn properties(props: &AllocProps) -> CUmulticastObjectProp {
    CUmulticastObjectProp {
        numDevices: props.multicast.unwrap_or(1) as u32,
        size: props.bytes,
        handleTypes: handle_type(props.sharing) as u64,
        flags: 0,
    }
}

pub(super) fn granule(gpu: &Gpu, props: &AllocProps) -> Result<usize> {
    let (bytes, properties) = (props.bytes, properties(props));
    // SAFETY: the call only reads `properties`, and writes its result.
    let ask = |which| unsafe {
        gpu.call(|| returned(|out| driver::cuMulticastGetGranularity(out, &properties, which)))
    };
    let least = ask(driver::CU_MULTICAST_GRANULARITY_MINIMUM)?;
    let best = ask(driver::CU_MULTICAST_GRANULARITY_RECOMMENDED)?.max(least).max(1);
    Ok(if bytes.next_multiple_of(best) - bytes <= bytes / TOLERATED_WASTE { best } else { least })
}

pub(super) fn create(gpu: &Gpu, props: &AllocProps) -> Result<Reference> {
    // SAFETY: the call writes a new reference.
    unsafe { Reference::new(gpu, |out| driver::cuMulticastCreate(out, &properties(props))) }
}

pub(super) fn join(gpu: &Gpu, object: &Reference) -> Result<()> {
    // SAFETY: `object` holds a reference, so the multicast object is live.
    gpu.call(|| unsafe { driver::cuMulticastAddDevice(object.raw(), gpu.ordinal) })
}

/// Binds `memory` to `object`, and maps the object. `owner` keeps `object` alive.
pub(super) fn bind(
    gpu: &Gpu,
    props: &AllocProps,
    (object, owner): (&Reference, Arc<dyn MulticastObject>),
    memory: &Mapped,
) -> Result<MulticastMapping> {
    let bytes = props.bytes;
    // SAFETY: the object and the memory are live and have `bytes` bytes, and are unbound once.
    let _binding = InContext::make(&gpu.context, || unsafe {
        driver::cuMulticastBindMem(object.raw(), 0, memory.reference.raw(), 0, bytes, 0)?;
        Ok(Owned::new((object.raw(), gpu.ordinal, bytes), |(object, device, bytes)| {
            driver::cuMulticastUnbind(object, device, 0, bytes)
        }))
    })?;
    Ok(MulticastMapping { mapping: object.map(gpu, props)?, _binding, _object: owner })
}

impl Memory for MulticastMapping {
    fn address(&self) -> u64 {
        self.mapping.address()
    }
}
