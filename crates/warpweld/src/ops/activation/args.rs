//! The arguments of the activations.
