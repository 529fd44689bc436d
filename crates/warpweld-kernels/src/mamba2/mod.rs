//! The Mamba-2 kernels: the scan, the chunk scan alone, the decode step, the convolution and the gated
//! norm. What another recurrent layer could share with them is in [`recurrent`](crate::recurrent).

pub mod chunk_scan;
pub mod conv;
pub mod decode;
pub mod gated_norm;
pub mod layer;
pub mod scan;
