//! Which of the driver's mechanisms serves each way of sharing, and what its refusals mean.

use std::any::Any;
use std::sync::{Arc, Mutex};

use super::driver::{self, returned};
use super::gpu::Gpu;
use super::memory::{self, Plain};
use super::vmm::{self, Mapped, Reference};
use super::{ipc, multicast};
use crate::backend::share::{
    AllocProps, Attempt, MulticastObject, SetupError, Share, ShareableHandle, SharedMemory,
};
use crate::backend::{Memory, SHAREABLE_GRANULE};
use crate::{Error, Sharing, lock};

/// Memory or a multicast object, with the way of sharing that it was made for.
struct Exportable<T>(T, Sharing);

fn is_plain(props: &AllocProps) -> bool {
    let AllocProps { sharing, multicast, .. } = props;
    matches!(sharing, Sharing::InProcess | Sharing::LegacyIpc) && multicast.is_none()
}

/// Any error but a lack of memory may be a machine's way to say that it does not allow this.
fn setback(error: Error) -> SetupError {
    let Error::Driver { code, .. } = error else { return error.into() };
    let hint = match code {
        driver::CUDA_ERROR_OUT_OF_MEMORY => return error.into(),
        driver::CUDA_ERROR_NOT_PERMITTED => {
            "; fabric handles need an IMEX channel, which a container must be given"
        }
        driver::CUDA_ERROR_SYSTEM_NOT_READY | driver::CUDA_ERROR_ILLEGAL_STATE => {
            "; check the fabric manager"
        }
        _ => "",
    };
    SetupError::refused(format!("{error}{hint}"))
}

fn own_kind<T: Any>(value: &dyn Any) -> Attempt<&T> {
    let foreign = || SetupError::refused("the memory is of another kind");
    value.downcast_ref::<Exportable<T>>().map(|value| &value.0).ok_or_else(foreign)
}

impl Gpu {
    fn require(&self, attribute: driver::CUdevice_attribute, feature: &str) -> Attempt<()> {
        // SAFETY: only writes the result. A driver that does not know the attribute gives an error.
        match returned(|has| unsafe { driver::cuDeviceGetAttribute(has, attribute, self.ordinal) })
        {
            Ok(1) => Ok(()),
            _ => Err(SetupError::refused(format!("the device or its driver has no {feature}"))),
        }
    }
}

impl Share for Gpu {
    fn granule(&self, props: &AllocProps) -> Attempt<usize> {
        if is_plain(props) {
            return Ok(SHAREABLE_GRANULE);
        }
        let managed = driver::CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED;
        self.require(managed, "virtual memory management")?;
        match props.sharing {
            Sharing::Fabric => self.require(
                driver::CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED,
                "fabric handles",
            )?,
            Sharing::Descriptors => self.require(
                driver::CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
                "file descriptors for memory",
            )?,
            _ => {}
        }
        let granule = vmm::granule(self, props.sharing).map_err(setback)?.max(1);
        if props.multicast.is_none() {
            return Ok(granule);
        }
        let rounded = AllocProps { bytes: props.bytes.next_multiple_of(granule), ..*props };
        Ok(multicast::granule(self, &rounded).map_err(setback)?.max(granule))
    }

    fn allocate_shared(&self, props: &AllocProps) -> Attempt<Box<dyn SharedMemory>> {
        let &AllocProps { sharing, bytes, .. } = props;
        Ok(if is_plain(props) {
            Box::new(Exportable(memory::allocate(&self.context, bytes)?, sharing))
        } else {
            Box::new(Exportable(Mapped::create(self, props).map_err(setback)?, sharing))
        })
    }

    fn import(&self, props: &AllocProps, ticket: ShareableHandle) -> Attempt<Box<dyn Memory>> {
        Ok(match ticket {
            ShareableHandle::Bytes(handle) if is_plain(props) => {
                Box::new(ipc::open(self, handle).map_err(setback)?)
            }
            ticket => Box::new(Mapped::import(self, props, ticket).map_err(setback)?),
        })
    }

    fn reach(&self, memory: &dyn SharedMemory) -> Attempt<()> {
        let reached = if let Ok(mapped) = own_kind::<Mapped>(memory) {
            if mapped.mapping.context.raw == self.context.raw {
                return Ok(());
            }
            // Every rank of the process changes the same mapping's access at this moment.
            static TURN: Mutex<()> = Mutex::new(());
            let _turn = lock(&TURN);
            self.call(|| mapped.mapping.admit(self.ordinal))
        } else {
            let owner = own_kind::<Plain>(memory)?.context.raw;
            if owner == self.context.raw {
                return Ok(());
            }
            // SAFETY: both contexts are live.
            self.call(|| unsafe { driver::cuCtxEnablePeerAccess(owner, 0) })
        };
        match reached {
            Err(Error::Driver { code: driver::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED, .. }) => {
                Ok(())
            }
            other => other.map_err(setback),
        }
    }

    fn create_multicast(&self, props: &AllocProps) -> Attempt<Arc<dyn MulticastObject>> {
        let object = multicast::create(self, props).map_err(setback)?;
        Ok(Arc::new(Exportable(object, props.sharing)))
    }

    fn import_multicast(
        &self,
        props: &AllocProps,
        ticket: ShareableHandle,
    ) -> Attempt<Arc<dyn MulticastObject>> {
        let object = Reference::import(self, ticket).map_err(setback)?;
        Ok(Arc::new(Exportable(object, props.sharing)))
    }

    fn join_multicast(&self, object: &dyn MulticastObject) -> Attempt<()> {
        multicast::join(self, own_kind(object)?).map_err(setback)
    }

    fn bind_multicast(
        &self,
        props: &AllocProps,
        object: Arc<dyn MulticastObject>,
        own: &dyn SharedMemory,
        _copies: &[u64],
    ) -> Attempt<Box<dyn Memory>> {
        let held = (own_kind(&*object)?, Arc::clone(&object));
        Ok(Box::new(multicast::bind(self, props, held, own_kind(own)?).map_err(setback)?))
    }
}

impl<T: Memory> Memory for Exportable<T> {
    fn address(&self) -> u64 {
        self.0.address()
    }
}

impl SharedMemory for Exportable<Plain> {
    fn export(&self) -> Attempt<ShareableHandle> {
        ipc::export(&self.0).map(ShareableHandle::Bytes).map_err(setback)
    }
}

impl SharedMemory for Exportable<Mapped> {
    fn export(&self) -> Attempt<ShareableHandle> {
        self.0.reference.export(self.1).map_err(setback)
    }
}

impl MulticastObject for Exportable<Reference> {
    fn export(&self) -> Attempt<ShareableHandle> {
        self.0.export(self.1).map_err(setback)
    }
}
