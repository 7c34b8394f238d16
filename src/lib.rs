//! A FUSE mount for Arvados collections, and a server that is compatible with Arvados.
//!
//! Each module uses only those before it in this order: [`manifest`], [`arvados`], [`blocks`],
//! [`tokens`], [`commit`], [`fs`], [`fuse`], [`server`], [`cli`].

pub mod arvados;
pub mod blocks;
pub mod cli;
pub mod commit;
pub mod fs;
pub mod fuse;
pub mod manifest;
mod private_dir;
pub mod server;
pub mod tokens;
