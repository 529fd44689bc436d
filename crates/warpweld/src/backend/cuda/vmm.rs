//! Memory whose allocation, addresses and access are each managed on their own.

use std::ffi::c_void;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use bytemuck::Zeroable;
use rustix::io::{FdFlags, fcntl_setfd};

use super::context::{InContext, Owned};
use super::driver::{
    self, CUdevice, CUmemAccessDesc, CUmemAllocationHandleType, CUmemAllocationProp,
    CUmemFabricHandle, CUmemGenericAllocationHandle, CUmemLocation, returned,
};
use super::gpu::Gpu;
use crate::backend::Memory;
use crate::backend::share::{AllocProps, ShareableHandle};
use crate::{Result, Sharing};

/// One reference to an allocation or to a multicast object.
pub(super) struct Reference(InContext<Owned<CUmemGenericAllocationHandle>>);

/// Addresses at which a device can read and write. The fields are undone in their order.
pub(super) struct Mapping {
    mapped: Owned<(u64, usize)>,
    _reserved: Owned<(u64, usize)>,
}

/// An allocation, as one rank has mapped it.
pub(super) struct Mapped {
    pub mapping: InContext<Mapping>,
    pub reference: Reference,
}

pub(super) fn handle_type(sharing: Sharing) -> CUmemAllocationHandleType {
    match sharing {
        Sharing::Fabric => driver::CU_MEM_HANDLE_TYPE_FABRIC,
        Sharing::Descriptors => driver::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
        _ => driver::CU_MEM_HANDLE_TYPE_NONE,
    }
}

fn properties(gpu: &Gpu, sharing: Sharing) -> CUmemAllocationProp {
    CUmemAllocationProp {
        r#type: driver::CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes: handle_type(sharing),
        location: CUmemLocation::device(gpu.ordinal),
        ..Zeroable::zeroed()
    }
}

pub(super) fn granule(gpu: &Gpu, sharing: Sharing) -> Result<usize> {
    let (properties, least) = (properties(gpu, sharing), driver::CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    // SAFETY: only writes the result.
    gpu.call(|| unsafe {
        returned(|out| driver::cuMemGetAllocationGranularity(out, &properties, least))
    })
}

impl Reference {
    /// # Safety
    /// `make` writes a new reference.
    pub unsafe fn new(
        gpu: &Gpu,
        make: impl FnOnce(&mut CUmemGenericAllocationHandle) -> Result<()>,
    ) -> Result<Self> {
        // SAFETY: the caller's duty.
        let own = |raw| unsafe { Owned::new(raw, driver::cuMemRelease) };
        InContext::make(&gpu.context, || returned(make).map(own)).map(Self)
    }

    pub fn import(gpu: &Gpu, ticket: ShareableHandle) -> Result<Self> {
        // A descriptor is passed in place of the pointer, and a fabric handle behind it.
        let (pointer, sharing): (*mut c_void, _) = match &ticket {
            ShareableHandle::Descriptor(descriptor) => {
                let number = descriptor.as_raw_fd() as usize;
                (std::ptr::without_provenance_mut(number), Sharing::Descriptors)
            }
            ShareableHandle::Bytes(bytes) => (bytes.as_ptr().cast_mut().cast(), Sharing::Fabric),
        };
        // SAFETY: the ticket outlives the call, which only reads and checks it.
        unsafe {
            Self::new(gpu, |out| {
                driver::cuMemImportFromShareableHandle(out, pointer, handle_type(sharing))
            })
        }
    }

    pub fn raw(&self) -> CUmemGenericAllocationHandle {
        self.0.raw
    }

    /// `sharing` is what it was created for.
    pub fn export(&self, sharing: Sharing) -> Result<ShareableHandle> {
        let _entered = self.0.context.enter()?;
        // SAFETY: both calls below give room for their type of handle.
        let export = |to: *mut c_void| unsafe {
            driver::cuMemExportToShareableHandle(to, self.raw(), handle_type(sharing), 0)
        };
        if sharing == Sharing::Fabric {
            let mut handle: CUmemFabricHandle = [0; _];
            return export(handle.as_mut_ptr().cast()).map(|()| ShareableHandle::Bytes(handle));
        }
        let number = returned(|number: &mut i32| export(std::ptr::from_mut(number).cast()))?;
        // SAFETY: the driver has just opened it, and leaves closing it to its caller.
        let descriptor = unsafe { OwnedFd::from_raw_fd(number) };
        // The manual does not promise this flag. Setting it cannot fail on an open descriptor.
        let _ = fcntl_setfd(&descriptor, FdFlags::CLOEXEC);
        Ok(ShareableHandle::Descriptor(descriptor))
    }

    /// Maps all of it for this device.
    pub fn map(&self, gpu: &Gpu, props: &AllocProps) -> Result<InContext<Mapping>> {
        let &AllocProps { bytes, granule, .. } = props;
        // SAFETY: each step is undone once, with the range that it was done with.
        InContext::make(&gpu.context, || unsafe {
            let address = returned(|out| driver::cuMemAddressReserve(out, bytes, granule, 0, 0))?;
            let _reserved = Owned::new((address, bytes), |(at, n)| driver::cuMemAddressFree(at, n));
            driver::cuMemMap(address, bytes, 0, self.raw(), 0)?;
            let mapped = Owned::new((address, bytes), |(at, n)| driver::cuMemUnmap(at, n));
            let mapping = Mapping { mapped, _reserved };
            mapping.admit(gpu.ordinal).map(|()| mapping)
        })
    }
}

impl Mapping {
    pub fn address(&self) -> u64 {
        self.mapped.raw.0
    }

    /// Lets one more device read and write here.
    pub fn admit(&self, device: CUdevice) -> Result<()> {
        let (location, (address, bytes)) = (CUmemLocation::device(device), self.mapped.raw);
        let access =
            CUmemAccessDesc { location, flags: driver::CU_MEM_ACCESS_FLAGS_PROT_READWRITE };
        // SAFETY: the range is one whole mapping, and there is one description.
        unsafe { driver::cuMemSetAccess(address, bytes, &access, 1) }
    }
}

impl Mapped {
    pub fn create(gpu: &Gpu, props: &AllocProps) -> Result<Self> {
        let (bytes, properties) = (props.bytes, properties(gpu, props.sharing));
        // SAFETY: the call writes a new reference.
        let reference =
            unsafe { Reference::new(gpu, |out| driver::cuMemCreate(out, bytes, &properties, 0)) }?;
        Ok(Self { mapping: reference.map(gpu, props)?, reference })
    }

    pub fn import(gpu: &Gpu, props: &AllocProps, ticket: ShareableHandle) -> Result<Self> {
        let reference = Reference::import(gpu, ticket)?;
        Ok(Self { mapping: reference.map(gpu, props)?, reference })
    }
}

impl Memory for Mapped {
    fn address(&self) -> u64 {
        self.mapping.address()
    }
}
