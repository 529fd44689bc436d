//! Physical memory and multicast objects. Each is a file, so that processes can share it.

use std::fs::File;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::calls::{INVALID_VALUE, Outcome, broken};
use crate::mode;

const CONTENTS: u64 = 4096;

/// What all processes know of an object.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Facts {
    pub bytes: usize,
    pub handle_types: u64,
    pub host: u32,
    pub device: i32,
    /// Zero for memory.
    pub team: u32,
    /// A bit for each device that has joined the team.
    pub joined: u32,
    /// Contexts that have it open by legacy IPC.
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

fn works<T>(outcome: Result<T, impl std::fmt::Display>) -> T {
    outcome.unwrap_or_else(|error| broken(format!("its own file failed: {error}")))
}

impl Object {
    pub fn create(facts: Facts) -> Arc<Self> {
        let object = Self(works(memfd_create("mock-driver", MemfdFlags::CLOEXEC)).into());
        works(object.0.set_len(CONTENTS + facts.bytes as u64));
        object.update(|empty| *empty = Facts { host: host(), ..facts });
        // New memory is not zeroed.
        object.write(0, &vec![0xA5; facts.bytes.min(1 << 16)]);
        Arc::new(object)
    }

    /// Opens the file anew, because a lock belongs to one opening.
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
        works(self.0.metadata()).ino()
    }

    pub fn facts(&self) -> Facts {
        self.update(|facts| *facts)
    }

    pub fn update<R>(&self, change: impl FnOnce(&mut Facts) -> R) -> R {
        let mut facts = Facts::zeroed();
        works(self.0.lock());
        works(self.0.read_exact_at(bytemuck::bytes_of_mut(&mut facts), 0));
        let result = change(&mut facts);
        works(self.0.write_all_at(bytemuck::bytes_of(&facts), 0));
        works(self.0.unlock());
        result
    }

    pub fn write(&self, offset: u64, data: &[u8]) {
        works(self.0.write_all_at(data, CONTENTS + offset));
    }

    pub fn read(&self, offset: u64, data: &mut [u8]) {
        works(self.0.read_exact_at(data, CONTENTS + offset));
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
        object.unwrap_or_else(|| broken("a handle is imported after its owner let go of it"))
    }
}
