//! Names an op in the checker's errors.

use std::fmt::{self, Display};

use crate::error::{Error, ErrorKind};
use crate::program::Step;

/// A step, with its rank and block.
#[derive(Clone, Copy)]
pub(super) struct OpLocation<'a> {
    pub rank: u32,
    pub block: u32,
    /// The position of the pipeline op that contains the step, if one does.
    pub pipeline: Option<u32>,
    pub step: &'a Step,
}

impl OpLocation<'_> {
    pub fn error(&self, kind: ErrorKind, message: impl Display) -> Error {
        Error::new(kind, format_args!("{self} {message}"))
    }
}

impl Display for OpLocation<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { rank, block, pipeline, step: Step { name, op, .. } } = self;
        write!(f, "rank {rank}, block {block}, ")?;
        match (pipeline, op) {
            (Some(outer), Some(op)) => write!(f, "op {outer}.{op} ({name})"),
            (None, Some(op)) => write!(f, "op {op} ({name})"),
            (_, None) => write!(f, "added {name}"),
        }
    }
}
