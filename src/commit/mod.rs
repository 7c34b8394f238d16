//! One queue of changes for each collection.
