//! Mounting, and the threads that take the kernel's calls.

use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fuser::{Config, MountOption, Session, SessionACL, SessionUnmounter};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::adapter::Adapter;
use super::dispatch::Dispatcher;
use super::notify::Invalidator;
use crate::fs::Fs;

/// What the table of mounts gives as the source of ours.
pub const SOURCE: &str = "keepfs";
const DEVICE: &str = "/dev/fuse";

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub allow_other: bool,
    /// The filesystem's type becomes `fuse.SUBTYPE`.
    pub subtype: Option<String>,
    /// The kernel refuses all changes.
    pub read_only: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum MountError {
    #[error(
        "cannot open {DEVICE}: {0}. Load the fuse module (modprobe fuse); a container needs \
         --device {DEVICE}"
    )]
    Device(io::Error),
    #[error("cannot mount at {0:?}: {1}")]
    MountPoint(PathBuf, io::Error),
    #[error(
        "cannot mount at {0:?}: fusermount3 is not installed, and only root can do without it. Install the fuse3 package"
    )]
    NoHelper(PathBuf),
}

/// Dropping it unmounts.
pub struct Mount {
    unmounter: Mutex<SessionUnmounter>,
    ended: CancellationToken,
}

/// Returns once the mount answers.
pub fn mount(fs: Arc<Fs>, dir: &Path, options: &Options) -> Result<Mount, MountError> {
    let failed = |error| MountError::MountPoint(dir.to_owned(), error);
    if !dir.metadata().map_err(failed)?.is_dir() {
        return Err(failed(io::ErrorKind::NotADirectory.into()));
    }
    std::fs::File::options().read(true).write(true).open(DEVICE).map_err(MountError::Device)?;
    let mut config = Config::default();
    config.mount_options = vec![MountOption::FSName(SOURCE.into()), MountOption::NoAtime];
    config.mount_options.extend(options.subtype.clone().map(MountOption::Subtype));
    config.mount_options.extend(options.read_only.then_some(MountOption::RO));
    config.acl = if options.allow_other { SessionACL::All } else { SessionACL::Owner };
    // No handler waits, so more threads than cores only take turns.
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    config.n_threads = Some(cores.min(8));
    let dispatcher = Dispatcher::new(fs.clone());
    let linger = dispatcher.linger.clone();

    let mut session =
        Session::new(Adapter(dispatcher), dir, &config).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => MountError::NoHelper(dir.to_owned()),
            _ => failed(error),
        })?;
    if cores > 1 {
        let _ = linger.device.set(session.as_fd().try_clone_to_owned().map_err(failed)?);
    }
    fs.attach(Arc::new(Invalidator::new(session.notifier())));
    let mount = Mount {
        unmounter: Mutex::new(session.unmount_callable()),
        ended: CancellationToken::new(),
    };
    let ended = mount.ended.clone().drop_guard();
    let serve = move || {
        let _ended = ended;
        if let Err(error) = session.run() {
            tracing::error!("the connection to the kernel failed: {error}");
        }
    };
    std::thread::Builder::new().name("fuse".into()).spawn(serve).map_err(failed)?;
    Ok(mount)
}

impl Mount {
    /// Returns once the mount is gone and nothing uses it any more, whoever unmounted it.
    pub async fn ended(&self) {
        self.ended.cancelled().await;
    }

    /// Takes the mount off its directory. Files that are open go on working until they are closed.
    pub fn unmount(&self) -> io::Result<()> {
        self.unmounter.lock().unmount()
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        let _ = self.unmount();
    }
}
