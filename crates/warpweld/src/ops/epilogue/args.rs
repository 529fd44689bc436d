//! The arguments of the epilogue, with no type parameters.
