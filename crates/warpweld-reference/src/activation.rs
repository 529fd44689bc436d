//! The activation.
