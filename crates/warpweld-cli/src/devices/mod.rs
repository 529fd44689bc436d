//! Where a subcommand runs: its devices and its ranks.

pub mod options;
pub mod ranks;
pub mod route;
