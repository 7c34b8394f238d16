//! Keeping a copy of each collection's tree, and committing changes to it without losing anyone's.
//!
//! A [`Change`] says what its author had seen. One queue for each collection gathers changes into
//! batches, a planner turns a batch into one `replace_files` update against the latest tree, and a
//! back end makes sure that the tree was still as planned: `conditional` by preconditions on a
//! keepfs server, `stock` by claims on plain Arvados.

mod backend;
mod change;
mod clock;
mod collection;
mod collections;
mod conditional;
mod conflict;
mod context;
mod copies;
mod error;
mod journal;
mod plan;
mod queue;
mod repack;
mod replica;
mod signatures;
mod stock;
mod turn;
mod worker;

pub use change::{Base, Change, Lineage};
pub use collection::Collection;
pub use collections::Collections;
pub use context::{OnConflict, Options, PutMode, Stats};
pub use error::{Error, Refusal};
pub use journal::{JournalError, Journals, check_journal};
pub use queue::Ticket;
pub use replica::Observer;
pub use stock::is_reserved_name;
