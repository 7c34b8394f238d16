//! What a conditional update requires of a path.

use serde::{Deserialize, Serialize};

use super::{Dir, Node};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Precondition {
    /// Nothing is there, and no parent is a file (if-none-match).
    Absent,
    /// The file or directory still has this [`Node::tag`] (if-not-modified).
    Unmodified(String),
    EmptyDirectory,
    /// A directory is there, whatever it holds.
    Directory,
}

impl Precondition {
    /// The precondition that holds for as long as a path has `seen`.
    pub fn unchanged(seen: Option<&Node>) -> Self {
        match seen {
            None => Self::Absent,
            Some(Node::Dir(dir)) if dir.is_empty() => Self::EmptyDirectory,
            Some(node) => Self::Unmodified(node.tag().to_string()),
        }
    }

    /// The one check, for the server and for a mount that has claimed a path on stock Arvados.
    pub fn holds(&self, tree: &Dir, path: &str) -> bool {
        match (self, tree.find(path)) {
            (Self::Absent, Ok(None)) | (Self::Directory, Ok(Some(Node::Dir(_)))) => true,
            (Self::EmptyDirectory, Ok(Some(Node::Dir(dir)))) => dir.is_empty(),
            (Self::Unmodified(tag), Ok(Some(node))) => tag.parse() == Ok(node.tag()),
            _ => false,
        }
    }
}
