//! The library's [`Bootstrap`], over an all-gather that Python provides.

use std::cell::{Cell, OnceCell};

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use warpweld::{Bootstrap, BootstrapError, Messenger};

use crate::error::{catching_panics, raise};

/// The package's `Bootstrap`.
#[derive(FromPyObject)]
pub(super) struct Ranks {
    rank: usize,
    size: usize,
    all_gather: Py<PyAny>,
}

/// The calls that use a bootstrap.
#[derive(Clone, Copy)]
pub(super) enum Purpose {
    Group,
    Buffer,
    Executor,
    Trace,
}

impl Ranks {
    /// Runs `call` without the GIL. It stays on this thread, so that Ctrl-C reaches the all-gather.
    pub fn set_up<T: Send>(
        &self,
        py: Python<'_>,
        purpose: Purpose,
        call: impl FnOnce(&dyn Bootstrap) -> PyResult<warpweld::Result<T>> + Send,
    ) -> PyResult<T> {
        py.detach(|| {
            let session =
                Session { ranks: self, purpose, exchanges: Cell::new(0), raised: OnceCell::new() };
            let outcome = catching_panics(|| call(&session))?;
            outcome.map_err(|error| session.raised.into_inner().unwrap_or_else(|| raise(error)))
        })
    }
}

/// The exchanges of one call.
struct Session<'a> {
    ranks: &'a Ranks,
    purpose: Purpose,
    exchanges: Cell<u8>,
    /// The all-gather's exception, such as `KeyboardInterrupt`, which the caller must get as it is.
    raised: OnceCell<PyErr>,
}

impl Session<'_> {
    fn gather(&self, message: &[u8]) -> PyResult<Vec<Vec<u8>>> {
        Python::attach(|py| {
            self.ranks.all_gather.bind(py).call1((PyBytes::new(py, message),))?.extract()
        })
    }
}

impl Bootstrap for Session<'_> {
    fn rank(&self) -> usize {
        self.ranks.rank
    }

    fn size(&self) -> usize {
        self.ranks.size
    }

    fn all_gather(&self, bytes: &[u8]) -> Result<Vec<u8>, BootstrapError> {
        // The label keeps a rank from reading the message of another call, or of another step.
        let label = [self.purpose as u8, self.exchanges.get()];
        self.exchanges.set(label[1].wrapping_add(1));
        let messages = match self.raised.get() {
            None => self.gather(&[&label, bytes].concat()),
            Some(_) => return Err("an earlier all-gather has failed".into()),
        };
        let messages =
            messages.map_err(|error| self.raised.get_or_init(|| error)).or(Err("it raised"))?;
        let parts = messages.iter().map(|message| message.strip_prefix(&label));
        let differ = "the ranks are in different calls; all must make groups, symmetric tensors, \
                      executors and traces in the same order";
        Ok(parts.collect::<Option<Vec<_>>>().ok_or(differ)?.concat())
    }

    fn messenger(&self) -> Result<Box<dyn Messenger>, BootstrapError> {
        // Kernels wait for the proxy thread, so it must never wait for the GIL, as it would to use
        // `torch.distributed`: the thread that holds the GIL may be waiting for those kernels.
        Err("these ranks cannot map each other's memory, and from Python a plan cannot send \
             messages between hosts; use the Rust library, or ranks with peer access"
            .into())
    }
}
