//! The data path: the Keep client and the block layer, against a real server and a faulty proxy.

#[path = "../support/mod.rs"]
pub mod support;

mod budget;
mod disk;
mod drafts;
mod keep;
mod mounts;
mod opens;
mod reading;
mod rig;
mod settings;
