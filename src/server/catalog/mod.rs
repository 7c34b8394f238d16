//! The catalog: records, permissions and the files of collections. Its logic is the same for both
//! databases.

pub mod access;
pub mod changes;
pub mod edit;
pub mod entry;
mod files;
mod filters;
pub mod hashes;
pub mod head;
mod idempotency;
pub mod kinds;
pub mod limits;
pub mod listing;
pub mod manifests;
mod objects;
mod part;
pub mod records;
pub mod snapshots;
pub mod step;
mod stock;
