//! How the host learns that a call has failed, and where.

use std::fmt;
use std::sync::OnceLock;
use std::sync::atomic::Ordering;
use std::time::Duration;

use warpweld_kernels::plan::MISSING_TAG;

use crate::backend::HostWords;
use crate::comm::status::failed_handshake;
use crate::device::failures::ErrorFlag;
use crate::{Error, Result};

/// An op of this rank.
#[derive(Clone, Copy, Default)]
pub(super) struct Site {
    pub block: u32,
    /// The op of the pipeline that holds it.
    pub pipeline: Option<u32>,
    /// `None` for what the plan's author did not write.
    pub op: Option<u32>,
    pub name: &'static str,
}

impl Site {
    pub fn added(block: u32, name: &'static str) -> Self {
        Self { block, name, ..Self::default() }
    }
}

/// As the checker names it.
impl fmt::Display for Site {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.name;
        match (self.pipeline, self.op) {
            (Some(outer), Some(op)) => write!(formatter, "op {outer}.{op} ({name})"),
            (None, Some(op)) => write!(formatter, "op {op} ({name})"),
            (_, None) => write!(formatter, "the added {name}"),
        }
    }
}

pub(super) struct Wait {
    pub site: Site,
    /// Unless it is this rank.
    pub awaited: Option<u32>,
}

/// Its group keeps it, and so stays poisoned when the executor has gone.
pub(super) struct Alarm {
    pub status: Box<dyn HostWords>,
    pub waits: Vec<Wait>,
    pub rank: usize,
    pub timeout: Duration,
    /// Why the proxy has stopped.
    pub broken: OnceLock<Error>,
}

impl ErrorFlag for Alarm {
    fn check(&self) -> Result<()> {
        self.broken.get().cloned().map_or(Ok(()), Err)?;
        let Self { rank, timeout, .. } = *self;
        let status = self.status.words()[0].load(Ordering::Acquire);
        failed_handshake(status, rank, timeout).map_or(Ok(()), Err)?;
        let (site, awaited) = match self.waits.get((status as usize).wrapping_sub(1)) {
            _ if status & MISSING_TAG != 0 => (
                Site::added((status & !MISSING_TAG) >> 8, "exchange of signatures"),
                Some(status & 0xFF),
            ),
            Some(wait) => (wait.site, wait.awaited),
            None => return Ok(()),
        };
        let (block, awaited) = (site.block as usize, awaited.map(|rank| rank as usize));
        Err(Error::PlanTimeout { rank, block, op: site.to_string(), awaited, timeout })
    }
}
