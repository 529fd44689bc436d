//! MSCCL++ execution plans, with no device: both file formats, one internal form, and the checker.

pub mod program;
