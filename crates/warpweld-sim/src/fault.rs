/// Something a kernel did that a GPU would fault or hang on. It stops the machine for good.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{report} (schedule seed {seed})")]
pub struct Fault {
    pub(crate) report: String,
    pub(crate) seed: u64,
}
