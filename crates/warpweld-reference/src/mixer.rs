//! The conv.
