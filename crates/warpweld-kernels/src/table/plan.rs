//! The executor of MSCCL++ plans.

use crate::plan::{self, PlanCopyParams, PlanParams};

kernels! {
    plan:

    /// Runs a plan's bytecode.
    interpreter(PlanParams), max_threads [1024] = plan::interpret;
    /// Copies operands to or from memory that peers can reach.
    copy(PlanCopyParams), max_threads [1024] = plan::copy_parts;
}
