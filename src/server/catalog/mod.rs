//! The catalog: records, permissions and the files of collections. Its logic is the same for both
//! databases.

pub mod access;
pub(super) mod changes;
pub mod edit;
pub mod entry;
mod files;
mod filters;
pub(super) mod head;
pub mod kinds;
pub mod limits;
pub mod listing;
pub mod manifests;
mod objects;
mod part;
pub mod records;
mod stock;
