//! A group as its Python objects share it, and as operators find it by name.

use std::collections::BTreeMap;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use pyo3::prelude::*;
use warpweld::StreamRef;
use warpweld::plan::Executor;

use super::garbage;
use crate::device::{Kind, Opened};
use crate::error::{raise, refuse};
use crate::operator::{Call, arguments};
use crate::tensor::Output;
use crate::torch::Torch;

/// The groups by name. A compiled graph holds only the name, so it keeps no group alive.
static GROUPS: Mutex<BTreeMap<String, Weak<Shared>>> = Mutex::new(BTreeMap::new());

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What a group owns until it is closed.
pub(super) struct Owned {
    /// Each executor that the group has made, until it is freed.
    pub executors: Vec<Option<Executor>>,
    pub group: warpweld::Group,
}

pub(super) struct Shared {
    pub name: String,
    pub opened: &'static Opened,
    /// The process that made the group.
    process: u32,
    /// Whether Python has begun a call that has not reached the library, which counts all others.
    pub is_uncounted: AtomicBool,
    /// A set-up takes the GIL while it holds this lock, so nothing may lock it while holding the GIL.
    owned: Mutex<Option<Owned>>,
    /// The `CUstream` of the last call.
    last_stream: AtomicUsize,
    /// Orders the current stream behind the group's earlier calls.
    switch_stream: Py<PyAny>,
}

impl Shared {
    pub fn new(
        opened: &'static Opened,
        group: warpweld::Group,
        switch_stream: Py<PyAny>,
    ) -> Arc<Self> {
        static MADE: AtomicUsize = AtomicUsize::new(0);
        let name = format!("group{}", MADE.fetch_add(1, Ordering::Relaxed));
        let owned = Mutex::new(Some(Owned { executors: Vec::new(), group }));
        let (is_uncounted, last_stream) = (AtomicBool::new(false), AtomicUsize::new(usize::MAX));
        let shared = Arc::new(Self {
            name,
            opened,
            process: std::process::id(),
            is_uncounted,
            owned,
            last_stream,
            switch_stream,
        });
        lock(&GROUPS).insert(shared.name.clone(), Arc::downgrade(&shared));
        shared
    }

    /// Runs `action` on the group, unless that is closed. The caller must not hold the GIL.
    pub fn with<T>(&self, action: impl FnOnce(&mut Owned) -> T) -> PyResult<T> {
        lock(&self.owned).as_mut().map(action).ok_or_else(closed)
    }

    /// Ends the group's use, and leaves it to the next collection. The caller must not hold the GIL,
    /// unless it is the group's only owner.
    pub fn retire(&self) {
        if let Some(Owned { executors, group }) = lock(&self.owned).take() {
            garbage::defer(self.opened, move || {
                drop(executors);
                group.drop_without_waiting();
            });
        }
    }

    /// Frees the garbage of the group's device. A forked child would wait for that device for ever.
    pub fn collect_garbage(&self, py: Python<'_>) -> PyResult<()> {
        if self.process != std::process::id() {
            return Err(refuse("group", "belongs to the process that this one was forked from"));
        }
        garbage::collect(py, self.opened)
    }

    /// Orders the current stream behind the last call if that had another, and returns whether it had.
    fn follow_last_call(&self, py: Python<'_>) -> PyResult<bool> {
        let Kind::Gpu { ordinal } = self.opened.kind else { return Ok(false) };
        let stream = Torch::get(py)?.current_stream(py, ordinal)?.addr();
        let has_changed = self.last_stream.load(Ordering::Relaxed) != stream;
        if has_changed {
            self.switch_stream.call0(py)?;
            self.last_stream.store(stream, Ordering::Relaxed);
        }
        Ok(has_changed)
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        lock(&GROUPS).remove(&self.name);
        self.retire();
    }
}

fn closed() -> PyErr {
    refuse("group", "has been closed or dropped")
}

arguments! {
    /// The first arguments of every collective.
    pub(super) struct Member<'a> {
        /// No kernel touches it. As every collective is said to write it, compilers keep them in order.
        token: Output<'a>,
        group: &'a str,
    }
}

impl Member<'_> {
    /// Runs `launch` on the group and the current stream. Its outer error is a refusal of the binding's.
    pub fn launch(
        &self,
        call: &Call<'_>,
        launch: impl FnOnce(&mut Owned, StreamRef<'_>) -> PyResult<warpweld::Result<()>> + Send,
    ) -> PyResult<()> {
        let shared = lock(&GROUPS).get(self.group).and_then(Weak::upgrade).ok_or_else(closed)?;
        if !ptr::eq(call.device, &shared.opened.device) {
            return Err(refuse(
                self.token.0.name,
                "is not on the group's device, or in its process",
            ));
        }
        let stream = shared.opened.stream(call.py)?;
        let has_switched = shared.follow_last_call(call.py)?;
        let on_group = |owned: &mut Owned| {
            if has_switched {
                owned.group.release_stream();
            }
            let launched = launch(owned, stream)?;
            shared.is_uncounted.store(false, Ordering::Relaxed);
            launched.map_err(raise)
        };
        call.py.detach(|| shared.with(on_group))?
    }
}
