//! Collects the buffers of one call while its arguments are checked, for its launches to be ordered by.
//!
//! A view can only be checked against a [`Uses`], and a kernel can only be launched on the
//! [`Submission`] of one. So every operand that was checked is also ordered against other streams.

use std::cell::Cell;

use super::handle::Device;
use super::stream::StreamRef;
use crate::backend::{DeviceId, RawStream};
use crate::error::{Error, Result};
use crate::ordering::{Owner, Tracker, with_split_buffers_locked};

/// No call checks this many views.
const CAPACITY: usize = 32;

/// The library's buffers that one call reads or writes.
pub(crate) struct Uses {
    device: DeviceId,
    len: Cell<usize>,
    owners: [Cell<Option<Owner>>; CAPACITY],
}

/// A stream of the call's device, together with the buffers that the call uses.
#[derive(Clone, Copy)]
pub(crate) struct Submission<'a> {
    pub(super) stream: StreamRef<'a>,
    pub uses: &'a Uses,
    /// The workspace of the call's group, if it has one.
    group: Option<Owner>,
}

impl Uses {
    #[inline]
    pub fn new(device: &Device) -> Self {
        let owners = [const { Cell::new(None) }; CAPACITY];
        Self { device: device.0.id, len: Cell::new(0), owners }
    }

    /// Adds the buffer of a view, if the view has one. A buffer of another device is refused.
    #[inline]
    pub fn add(&self, argument: &'static str, owner: Option<Owner>) -> Result<()> {
        let Some(owner) = owner else { return Ok(()) };
        self.device.check(argument, owner.device())?;
        self.owners[self.len.replace(self.len.get() + 1)].set(Some(owner));
        Ok(())
    }

    /// Pairs the call with its stream, which must be the same device's. Buffers may still be added.
    #[inline]
    pub fn on<'a>(&'a self, stream: StreamRef<'a>) -> Result<Submission<'a>> {
        stream.check_device(self.device).map(|()| Submission { stream, uses: self, group: None })
    }
}

impl Submission<'_> {
    /// Orders the stream behind the other users of the call's buffers, then runs `launch`.
    #[inline]
    pub(super) fn enqueue(
        self,
        device: &Device,
        launch: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let buffers = self.uses.owners[..self.uses.len.get()].iter().filter_map(Cell::get);
        with_split_buffers_locked(buffers.clone(), || {
            self.stream.enqueue(device, buffers.chain(self.group), launch)
        })
    }
}

/// Keeps two calls of a group from overlapping. Each call counts as a write to the group's workspace.
#[derive(Default)]
pub(crate) struct LastStream {
    workspace: Tracker,
    /// The stream of the last call, if that stream was borrowed and may still be busy. No event can
    /// be recorded on it later, because it may be gone.
    borrowed: Option<RawStream>,
}

impl LastStream {
    /// Like [`Uses::on`], and also orders the call behind the group's last call.
    #[inline]
    pub fn next<'a>(&self, uses: &'a Uses, stream: StreamRef<'a>) -> Result<Submission<'a>> {
        let submission = uses.on(stream)?;
        if self.borrowed.is_some_and(|last| last != stream.raw) {
            return Err(Error::SecondStream);
        }
        Ok(Submission { group: Some(self.workspace.writing()), ..submission })
    }

    /// Records that a call has launched something.
    pub fn launched(&mut self, Submission { stream, .. }: Submission<'_>) {
        self.borrowed = stream.owned.is_none().then_some(stream.raw);
    }

    /// Records that the host has waited for a stream.
    pub fn synchronized(&mut self, stream: StreamRef<'_>) {
        self.borrowed.take_if(|last| *last == stream.raw);
    }

    /// Records that the engine orders the next call behind the last itself.
    pub fn release(&mut self) {
        self.borrowed = None;
    }
}
