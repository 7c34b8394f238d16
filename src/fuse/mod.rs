//! The adapter between fuser and the filesystem.
