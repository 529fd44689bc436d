//! The arguments that recurrent layers share, with no type parameters.
