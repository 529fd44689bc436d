//! Small kernels that hold the simulator to PTX's memory model. Each rule has a form that must
//! pass and one that must fault, under every one of several schedules.

mod boundaries;
mod multicast;
mod patterns;
mod protocols;
mod recovery;
mod rig;
mod tiles;
mod traffic;
