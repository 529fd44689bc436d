//! Tests of Mamba-2. Results are compared with the reference by relative error, for each sequence
//! and head.

mod call;
mod case;
mod chunk_scan;
mod conv;
mod gated_norm;
mod graphs;
mod huge;
mod non_finite;
mod range;
mod refusals;
mod rounding;
mod shapes;
mod states;
mod support;
mod tables;
mod tensor;
mod untyped;
mod values;

pub use support::tolerance;

use crate::harness::Test;

pub fn tests() -> Vec<Test> {
    let of_the_scan =
        [shapes::tests(), states::tests(), values::tests(), graphs::tests(), huge::tests()];
    let of_extremes = [range::tests(), non_finite::tests(), rounding::tests(), tables::tests()];
    let of_others = [
        chunk_scan::tests(),
        conv::tests(),
        gated_norm::tests(),
        refusals::tests(),
        untyped::tests(),
    ];
    [of_the_scan.concat(), of_extremes.concat(), of_others.concat()].concat()
}
