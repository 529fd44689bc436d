//! The buffers of one call, on their way from its checks to its launches.
//!
//! A view can only be checked against a [`Uses`], and a kernel can only be launched on the
//! [`Submission`] of one. So every operand that was checked is also ordered against other streams.

use std::cell::Cell;

use super::usage::{Owner, Tracker};
use super::{Device, DeviceId, StreamRef};
use crate::backend::RawStream;
use crate::{Error, Result};

/// More than the views that any call checks.
const CAPACITY: usize = 32;

/// The library's buffers that one call reads or writes.
pub(crate) struct Uses {
    device: DeviceId,
    len: Cell<usize>,
    owners: [Cell<Option<Owner>>; CAPACITY],
}

/// A stream of the call's device, with what the call uses.
#[derive(Clone, Copy)]
pub(crate) struct Submission<'a> {
    pub(super) stream: StreamRef<'a>,
    pub uses: &'a Uses,
    group: Option<Owner>,
}

impl Uses {
    #[inline]
    pub fn new(device: &Device) -> Self {
        let owners = [const { Cell::new(None) }; CAPACITY];
        Self { device: device.0.id, len: Cell::new(0), owners }
    }

    /// Adds a view's buffer, if it has one, unless that belongs to another device.
    #[inline]
    pub fn add(&self, argument: &'static str, owner: Option<Owner>) -> Result<()> {
        let Some(owner) = owner else { return Ok(()) };
        self.device.check(argument, owner.device())?;
        self.owners[self.len.replace(self.len.get() + 1)].set(Some(owner));
        Ok(())
    }

    /// Refuses a stream of another device. Buffers may still be added afterwards.
    #[inline]
    pub fn on<'a>(&'a self, stream: StreamRef<'a>) -> Result<Submission<'a>> {
        stream.check_device(self.device).map(|()| Submission { stream, uses: self, group: None })
    }
}

impl Submission<'_> {
    #[inline]
    pub(super) fn owners(&self) -> impl Iterator<Item = Owner> {
        self.uses.owners[..self.uses.len.get()].iter().filter_map(Cell::get).chain(self.group)
    }
}

/// Keeps two calls of a group from overlapping. Each counts as a write to the group's workspace.
#[derive(Default)]
pub(crate) struct LastStream {
    workspace: Tracker,
    /// The stream of the last call, if that was borrowed and may still be busy. No event can be
    /// recorded there later, because it may be gone.
    borrowed: Option<RawStream>,
}

impl LastStream {
    /// As [`Uses::on`], for a call that is ordered behind the group's last.
    #[inline]
    pub fn next<'a>(&self, uses: &'a Uses, stream: StreamRef<'a>) -> Result<Submission<'a>> {
        let submission = uses.on(stream)?;
        if self.borrowed.is_some_and(|last| last != stream.raw) {
            return Err(Error::SecondStream);
        }
        Ok(Submission { group: Some(self.workspace.writing()), ..submission })
    }

    /// Notes that a call has launched something.
    pub fn launched(&mut self, Submission { stream, .. }: Submission<'_>) {
        self.borrowed = stream.owned.is_none().then_some(stream.raw);
    }

    /// Notes that the host has waited for a stream.
    pub fn synchronized(&mut self, stream: StreamRef<'_>) {
        self.borrowed.take_if(|last| *last == stream.raw);
    }

    /// Notes that the engine orders the next call behind the last itself.
    pub fn release(&mut self) {
        self.borrowed = None;
    }
}
