const STOPPED: &str = "; this stopped the simulator, so all later calls on it repeat this report";

/// Something a kernel did that a GPU would fault or hang on. It stops the machine for good.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{report} (schedule seed {seed}){}", if *stops { STOPPED } else { "" })]
pub struct Fault {
    pub(crate) report: String,
    pub(crate) seed: u64,
    /// False for a launch that was only refused.
    pub(crate) stops: bool,
}
