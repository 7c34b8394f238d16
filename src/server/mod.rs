//! The Arvados-compatible server.
