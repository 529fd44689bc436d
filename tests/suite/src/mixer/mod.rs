//! Tests of the convolution and the gated norm.

mod conv;
mod conv_case;
mod gated_norm;
mod quantized;
mod refusals;
mod speculation;
mod strided;
mod untyped;

use crate::harness::Test;

pub fn tests() -> Vec<Test> {
    [
        conv::tests(),
        speculation::tests(),
        gated_norm::tests(),
        quantized::tests(),
        refusals::tests(),
        untyped::tests(),
    ]
    .concat()
}
