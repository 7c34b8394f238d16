//! Paths inside a collection. They are relative and unescaped, and the root is the empty string.

/// The most components in a path. It keeps every walk of a tree within a thread's stack.
pub const MAX_DEPTH: usize = 512;

/// The most bytes in a path, four times what a POSIX call can pass at once.
pub const MAX_LENGTH: usize = 16 << 10;

pub const MAX_MADE_DEPTH: usize = 500;
const MAX_MADE_LENGTH: usize = 5000;

pub fn components(path: &str) -> impl DoubleEndedIterator<Item = &str> {
    path.split('/').filter(|component| !component.is_empty())
}

pub fn join(parent: &str, rest: &str) -> String {
    let separator = if parent.is_empty() || rest.is_empty() { "" } else { "/" };
    [parent, separator, rest].concat()
}

/// The parent and the last component.
pub fn split(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or(("", path))
}

/// The directories above `path`, from its parent up to the root.
pub fn ancestors(path: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(path), |path| (!path.is_empty()).then(|| split(path).0)).skip(1)
}

/// What remains of `path` beneath `dir`, if it is `dir` or lies in it.
pub fn beneath<'a>(path: &'a str, dir: &str) -> Option<&'a str> {
    match path.strip_prefix(dir)? {
        rest if dir.is_empty() || rest.is_empty() => Some(rest),
        rest => rest.strip_prefix('/'),
    }
}

/// Whether the paths are the same, or one lies in the other.
pub fn overlap(one: &str, other: &str) -> bool {
    beneath(one, other).is_some() || beneath(other, one).is_some()
}

/// Whether `path` is the root or consists of ordinary names.
pub fn is_clean(path: &str) -> bool {
    path.is_empty()
        || !path.contains('\0') && path.split('/').all(|name| !matches!(name, "" | "." | ".."))
}

pub fn is_within_limits(path: &str) -> bool {
    path.len() <= MAX_LENGTH && components(path).count() <= MAX_DEPTH
}

/// Whether a mount may make this path. Claims and receipts hold it in a longer form, and Arvados would
/// store one that is past the limits, after which no mount could read the collection.
pub fn leaves_room(path: &str) -> bool {
    path.len() <= MAX_MADE_LENGTH && components(path).count() <= MAX_MADE_DEPTH
}

/// The form that the API takes.
pub fn absolute(path: &str) -> String {
    ["/", path].concat()
}

/// The inverse of [`absolute`], for a path that is clean and within the limits.
pub fn from_absolute(path: &str) -> Option<&str> {
    path.strip_prefix('/').filter(|path| is_clean(path) && is_within_limits(path))
}
