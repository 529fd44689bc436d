//! Litmus tests: small kernels that check the simulator against PTX's memory model. Each rule has a
//! form that must pass and a form that must be reported, under each of several schedules.

mod boundaries;
mod multicast;
mod patterns;
mod protocols;
mod recovery;
mod rig;
mod tiles;
mod traffic;
