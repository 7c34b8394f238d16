//! The kernel's side of a mount: its calls into [`crate::fs`], errors into errno, and notifications.

mod adapter;
mod arguments;
mod dispatch;
mod errno;
mod linger;
mod notify;
mod reply;
mod session;

pub use session::{Mount, MountError, Options, SOURCE, mount};
