//! Clients for an Arvados cluster: its API, its event stream and its Keep servers.

mod api;
mod cluster;
mod error;
mod events;
mod http;
mod keep;
pub mod kind;
mod list;
pub mod md5;
mod retry;
mod services;
mod settings;

pub use api::{Api, Resend};
pub use cluster::Cluster;
pub use error::Error;
pub use events::{Event, Events};
pub(crate) use http::root_cause;
pub use keep::{CRC_HEADER, Keep, Placement, Sink, Sum, Traffic};
pub use list::{List, PAGE_SIZE};
pub use reqwest::Method;
pub use retry::Retry;
pub use settings::{Secret, Settings, SettingsError};
