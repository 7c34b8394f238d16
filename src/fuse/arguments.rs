//! The arguments of the kernel's calls in the form that [`crate::fs`] takes.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::time::SystemTime;

use fuser::{LockType, OpenAccMode, OpenFlags, Request, TimeOrNow};

use crate::fs::{self, Access, Caller};
use crate::{manifest, tokens};

pub(super) fn caller(request: &Request) -> Caller {
    Caller { is_root: request.uid() == Some(0), pid: request.pid() }
}

pub(super) fn owned(name: &OsStr) -> smallvec::SmallVec<[u8; 48]> {
    name.as_bytes().into()
}

pub(super) fn open_flags(flags: OpenFlags) -> fs::OpenFlags {
    let access = match flags.acc_mode() {
        OpenAccMode::O_RDONLY => Access::Read,
        OpenAccMode::O_WRONLY => Access::Write,
        OpenAccMode::O_RDWR => Access::ReadWrite,
    };
    let has = |flag| flags.0 & flag != 0;
    fs::OpenFlags {
        access,
        append: has(libc::O_APPEND),
        truncate: has(libc::O_TRUNC),
        exclusive: has(libc::O_EXCL),
    }
}

/// Times outside the years 1678 to 2261 become the nearest that fits.
pub(super) fn nanos(time: TimeOrNow) -> i64 {
    let TimeOrNow::SpecificTime(time) = time else { return manifest::now_nanos() };
    match time.duration_since(SystemTime::UNIX_EPOCH) {
        Ok(since) => since.as_nanos().try_into().unwrap_or(i64::MAX),
        Err(before) => -before.duration().as_nanos().try_into().unwrap_or(i64::MAX),
    }
}

pub(super) fn lock_mode(kind: LockType) -> Option<tokens::Mode> {
    match kind {
        LockType::Read => Some(tokens::Mode::Shared),
        LockType::Write => Some(tokens::Mode::Exclusive),
        LockType::Unlock => None,
    }
}
