//! The data model of a collection: locators, extents, the tree, its text forms and the updates
//! that change it. Pure and free of I/O, so that the mount and the server share every rule.

mod delta;
mod escape;
mod extent;
mod locator;
mod meta;
mod parse;
pub mod path;
mod precondition;
mod print;
mod segments;
mod tree;
mod update;

pub use delta::{DeltaError, DeltaReader, DeltaWriter};
pub use extent::{Extent, Extents};
pub use locator::{BlockId, Digest, InvalidLocator, Locator, MAX_BLOCK_SIZE, Signature};
pub use meta::{Meta, Xattrs, now_nanos};
pub use parse::{MAX_EXTENTS, ParseError, Problem, parse};
pub use precondition::Precondition;
pub use print::{is_portable_data_hash, map_locators, portable_data_hash, print, print_with};
pub use segments::Repack;
pub use tree::{Difference, Dir, File, Name, Node, NotADirectory};
pub use update::{Footprint, RECORD_FILE, Source, Update, UpdateError};
