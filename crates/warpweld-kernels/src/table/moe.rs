//! The MoE finalize.

kernels! {
    moe:
}
