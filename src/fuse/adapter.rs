//! fuser's calls, each turned into one of [`Fs`].

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Instant;

use bytes::Bytes;
use fuser::*;

use super::arguments::{caller, lock_mode, nanos, open_flags, owned};
use super::dispatch::Dispatcher;
use super::reply::{self, Reply};
use crate::fs::{self, Allocate, Caching, Error, Fs, Lock, LockKind, Opened, RenameMode, SetXattr};
use crate::tokens;

pub(super) struct Adapter(pub Dispatcher);

impl Adapter {
    fn now<R: Reply>(
        &self,
        name: &'static str,
        reply: R,
        call: impl FnOnce(&Fs) -> Result<R::Value, Error>,
    ) {
        self.0.try_now(name, reply, |fs| call(fs).map(Some));
    }

    fn set_lock(
        &self,
        request: &Request,
        ino: INodeNo,
        lock: Lock,
        kind: LockType,
        waits: bool,
        reply: ReplyEmpty,
    ) {
        self.0.run_until_signal("setlk", request, reply, |fs, signalled| async move {
            match lock_mode(kind) {
                Some(mode) => {
                    fs.lock(ino.0, lock, mode, waits.then(|| signalled.cancelled())).await
                }
                None => fs.unlock(ino.0, lock).await,
            }
        });
    }
}

