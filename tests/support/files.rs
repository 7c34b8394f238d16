//! File calls that report what `close` returns. The standard library's drop it, and on a mount it is
//! the answer to whether the file was stored.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::fd::IntoRawFd;
use std::path::Path;

pub use rustix::io::Errno;

pub fn close(file: File) -> io::Result<()> {
    // SAFETY: the file gives up its descriptor, so nothing else closes it.
    match unsafe { libc::close(file.into_raw_fd()) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

pub fn write_and_close(mut file: File, content: impl AsRef<[u8]>) -> io::Result<()> {
    file.write_all(content.as_ref())?;
    close(file)
}

pub fn write(path: impl AsRef<Path>, content: impl AsRef<[u8]>) -> io::Result<()> {
    write_and_close(File::create(path)?, content)
}

/// With `O_EXCL`.
pub fn write_new(path: impl AsRef<Path>, content: impl AsRef<[u8]>) -> io::Result<()> {
    write_and_close(File::create_new(path)?, content)
}

pub fn append(path: impl AsRef<Path>, content: impl AsRef<[u8]>) -> io::Result<()> {
    write_and_close(OpenOptions::new().create(true).append(true).open(path)?, content)
}

/// For reading and writing. Made if missing, and never truncated.
pub fn try_open(path: impl AsRef<Path>) -> io::Result<File> {
    OpenOptions::new().read(true).write(true).create(true).truncate(false).open(path)
}

#[track_caller]
pub fn open(path: impl AsRef<Path>) -> File {
    try_open(path).unwrap()
}

#[track_caller]
pub fn text(path: impl AsRef<Path>) -> String {
    std::fs::read_to_string(path).unwrap()
}

/// Sorted.
#[track_caller]
pub fn names(dir: impl AsRef<Path>) -> Vec<String> {
    let entries = std::fs::read_dir(&dir).unwrap();
    let mut names: Vec<_> =
        entries.map(|e| e.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

/// `None` for success.
pub fn errno<T>(result: Result<T, impl Into<io::Error>>) -> Option<Errno> {
    result.err().map(|error| Errno::from_io_error(&error.into()).expect("not a system error"))
}

/// The path that a conflict copy, `path~YYYYMMDD-HHMMSS-<id>~conflict~`, was made for.
pub fn conflict_origin(path: &str) -> Option<&str> {
    let (origin, stamp) = path.strip_suffix("~conflict~")?.rsplit_once('~')?;
    let (time, id) = stamp.split_at_checked("YYYYMMDD-HHMMSS-".len())?;
    let is_time = jiff::civil::DateTime::strptime("%Y%m%d-%H%M%S-", time).is_ok();
    (is_time && !id.is_empty()).then_some(origin)
}

/// The contents of `path` and of its conflict copies, sorted.
pub fn versions(tree: &super::Tree, path: &str) -> Vec<String> {
    let kept = tree.iter().filter(|(name, _)| *name == path || conflict_origin(name) == Some(path));
    let mut versions: Vec<_> =
        kept.map(|(_, bytes)| String::from_utf8_lossy(bytes).into()).collect();
    versions.sort();
    versions
}

/// The conflict copies in a tree.
pub fn conflicts(tree: &super::Tree) -> Vec<&String> {
    tree.keys().filter(|path| path.contains("~conflict~")).collect()
}

/// The contents of all files wherever they are, sorted.
pub fn contents(tree: &super::Tree) -> Vec<String> {
    let files = tree.iter().filter(|(path, _)| !path.ends_with('/'));
    let mut contents: Vec<_> = files.map(|(_, b)| String::from_utf8_lossy(b).into()).collect();
    contents.sort();
    contents
}
