//! Several mounts and plain clients write to one collection, and none loses another's work.

mod appends;
mod clashes;
mod dead_mounts;
mod directories;
mod locks;
mod lost_replies;
mod model;
mod separate_files;
#[path = "../support/mod.rs"]
pub mod support;
