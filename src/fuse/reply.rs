//! The results of [`crate::fs`] in the form of the kernel's replies.

use std::ffi::OsStr;
use std::io::IoSlice;
use std::os::unix::ffi::OsStrExt;
use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use fuser::{
    Errno, FileAttr, FileHandle, FileType, FopenFlags, Generation, INodeNo, LockType, ReplyAttr,
    ReplyCopyFileRange, ReplyCreate, ReplyData, ReplyDirectoryPlus, ReplyEmpty, ReplyEntry,
    ReplyLock, ReplyLseek, ReplyOpen, ReplyStatfs, ReplyWrite, ReplyXattr,
};

use crate::fs::{Attr, Caching, Ino, Kind, Listed, MAX_NAME, Opened, Space};
use crate::tokens::{Holder, Mode};

/// An [`Ino`] has its generation in it.
const GENERATION: Generation = Generation(0);

/// Programs size their buffers by this, and each call costs a round trip.
const PREFERRED_IO: u32 = 128 << 10;

/// What a result holds that the kernel would have given back, had it got the result.
#[derive(Default)]
pub(super) struct Loan {
    pub lookups: Vec<Ino>,
    pub handle: Option<(Ino, u64)>,
}

pub(super) trait Reply: Send + 'static {
    type Value: Send + 'static;

    fn succeed(self, value: Self::Value);

    fn fail(self, errno: Errno);

    fn loan(_value: &Self::Value) -> Loan {
        Loan::default()
    }
}

macro_rules! reply {
    ($reply:ty, $value:ty, |$this:ident, $result:pat_param| $succeed:expr $(, loan |$lent:pat_param| $loan:expr)?) => {
        impl Reply for $reply {
            type Value = $value;

            fn succeed(self, value: $value) {
                let ($this, $result) = (self, value);
                $succeed
            }

            fn fail(self, errno: Errno) {
                self.error(errno);
            }

            $(fn loan(value: &$value) -> Loan {
                let $lent = value;
                $loan
            })?
        }
    };
}

reply!(ReplyEmpty, (), |reply, ()| reply.ok());
reply!(ReplyAttr, Attr, |reply, attr| reply.attr(&attr.ttl, &file_attr(&attr)));
reply!(ReplyWrite, usize, |reply, len| reply.written(len as u32));
reply!(ReplyCopyFileRange, u64, |reply, len| reply.copied(len));
reply!(ReplyLseek, u64, |reply, offset| reply.offset(offset));
reply!(ReplyData, Vec<Bytes>, |reply, chunks| {
    reply.data_vectored(&chunks.iter().map(|chunk| IoSlice::new(chunk)).collect::<Vec<_>>())
});
reply!(
    ReplyEntry,
    Attr,
    |reply, attr| reply.entry(&attr.ttl, &file_attr(&attr), GENERATION),
    loan | attr | Loan { lookups: vec![attr.ino], handle: None }
);
reply!(
    ReplyOpen,
    (Ino, Opened),
    |reply, (_, opened)| reply.opened(FileHandle(opened.handle), open_flags(&opened)),
    loan | (ino, opened) | Loan { lookups: Vec::new(), handle: Some((*ino, opened.handle)) }
);
reply!(
    ReplyCreate,
    (Attr, Opened),
    |reply, (attr, opened)| reply.created(
        &attr.ttl,
        &file_attr(&attr),
        GENERATION,
        FileHandle(opened.handle),
        open_flags(&opened)
    ),
    loan | (attr, opened)
        | Loan { lookups: vec![attr.ino], handle: Some((attr.ino, opened.handle)) }
);
reply!(
    ReplyDirectoryPlus,
    Vec<Listed>,
    |reply, listed| list(reply, &listed),
    loan | listed
        | Loan {
            lookups: listed.iter().filter(|it| it.is_counted).map(|it| it.attr.ino).collect(),
            handle: None
        }
);
// With the room that the caller has. None asks for the size.
reply!(ReplyXattr, (Vec<u8>, u32), |reply, (value, room)| match room {
    0 => reply.size(value.len() as u32),
    _ if value.len() > room as usize => reply.error(Errno::ERANGE),
    _ => reply.data(&value),
});
// The holder may be on another host, so it has no process id here.
reply!(ReplyLock, Option<Holder>, |reply, holder| match holder {
    Some(Holder { range, mode }) => {
        let kind = if mode == Mode::Shared { LockType::Read } else { LockType::Write };
        reply.locked(*range.start(), (*range.end()).min(i64::MAX as u64), kind, 0)
    }
    None => reply.locked(0, 0, LockType::Unlock, 0),
});
reply!(ReplyStatfs, Space, |reply, Space { total, free }| {
    const BLOCK: u64 = PREFERRED_IO as u64;
    const FILES: u64 = u32::MAX as u64;
    reply.statfs(
        total / BLOCK,
        free / BLOCK,
        free / BLOCK,
        FILES,
        FILES,
        PREFERRED_IO,
        MAX_NAME as u32,
        PREFERRED_IO,
    )
});

/// The bytes that an entry takes in a listing: `fuse_direntplus`, and its name padded to eight.
pub(super) fn listed_size(name_len: usize) -> usize {
    152 + name_len.next_multiple_of(8)
}

fn list(mut reply: ReplyDirectoryPlus, listed: &[Listed]) {
    for Listed { name, next, attr, .. } in listed {
        let _always_fits =
            reply.add(*next, OsStr::from_bytes(name), &attr.ttl, &file_attr(attr), GENERATION);
    }
    reply.ok();
}

/// An answer to a lookup that the kernel keeps as the absence of that name.
pub(super) fn absent() -> Attr {
    const FOR_GOOD: Duration = Duration::from_secs(24 * 3600);
    Attr {
        ino: 0,
        kind: Kind::File,
        size: 0,
        mode: 0,
        links: 0,
        atime: 0,
        mtime: 0,
        ctime: 0,
        ttl: FOR_GOOD,
    }
}

fn open_flags(opened: &Opened) -> FopenFlags {
    let mut flags = match opened.caching {
        Caching::Keep => FopenFlags::FOPEN_KEEP_CACHE,
        Caching::Renew => FopenFlags::empty(),
        Caching::None => FopenFlags::FOPEN_DIRECT_IO,
    };
    flags.set(FopenFlags::FOPEN_NOFLUSH, !opened.needs_flush);
    flags
}

fn file_attr(attr: &Attr) -> FileAttr {
    static OWNER: LazyLock<(u32, u32)> =
        LazyLock::new(|| (rustix::process::getuid().as_raw(), rustix::process::getgid().as_raw()));
    let time = |nanos: i64| match Duration::from_nanos(nanos.unsigned_abs()) {
        before if nanos < 0 => SystemTime::UNIX_EPOCH - before,
        since => SystemTime::UNIX_EPOCH + since,
    };
    FileAttr {
        ino: INodeNo(attr.ino),
        size: attr.size,
        blocks: attr.size.div_ceil(512),
        atime: time(attr.atime),
        mtime: time(attr.mtime),
        ctime: time(attr.ctime),
        crtime: time(attr.ctime),
        kind: match attr.kind {
            Kind::File => FileType::RegularFile,
            Kind::Directory => FileType::Directory,
            Kind::Symlink => FileType::Symlink,
        },
        perm: attr.mode,
        nlink: attr.links,
        uid: OWNER.0,
        gid: OWNER.1,
        rdev: 0,
        blksize: PREFERRED_IO,
        flags: 0,
    }
}
