//! Mounts and servers under faults and bad input.

mod crashes;
mod full_disks;
mod fuzz;
mod limits;
mod network;
mod outages;
mod secrets;
mod stress;
#[path = "../support/mod.rs"]
pub mod support;
