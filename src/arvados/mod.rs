//! The Arvados client: API, events and Keep.
