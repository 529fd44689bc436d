//! The error that the simulator returns to the host.

/// A report of what a kernel or a launch did wrong.
///
/// What a GPU would fault or hang on stops the machine, and every later call repeats the report. A
/// race does not stop a GPU, so it does not stop the machine either: one wait returns it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{report} (schedule seed {seed}){}", severity.consequence())]
pub struct Fault {
    pub(crate) report: String,
    pub(crate) seed: u64,
    pub(crate) severity: Severity,
}

/// What a [`Fault`] means for the machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Severity {
    /// The launch was refused, and nothing ran.
    InvalidLaunch,
    /// The kernels ran on, but their results cannot be trusted.
    Race,
    /// The machine has stopped.
    Sticky,
}

impl Severity {
    fn consequence(self) -> &'static str {
        match self {
            Self::InvalidLaunch => "",
            Self::Race => {
                "; results that depend on this race are not valid, but the simulator can still be used"
            }
            Self::Sticky => {
                "; this stopped the simulator, so all later calls on it repeat this report"
            }
        }
    }
}