impl Filesystem for Adapter {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        let needed = InitFlags::FUSE_DO_READDIRPLUS
            | InitFlags::FUSE_ATOMIC_O_TRUNC
            | InitFlags::FUSE_POSIX_LOCKS
            | InitFlags::FUSE_FLOCK_LOCKS;
        // Without KILLPRIV_V2 the kernel asks for an extended attribute before each write.
        let faster = InitFlags::FUSE_PARALLEL_DIROPS
            | InitFlags::FUSE_CACHE_SYMLINKS
            | InitFlags::FUSE_HANDLE_KILLPRIV_V2;
        let wanted = needed | faster & config.capabilities();
        config
            .add_capabilities(wanted)
            .map_err(|missing| io::Error::other(format!("the kernel lacks {missing:?}")))?;
        // Each of these fails only for a value that is out of range.
        let _ = config.set_max_write(1 << 20);
        let _ = config.set_max_background(64);
        Ok(())
    }

    fn interrupt(&self, _: &Request, id: RequestId) -> Result<(), Errno> {
        if self.0.interrupt(id) { Ok(()) } else { Err(Errno::EAGAIN) }
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let (caller, name) = (caller(request), owned(name));
        self.0.run("lookup", request, reply, |fs| async move {
            match fs.lookup(caller, parent.0, &name).await {
                Err(Error::NotFound) if fs.is_immutable(parent.0) => Ok(reply::absent()),
                found => found,
            }
        });
    }

    fn forget(&self, _: &Request, ino: INodeNo, count: u64) {
        let started = Instant::now();
        self.0.fs.forget([(ino.0, count)]);
        self.0.fs.count_call("forget", started.elapsed());
    }

    fn getattr(&self, request: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        self.0.run("getattr", request, reply, |fs| async move { fs.get_attr(ino.0).await });
    }

    /// There is no birth time to add, and after ENOSYS the kernel makes do with `getattr`.
    fn statx(
        &self,
        _: &Request,
        _: INodeNo,
        _: Option<FileHandle>,
        _: StatxMask,
        reply: ReplyStatx,
    ) {
        reply.error(Errno::ENOSYS);
    }

    /// After this, `O_TMPFILE` gives EOPNOTSUPP, and programs make a named file.
    fn tmpfile(
        &self,
        _: &Request,
        _: INodeNo,
        _: Mode,
        _: Mode,
        _: OpenFlags,
        _: bool,
        _: Owner,
        _: &[SecurityContext<'_>],
        reply: ReplyCreate,
    ) {
        reply.error(Errno::ENOSYS);
    }

    /// Programs try `isatty` and reflinks on any file.
    fn ioctl(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        _: IoctlFlags,
        _: u32,
        _: &[u8],
        _: u32,
        reply: ReplyIoctl,
    ) {
        reply.error(Errno::ENOTTY);
    }

    /// After this, the kernel takes every file to be ready.
    fn poll(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        _: PollEvents,
        _: Option<PollNotifier>,
        reply: ReplyPoll,
    ) {
        reply.error(Errno::ENOSYS);
    }

    fn setattr(
        &self,
        request: &Request,
        ino: INodeNo,
        set: SetAttr,
        handle: Option<FileHandle>,
        drops_privileges: bool,
        reply: ReplyAttr,
    ) {
        let change = fs::SetAttr {
            mode: set.mode.map(|mode| mode.bits()),
            size: set.size,
            atime: set.atime.map(nanos),
            mtime: set.mtime.map(nanos),
            has_handle: handle.is_some(),
        };
        let caller = caller(request);
        self.0.run("setattr", request, reply, |fs| async move {
            if drops_privileges {
                fs.drop_privileges(ino.0);
            }
            fs.set_attr(caller, ino.0, change).await
        });
    }

    fn access(&self, request: &Request, ino: INodeNo, mask: AccessFlags, reply: ReplyEmpty) {
        let caller = caller(request);
        self.0.run("access", request, reply, |fs| async move {
            fs.access(caller, ino.0, mask.bits() as u16).await
        });
    }

    fn readlink(&self, request: &Request, ino: INodeNo, reply: ReplyData) {
        self.0.run("readlink", request, reply, |fs| async move {
            Ok(vec![fs.read_link(ino.0).await?.into()])
        });
    }

    fn mknod(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        kind: FileType,
        mode: Mode,
        _: Mode,
        _: u32,
        _: Owner,
        _: &[SecurityContext<'_>],
        reply: ReplyEntry,
    ) {
        let (caller, name) = (caller(request), owned(name));
        self.0.run("mknod", request, reply, |fs| async move {
            match kind {
                FileType::RegularFile => {
                    fs.make_empty_file(caller, parent.0, &name, mode.bits()).await
                }
                _ => Err(Error::NotPermitted),
            }
        });
    }

    fn mkdir(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: Mode,
        _: Mode,
        _: Owner,
        _: &[SecurityContext<'_>],
        reply: ReplyEntry,
    ) {
        let (caller, name) = (caller(request), owned(name));
        self.0.run("mkdir", request, reply, |fs| async move {
            fs.make_dir(caller, parent.0, &name, mode.bits()).await
        });
    }

    fn symlink(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        target: &Path,
        _: Owner,
        _: &[SecurityContext<'_>],
        reply: ReplyEntry,
    ) {
        let (caller, name, target) =
            (caller(request), owned(name), Bytes::copy_from_slice(target.as_os_str().as_bytes()));
        self.0.run("symlink", request, reply, |fs| async move {
            fs.make_symlink(caller, parent.0, &name, target).await
        });
    }

    fn link(&self, _: &Request, _: INodeNo, _: INodeNo, _: &OsStr, reply: ReplyEntry) {
        self.now("link", reply, |_| Err(Error::NotPermitted));
    }

    fn unlink(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let (caller, name) = (caller(request), owned(name));
        self.0.run("unlink", request, reply, |fs| async move {
            fs.unlink(caller, parent.0, &name).await
        });
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let (caller, name) = (caller(request), owned(name));
        self.0.run("rmdir", request, reply, |fs| async move {
            fs.remove_dir(caller, parent.0, &name).await
        });
    }

    fn rename(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        new_parent: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        let (caller, name, new_name) = (caller(request), owned(name), owned(new_name));
        self.0.run("rename", request, reply, |fs| async move {
            let mode = match flags {
                RenameFlags::RENAME_NOREPLACE => RenameMode::NoReplace,
                RenameFlags::RENAME_EXCHANGE => RenameMode::Exchange,
                _ if flags.is_empty() => RenameMode::Replace,
                _ => return Err(Error::Invalid),
            };
            fs.rename(caller, (parent.0, &name), (new_parent.0, &new_name), mode).await
        });
    }

    fn open(&self, request: &Request, ino: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        let caller = caller(request);
        self.0.run("open", request, reply, |fs| async move {
            Ok((ino.0, fs.open(caller, ino.0, open_flags(flags)).await?))
        });
    }

    fn create(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: Mode,
        _: Mode,
        flags: OpenFlags,
        _: bool,
        _: Owner,
        _: &[SecurityContext<'_>],
        reply: ReplyCreate,
    ) {
        let (caller, name) = (caller(request), owned(name));
        self.0.run("create", request, reply, |fs| async move {
            fs.create(caller, parent.0, &name, mode.bits(), open_flags(flags)).await
        });
    }

    fn read(
        &self,
        request: &Request,
        ino: INodeNo,
        handle: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        self.0.run("read", request, reply, |fs| async move {
            fs.read(ino.0, handle.0, offset, size as usize).await
        });
    }

    fn write(
        &self,
        request: &Request,
        ino: INodeNo,
        handle: FileHandle,
        offset: u64,
        data: &[u8],
        write: WriteFlags,
        flags: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        // The pages of a mapping go where they belong, whichever handle the kernel picks for them.
        let appends = open_flags(flags).append && !write.contains(WriteFlags::FUSE_WRITE_CACHE);
        let handed_back = self.0.try_now("write", reply, |fs| {
            if write.contains(WriteFlags::FUSE_WRITE_KILL_SUIDGID) {
                fs.drop_privileges(ino.0);
            }
            Ok(fs.try_write(ino.0, handle.0, offset, appends, data)?.then_some(data.len()))
        });
        if let Some(reply) = handed_back {
            let data = data.to_vec();
            self.0.run("write", request, reply, |fs| async move {
                fs.write(ino.0, handle.0, offset, appends, &data).await.map(|()| data.len())
            });
        }
    }

    fn flush(
        &self,
        request: &Request,
        ino: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        reply: ReplyEmpty,
    ) {
        self.0.run("flush", request, reply, |fs| async move {
            fs.flush(ino.0, handle.0, owner.0).await
        });
    }

    fn release(
        &self,
        request: &Request,
        ino: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        self.0.run("release", request, reply, |fs| async move {
            fs.release(ino.0, handle.0).await;
            Ok(())
        });
    }

    fn fsync(
        &self,
        request: &Request,
        ino: INodeNo,
        handle: FileHandle,
        _: bool,
        reply: ReplyEmpty,
    ) {
        self.0.run("fsync", request, reply, |fs| async move { fs.fsync(ino.0, handle.0).await });
    }

    fn opendir(&self, request: &Request, ino: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        let opened =
            |handle| (ino.0, Opened { handle, caching: Caching::Renew, needs_flush: true });
        self.now("opendir", reply, |fs| fs.open_dir(caller(request), ino.0).map(opened));
    }

    fn readdirplus(
        &self,
        request: &Request,
        ino: INodeNo,
        handle: FileHandle,
        offset: u64,
        reply: ReplyDirectoryPlus,
    ) {
        let mut room = Some(reply.remaining_capacity());
        let fits = move |name_len| {
            room = room.and_then(|room| room.checked_sub(reply::listed_size(name_len)));
            room.is_some()
        };
        self.0.run("readdir", request, reply, |fs| async move {
            fs.read_dir(ino.0, handle.0, offset, fits).await
        });
    }

    fn releasedir(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        reply: ReplyEmpty,
    ) {
        self.0.fs.release_dir(handle.0);
        reply.ok();
    }

    fn fsyncdir(
        &self,
        request: &Request,
        ino: INodeNo,
        handle: FileHandle,
        data_only: bool,
        reply: ReplyEmpty,
    ) {
        self.fsync(request, ino, handle, data_only, reply);
    }

    fn statfs(&self, request: &Request, _: INodeNo, reply: ReplyStatfs) {
        self.0.run("statfs", request, reply, |fs| async move { Ok(fs.space().await) });
    }

    fn getxattr(
        &self,
        request: &Request,
        ino: INodeNo,
        name: &OsStr,
        room: u32,
        reply: ReplyXattr,
    ) {
        let name = owned(name);
        self.0.run("getxattr", request, reply, |fs| async move {
            Ok((fs.get_xattr(ino.0, &name).await?, room))
        });
    }

    fn listxattr(&self, request: &Request, ino: INodeNo, room: u32, reply: ReplyXattr) {
        self.0.run("listxattr", request, reply, |fs| async move {
            Ok((fs.list_xattrs(ino.0).await?, room))
        });
    }

    fn setxattr(
        &self,
        request: &Request,
        ino: INodeNo,
        name: &OsStr,
        value: &[u8],
        flags: XattrFlags,
        _: u32,
        _: bool,
        reply: ReplyEmpty,
    ) {
        let how = match flags {
            XattrFlags::XATTR_CREATE => SetXattr::Create,
            XattrFlags::XATTR_REPLACE => SetXattr::Replace,
            _ => SetXattr::Any,
        };
        let (name, value) = (owned(name), value.to_vec());
        self.0.run("setxattr", request, reply, |fs| async move {
            fs.set_xattr(ino.0, &name, Some(value), how).await
        });
    }

    fn removexattr(&self, request: &Request, ino: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let name = owned(name);
        self.0.run("removexattr", request, reply, |fs| async move {
            fs.set_xattr(ino.0, &name, None, SetXattr::Replace).await
        });
    }

    fn getlk(
        &self,
        request: &Request,
        ino: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        start: u64,
        end: u64,
        kind: LockType,
        reply: ReplyLock,
    ) {
        let lock =
            Lock { kind: LockKind::Range, handle: handle.0, owner: owner.0, range: start..=end };
        self.0.run("getlk", request, reply, |fs| async move {
            fs.blocker(ino.0, lock, lock_mode(kind).ok_or(Error::Invalid)?).await
        });
    }

    fn setlk(
        &self,
        request: &Request,
        ino: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        start: u64,
        end: u64,
        kind: LockType,
        _: u32,
        waits: bool,
        reply: ReplyEmpty,
    ) {
        let lock =
            Lock { kind: LockKind::Range, handle: handle.0, owner: owner.0, range: start..=end };
        self.set_lock(request, ino, lock, kind, waits, reply);
    }

    fn flock(
        &self,
        request: &Request,
        ino: INodeNo,
        handle: FileHandle,
        _: LockOwner,
        kind: LockType,
        _: u32,
        waits: bool,
        reply: ReplyEmpty,
    ) {
        // The kernel may give its name for the owner to another open file before we hear of the close.
        let lock =
            Lock { kind: LockKind::Flock, handle: handle.0, owner: handle.0, range: tokens::WHOLE };
        self.set_lock(request, ino, lock, kind, waits, reply);
    }

    fn fallocate(
        &self,
        _: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        len: u64,
        flags: FallocateFlags,
        reply: ReplyEmpty,
    ) {
        let how = Allocate {
            keeps_size: flags.contains(FallocateFlags::FALLOC_FL_KEEP_SIZE),
            zeroes: flags.intersects(
                FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_ZERO_RANGE,
            ),
        };
        self.now("fallocate", reply, |fs| fs.allocate(ino.0, offset, len, how));
    }

    fn lseek(
        &self,
        _: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        whence: Whence,
        reply: ReplyLseek,
    ) {
        self.now("lseek", reply, |fs| fs.seek(ino.0, offset, whence == Whence::Hole));
    }

    fn copy_file_range(
        &self,
        _: &Request,
        from: INodeNo,
        _: FileHandle,
        from_offset: u64,
        to: INodeNo,
        _: FileHandle,
        to_offset: u64,
        len: u64,
        _: CopyFileRangeFlags,
        reply: ReplyCopyFileRange,
    ) {
        // Older kernels take the answer in 32 bits.
        let len = len.min(1 << 31);
        self.now("copy_file_range", reply, |fs| {
            fs.copy_range(from.0, from_offset, to.0, to_offset, len)
        });
    }
}
