//! Seeded property tests of the manifest model.

mod changes;
mod limits;
mod strategies;
#[path = "../support/mod.rs"]
pub mod support;
mod text;
mod update;
