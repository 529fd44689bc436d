//! The arguments of each operation, with no type parameters.
