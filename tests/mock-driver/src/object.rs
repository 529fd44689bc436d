//! Physical memory and multicast objects. Each is a file, so that processes can share it.

use std::fs::File;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::calls::{INVALID_VALUE, Outcome, violation};
use crate::mode;

const CONTENTS: u64 = 4096;

/// The header of an object's file, which all processes see.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Metadata {
    pub bytes: usize,
    pub handle_types: u64,
    pub host: u32,
    pub device: i32,
    /// The number of devices of a multicast object, or 0 for memory.
    pub multicast_devices: u32,
    /// A bit for each device that has been added to the multicast object.
    pub joined: u32,
    /// The number of contexts that have the memory open by legacy IPC.
    pub openers: u32,
    pub unused: u32,
}

/// The 64 bytes of a fabric or IPC handle.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Handle {
    kind: [u8; 8],
    process: u32,
    descriptor: RawFd,
    identity: u64,
    unused: [u8; 40],
}

pub struct Object(pub File);

pub fn host() -> u32 {
    mode("second-host").into()
}

fn or_exit<T>(outcome: Result<T, impl std::fmt::Display>) -> T {
    outcome.unwrap_or_else(|error| violation(format!("its own file failed: {error}")))
}

impl Object {
    pub fn create(metadata: Metadata) -> Arc<Self> {
        let object = Self(or_exit(memfd_create("mock-driver", MemfdFlags::CLOEXEC)).into());
        or_exit(object.0.set_len(CONTENTS + metadata.bytes as u64));
        object.update(|empty| *empty = Metadata { host: host(), ..metadata });
        // New memory is not zeroed.
        object.write(0, &vec![0xA5; metadata.bytes.min(1 << 16)]);
        Arc::new(object)
    }

    /// Opens the file anew, because a file lock belongs to one open file description.
    pub fn open(process: u32, descriptor: RawFd) -> Outcome<Arc<Self>> {
        let path = format!("/proc/{process}/fd/{descriptor}");
        let file = File::options().read(true).write(true).open(path);
        file.map(|file| Arc::new(Self(file))).map_err(|_| INVALID_VALUE)
    }

    pub fn handle(&self, kind: [u8; 8]) -> Handle {
        let (process, descriptor) = (std::process::id(), self.0.as_raw_fd());
        Handle { kind, process, descriptor, identity: self.identity(), unused: [0; _] }
    }

    pub fn identity(&self) -> u64 {
        or_exit(self.0.metadata()).ino()
    }

    pub fn metadata(&self) -> Metadata {
        self.update(|metadata| *metadata)
    }

    pub fn update<R>(&self, change: impl FnOnce(&mut Metadata) -> R) -> R {
        let mut metadata = Metadata::zeroed();
        or_exit(self.0.lock());
        or_exit(self.0.read_exact_at(bytemuck::bytes_of_mut(&mut metadata), 0));
        let result = change(&mut metadata);
        or_exit(self.0.write_all_at(bytemuck::bytes_of(&metadata), 0));
        or_exit(self.0.unlock());
        result
    }

    pub fn write(&self, offset: u64, data: &[u8]) {
        or_exit(self.0.write_all_at(data, CONTENTS + offset));
    }

    pub fn read(&self, offset: u64, data: &mut [u8]) {
        or_exit(self.0.read_exact_at(data, CONTENTS + offset));
    }
}

impl Handle {
    pub fn is_own(&self) -> bool {
        self.process == std::process::id()
    }

    pub fn open(&self, kind: [u8; 8]) -> Arc<Object> {
        rule!(self.kind == kind, "a handle is not of the kind that it is imported as");
        let object = Object::open(self.process, self.descriptor).ok();
        let object = object.filter(|object| object.identity() == self.identity);
        object.unwrap_or_else(|| violation("a handle is imported after its owner let go of it"))
    }
}
