//! One mount at a time, through the kernel: what programs and people see of it.

mod attributes;
mod clients;
mod directories;
mod file_data;
mod freshness;
mod lifecycle;
mod refusals;
mod round_trip;
#[path = "../support/mod.rs"]
pub mod support;
