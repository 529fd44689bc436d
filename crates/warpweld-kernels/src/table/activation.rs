//! The activations.

kernels! {
    activation:
}
