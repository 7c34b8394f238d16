//! Committing to stock Arvados, whose `replace_files` has no preconditions. The collection itself
//! is the token service: claim the paths, look at the tree, publish, clean up.

mod claims;
mod exchange;
mod shelf;
mod traces;
mod watch;

pub(super) use claims::{Claims, may_have_lost_receipt};
pub(super) use exchange::{Known, fetch, replace_segments};
pub(super) use shelf::Shelved;
pub use traces::is_reserved_name;
