//! Input at each stated limit is taken, and input past it is refused.

use std::collections::HashMap;
use std::sync::Arc;

use keepfs::manifest::path::{MAX_DEPTH, MAX_LENGTH};
use keepfs::manifest::{BlockId, Dir, Locator, MAX_BLOCK_SIZE, MAX_EXTENTS, Meta, Node, Problem};
use keepfs::manifest::{Update, UpdateError, parse, print};

use crate::strategies::block_id;

fn deep(components: usize) -> String {
    vec!["d"; components].join("/")
}

fn file_at(path: &str) -> Result<Dir, Problem> {
    parse(&format!(". {} 0:0:{path}\n", BlockId::EMPTY)).map_err(|error| error.problem)
}

fn apply(update: &Update, tree: &mut Dir) -> Result<(), UpdateError> {
    update.apply(tree, None, &HashMap::new()).map(drop)
}

fn copy(target: &str, source: &str) -> Update {
    let replace_files = [(format!("/{target}"), format!("current/{source}"))].into();
    Update { replace_files, ..Update::default() }
}

#[test]
fn the_deepest_tree_fits_a_thread_s_stack() {
    let walks = std::thread::Builder::new().stack_size(2 << 20).spawn(|| {
        let tree = file_at(&deep(MAX_DEPTH)).unwrap();
        let again = parse(&print(&tree)).unwrap();
        let mut followed = Dir::default();
        followed.follow(&tree, 1);
        assert_eq!(tree.diff(&again).len(), 0);
        assert_eq!(Node::from(followed).tag(), Node::from(tree).tag());
    });
    walks.unwrap().join().unwrap();
}

#[test]
fn paths_past_the_limits_are_refused() {
    assert!(file_at(&"n".repeat(MAX_LENGTH)).is_ok());
    for path in [deep(MAX_DEPTH + 1), deep(1_000_000), "n".repeat(MAX_LENGTH + 1)] {
        assert_eq!(file_at(&path), Err(Problem::PathTooLong));
        let stream = parse(&format!("./{path} {} 0:0:.\n", BlockId::EMPTY));
        assert_eq!(stream.unwrap_err().problem, Problem::PathTooLong);
        let refusal = apply(&copy(&path, "d"), &mut file_at("d").unwrap());
        assert!(matches!(refusal, Err(UpdateError::BadTarget(_))));
    }
}

#[test]
fn a_copy_cannot_grow_a_tree_past_the_limits() {
    let mut tree = file_at(&deep(MAX_DEPTH - 1)).unwrap();
    assert_eq!(apply(&copy("x/y", "d"), &mut tree), Ok(()));
    assert_eq!(apply(&copy("x/y/z", "d"), &mut tree), Err(UpdateError::TooDeep("/x/y/z".into())));
}

#[test]
fn a_short_text_cannot_describe_endless_extents() {
    let blocks = format!(" {}", block_id(b"a")).repeat(4001);
    let tokens: String = (0..MAX_EXTENTS / 4000).map(|n| format!(" 0:4001:{n}")).collect();
    assert_eq!(
        parse(&format!(".{blocks}{tokens}\n")).unwrap_err().problem,
        Problem::TooManyExtents
    );
}

#[test]
fn a_block_holds_at_most_64_mib() {
    let sized = |size: usize| format!("{}+{size}", BlockId::EMPTY.md5).parse::<Locator>();
    assert!(sized(MAX_BLOCK_SIZE).is_ok() && sized(MAX_BLOCK_SIZE + 1).is_err());
}

#[test]
fn attributes_past_the_limits_are_refused() {
    let patch = |mode, bytes: usize| {
        let xattrs = Arc::new([("k".to_owned(), vec![0; bytes - 1])].into());
        let meta = Meta { mtime: None, mode: Some(mode), xattrs: Some(xattrs) };
        let update = Update { attributes: [("/d".to_owned(), meta)].into(), ..Update::default() };
        apply(&update, &mut file_at("d").unwrap())
    };
    assert_eq!(patch(0o7777, Meta::MAX_XATTR_BYTES), Ok(()));
    let refusal = Err(UpdateError::BadAttributes("/d".into()));
    assert_eq!(patch(0o7777, Meta::MAX_XATTR_BYTES + 1), refusal);
    assert_eq!(patch(0o10000, 1), refusal);
}
