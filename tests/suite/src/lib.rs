//! Makes `cargo test` compile and run the examples in the README.

#[cfg(doctest)]
#[doc = include_str!("../../../README.md")]
struct Readme;
