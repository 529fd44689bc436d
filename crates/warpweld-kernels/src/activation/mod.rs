//! The kernels of the activations.
