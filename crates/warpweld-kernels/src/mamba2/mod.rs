//! The Mamba-2 kernels: the scan, the chunk scan alone and the decode step. What another recurrent
//! layer could share with them is in [`recurrent`](crate::recurrent) and [`mixer`](crate::mixer).

pub mod chunk_scan;
pub mod decode;
pub mod layer;
pub mod scan;
