//! Clients for an Arvados cluster: its API, its event stream and its Keep servers.

mod api;
mod cluster;
mod error;
mod events;
mod http;
mod keep;
pub mod kind;
pub mod md5;
mod retry;
mod services;
mod settings;

pub use api::{Api, Resend};
pub use cluster::Cluster;
pub use error::Error;
pub use events::{Event, Events};
pub use keep::{Keep, Placement, Sink, Traffic};
pub use reqwest::Method;
pub use retry::Retry;
pub use settings::{Secret, Settings, SettingsError};
