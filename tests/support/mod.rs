//! What the integration tests stand on: real servers and mounts as child processes, a plain client
//! and a faulty proxy. Each stops when it is dropped, and prints its log if the test is failing.
//!
//! Every call blocks, and may be made from any thread.

pub mod client;
pub mod data;
pub mod etcd;
pub mod files;
pub mod mount;
pub mod postgres;
pub mod process;
pub mod proxy;
pub mod s3;
pub mod server;
pub mod site;
pub mod tmpfs;
pub mod tools;
pub mod wait;

pub use client::{Client, Endpoint, Reply};
pub use data::{Tree, assert_same_tree, random_bytes, read_tree, seed, sized};
pub use etcd::Etcd;
pub use mount::Mount;
pub use postgres::Postgres;
pub use process::{Process, free_port};
pub use proxy::{Fault, Proxy};
pub use s3::S3;
pub use server::{Flavor, Server, Store};
pub use site::Site;
pub use tmpfs::Tmpfs;
pub use tools::{Outcome, Run, keepfs, scratch, sh, tool};
pub use wait::{eventually, in_parallel, within};

/// Makes the tests `name::ours` and `name::stock` from each `fn name(Flavor)`.
#[macro_export]
macro_rules! on_both_servers {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            #[test]
            fn ours() {
                super::$name($crate::support::Flavor::Ours);
            }

            #[test]
            fn stock() {
                super::$name($crate::support::Flavor::Stock);
            }
        }
    )+};
}
