//! The norms on one GPU.

kernels! {
    norm:
}
