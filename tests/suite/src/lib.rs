//! Makes `cargo test` compile and run the examples in the manual.

#[cfg(doctest)]
#[doc = include_str!("../../../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/quantization.md")]
struct Quantization;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/collectives.md")]
struct Collectives;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/groups.md")]
struct Groups;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/mamba2.md")]
struct Mamba2;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/plans.md")]
struct Plans;
