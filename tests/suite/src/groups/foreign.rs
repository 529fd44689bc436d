//! Device memory as an engine's allocator makes it, by calls to the CUDA driver that bypass the library.

use std::ffi::{c_int, c_void};

use anyhow::{Result, ensure};
use libloading::os::unix::Library;
use warpweld::{Buffer, Device, Stream};

/// Calls a function of the driver, whose signature is the arguments' types. It must be used in an
/// `unsafe` block, because those must be the types of `cuda.h`.
macro_rules! driver {
    ($name:ident($($value:expr => $type:ty),*)) => {{
        let (library, name) = (Library::new("libcuda.so.1")?, stringify!($name));
        let code = library.get::<unsafe extern "C" fn($($type),*) -> c_int>(name)?($($value),*);
        ensure!(code == 0, "{name} failed with CUDA error {code}");
    }};
}

const PINNED: c_int = 1;
const ON_DEVICE: c_int = 1;
const READ_WRITE: c_int = 3;

/// `CUmemAllocationProp`.
#[repr(C)]
struct Properties {
    kind: c_int,
    handle_types: c_int,
    location: [c_int; 2],
    unused: [u64; 2],
}

#[derive(Clone, Copy, Debug)]
pub enum Allocator {
    /// `cuMemCreate` and `cuMemMap`, as in PyTorch's expandable segments.
    Vmm,
    /// `cuMemAllocAsync`.
    Pool,
}

/// Uninitialized bytes from an [`Allocator`]. The simulator has only its usual memory.
pub struct ForeignMemory<'a> {
    stream: &'a Stream,
    pub address: u64,
    len: usize,
    backing: Backing,
}

enum Backing {
    Simulated(Buffer<u8>),
    Vmm { handle: u64, bytes: usize },
    Pool,
}

/// Runs `body` with the context of a GPU's stream current.
fn in_context<T>(stream: &Stream, body: impl FnOnce() -> Result<T>) -> Result<T> {
    let mut context = 0;
    // SAFETY: the types are the header's, and the stream keeps its context alive.
    unsafe {
        driver!(cuStreamGetCtx(stream.as_raw() => *mut c_void, &mut context => &mut usize));
        driver!(cuCtxPushCurrent_v2(context => usize));
    }
    let outcome = body();
    // SAFETY: the types are the header's, and this pops the context that was pushed above.
    unsafe { driver!(cuCtxPopCurrent_v2(&mut context => &mut usize)) };
    outcome
}

/// The bytes of a GPU that no process has allocated. The simulator does not count them.
pub fn free_bytes(device: &Device, stream: &Stream) -> Result<Option<usize>> {
    if device.info().simulated {
        return Ok(None);
    }
    in_context(stream, || {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the types are the header's, and the call only writes its results.
        unsafe { driver!(cuMemGetInfo_v2(&mut free => &mut usize, &mut total => &mut usize)) };
        Ok(Some(free))
    })
}

fn map_vmm(len: usize) -> Result<(u64, Backing)> {
    let (mut device, mut granule, mut handle, mut address) = (0, 0, 0, 0);
    // SAFETY: the types are the header's, and each call gets what the calls before it returned.
    unsafe {
        driver!(cuCtxGetDevice(&mut device => &mut c_int));
        let location = [ON_DEVICE, device];
        let properties = &Properties { kind: PINNED, handle_types: 0, location, unused: [0; 2] };
        driver!(cuMemGetAllocationGranularity(
            &mut granule => &mut usize, properties => &Properties, 0 => c_int
        ));
        let (bytes, access) = (len.next_multiple_of(granule), &[ON_DEVICE, device, READ_WRITE]);
        driver!(cuMemCreate(
            &mut handle => &mut u64, bytes => usize, properties => &Properties, 0 => u64
        ));
        driver!(cuMemAddressReserve(
            &mut address => &mut u64, bytes => usize, granule => usize, 0 => u64, 0 => u64
        ));
        driver!(cuMemMap(address => u64, bytes => usize, 0 => usize, handle => u64, 0 => u64));
        driver!(cuMemSetAccess(address => u64, bytes => usize, access => &[c_int; 3], 1 => usize));
        Ok((address, Backing::Vmm { handle, bytes }))
    }
}

fn take_from_pool(stream: &Stream, len: usize) -> Result<(u64, Backing)> {
    let (mut address, stream) = (0, stream.as_raw());
    // SAFETY: the types are the header's, and the stream is live.
    unsafe {
        driver!(cuMemAllocAsync(&mut address => &mut u64, len => usize, stream => *mut c_void));
    }
    Ok((address, Backing::Pool))
}

impl<'a> ForeignMemory<'a> {
    /// Allocates `len` bytes, which are used on `stream` alone.
    pub fn new(device: &Device, stream: &'a Stream, from: Allocator, len: usize) -> Result<Self> {
        let (address, backing) = match from {
            _ if device.info().simulated => {
                let buffer = device.zeros(len)?;
                (buffer.view([len])?.address(), Backing::Simulated(buffer))
            }
            Allocator::Vmm => in_context(stream, || map_vmm(len))?,
            Allocator::Pool => in_context(stream, || take_from_pool(stream, len))?,
        };
        Ok(Self { stream, address, len, backing })
    }

    pub fn write(&mut self, data: &[u8]) -> Result<()> {
        ensure!(data.len() == self.len, "{} bytes do not replace {}", data.len(), self.len);
        if let Backing::Simulated(buffer) = &mut self.backing {
            return Ok(buffer.write(self.stream, data)?);
        }
        // SAFETY: the types are the header's, and the copy of `len` bytes is waited for.
        in_context(self.stream, || unsafe {
            driver!(cuMemcpyHtoDAsync_v2(
                self.address => u64, data.as_ptr() => *const u8, self.len => usize,
                self.stream.as_raw() => *mut c_void
            ));
            Ok(self.stream.synchronize()?)
        })
    }

    pub fn read(&self) -> Result<Vec<u8>> {
        if let Backing::Simulated(buffer) = &self.backing {
            return Ok(buffer.read(self.stream)?);
        }
        // A copy that waited inside the driver could hold up the launches of other ranks.
        self.stream.synchronize()?;
        let mut data = vec![0; self.len];
        // SAFETY: the types are the header's, and the copy of `len` bytes is waited for.
        in_context(self.stream, || unsafe {
            driver!(cuMemcpyDtoHAsync_v2(
                data.as_mut_ptr() => *mut u8, self.address => u64, self.len => usize,
                self.stream.as_raw() => *mut c_void
            ));
            Ok(self.stream.synchronize()?)
        })?;
        Ok(data)
    }

    /// Waits for the stream, and frees the memory.
    pub fn free(self) -> Result<()> {
        let Self { stream, address, backing, .. } = self;
        stream.synchronize()?;
        match backing {
            Backing::Simulated(_) => Ok(()),
            // SAFETY: the types are the header's, no kernel uses the range, and it is undone once.
            Backing::Vmm { handle, bytes } => in_context(stream, || unsafe {
                driver!(cuMemUnmap(address => u64, bytes => usize));
                driver!(cuMemAddressFree(address => u64, bytes => usize));
                driver!(cuMemRelease(handle => u64));
                Ok(())
            }),
            // SAFETY: the types are the header's, and the memory is freed once.
            Backing::Pool => in_context(stream, || unsafe {
                driver!(cuMemFreeAsync(address => u64, stream.as_raw() => *mut c_void));
                Ok(stream.synchronize()?)
            }),
        }
    }
}
