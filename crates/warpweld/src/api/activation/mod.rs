//! The builders of the activations.
