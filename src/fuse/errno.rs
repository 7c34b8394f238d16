//! The one place that picks an errno, and logs what a bare errno would not explain.

use fuser::Errno;

use crate::fs::{Error, Fs};
use crate::{commit, tokens};

pub(super) fn errno(fs: &Fs, call: &str, error: &Error) -> Errno {
    Errno::from_i32(match error {
        Error::NotFound => libc::ENOENT,
        Error::Exists => libc::EEXIST,
        Error::NotEmpty => libc::ENOTEMPTY,
        Error::NotADirectory => libc::ENOTDIR,
        Error::IsADirectory => libc::EISDIR,
        Error::NotPermitted => libc::EPERM,
        Error::Denied | Error::Token(tokens::Error::Denied(_)) => libc::EACCES,
        Error::ReadOnly => libc::EROFS,
        Error::Unsupported => libc::ENOTSUP,
        Error::Invalid => libc::EINVAL,
        Error::InvalidName => libc::EILSEQ,
        Error::NameTooLong => libc::ENAMETOOLONG,
        Error::TooLarge => libc::EFBIG,
        Error::CrossDevice => libc::EXDEV,
        // After ESTALE the kernel repeats a call by path, which would then overwrite the winner.
        Error::Clash if matches!(call, "rename" | "setattr") => libc::EBUSY,
        Error::Stale | Error::Clash => libc::ESTALE,
        Error::BadHandle => libc::EBADF,
        Error::NoAttribute => libc::ENODATA,
        Error::AttributesFull => libc::ENOSPC,
        Error::PastEnd => libc::ENXIO,
        Error::Interrupted => libc::EINTR,
        Error::Token(tokens::Error::Busy) => libc::EAGAIN,
        Error::Token(tokens::Error::Deadlock) => libc::EDEADLK,
        Error::Token(
            error @ (tokens::Error::Lost
            | tokens::Error::Unavailable(_)
            | tokens::Error::Invalid(_)),
        ) => {
            fs.collections().note_error(format!("{call} failed: {error}"));
            libc::ENOLCK
        }
        Error::Store(error) => {
            let (errno, label) = store_errno(call, error);
            fs.collections().note_error(format!("{label}{call} failed: {error}"));
            errno
        }
    })
}

/// The labels are the phrases that crunch-run turns into a container's warning.
fn store_errno(call: &str, error: &commit::Error) -> (i32, &'static str) {
    let errno = match (error, error.status()) {
        _ if error.is_full() => libc::ENOSPC,
        (commit::Error::NoCollection(_), _) if matches!(call, "lookup" | "getattr" | "readdir") => {
            libc::ENOENT
        }
        (commit::Error::Api(crate::arvados::Error::TooOld { .. }), _) => libc::EROFS,
        (commit::Error::NoToken(_), _) => libc::ENOLCK,
        (_, Some(401 | 403)) if call != "read" => libc::EACCES,
        _ => libc::EIO,
    };
    let label = match error {
        commit::Error::Blocks(_) if matches!(call, "read" | "readlink") => {
            "Block not found error: "
        }
        commit::Error::Blocks(_) => "Keep write error: ",
        _ if errno == libc::EIO => "Unhandled exception during FUSE operation: ",
        _ => "",
    };
    (errno, label)
}
