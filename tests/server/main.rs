//! `keepfs serve` and `keepfs admin`, through a plain client.

#[path = "../support/mod.rs"]
pub mod support;

/// Makes a test on each kind of store from each `fn name(&Rig)`.
macro_rules! on_every_store {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            #[test]
            fn sqlite_and_directory() {
                super::$name(&$crate::rig::Rig::embedded(&[]));
            }

            #[test]
            fn postgres_and_s3() {
                super::$name(&$crate::rig::Rig::scaled(&[]));
            }
        }
    )+};
}

mod access;
mod backup;
mod commits;
mod garbage;
mod keep;
mod limits;
mod operation;
mod records;
mod rig;
mod stores;
