//! Queued, leased tokens.
