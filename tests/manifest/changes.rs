//! Differences between trees: `diff`, `follow`, and the list of changes that our server sends.

use std::fmt::Write;

use keepfs::manifest::{DeltaError, DeltaReader, DeltaWriter, Dir, Locator, Node};
use keepfs::manifest::{parse, print_with};
use proptest::prelude::*;

use crate::strategies::*;

/// With no `old`, the list of everything.
fn delta(old: Option<&Dir>, new: &Dir) -> String {
    let spell = |out: &mut String, locator: &Locator| write!(out, "{locator}").unwrap();
    let mut writer = DeltaWriter::new(7, old.is_none(), spell);
    let (old, new) = (old.map(nodes).unwrap_or_default(), nodes(new));
    old.keys().filter(|path| !new.contains_key(*path)).for_each(|path| writer.removed(path));
    let mut text = writer.take();
    for (path, node) in new.iter().filter(|(path, node)| old.get(*path) != Some(node)) {
        match node {
            Node::File(file) => writer.file(path, file),
            Node::Dir(dir) => writer.directory(path, &dir.meta),
        }
        text += &writer.take();
    }
    text + &writer.finish()
}

fn read(start: &Dir, text: &[u8], chunk: usize) -> Result<(u64, Dir), DeltaError> {
    let mut reader = DeltaReader::new(start.clone());
    text.chunks(chunk).try_for_each(|bytes| reader.feed(bytes))?;
    reader.finish()
}

fn pair() -> impl Strategy<Value = (Dir, Dir)> {
    let name = || prop_oneof![4 => short_name(), 1 => any_name()].boxed();
    (tree(name(), any_meta()), edits(name(), any_meta())).prop_map(|(old, edits)| {
        let new = edited(&old, &edits);
        (old, new)
    })
}

/// The tree as a stock server would send it, signed until `expires`.
fn fetched(tree: &Dir, expires: u32) -> Dir {
    let signature = locator(b"", expires).signature();
    let mut sign = |out: &mut String, at: &Locator| {
        write!(out, "{}", at.with_signature(signature)).unwrap();
    };
    parse(&print_with(tree, &mut sign)).unwrap()
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn a_list_of_changes_leads_to_the_new_tree((old, new) in pair(), chunk in 1..200usize) {
        for text in [delta(Some(&old), &new), delta(None, &new)] {
            prop_assert_eq!(read(&old, text.as_bytes(), chunk), Ok((7, new.clone())));
        }
    }

    #[test]
    fn a_list_that_is_cut_short_is_refused((old, new) in pair(), cut in any::<usize>()) {
        let text = delta(Some(&old), &new);
        prop_assert!(read(&old, &text.as_bytes()[..cut % text.len()], 64).is_err());
    }

    #[test]
    fn a_damaged_list_is_refused_or_means_a_sound_tree(
        text in mutated(pair().prop_map(|(old, new)| delta(Some(&old), &new))),
    ) {
        if let Ok((_, tree)) = read(&Dir::default(), text.as_bytes(), 64) {
            let tag = |tree: Dir| Node::from(tree).tag();
            prop_assert_eq!(tag(fetched(&tree, 1)), tag(tree));
        }
    }

    #[test]
    fn differences_lead_to_the_new_tree((old, new) in pair()) {
        let mut patched = old.clone();
        for difference in old.diff(&new) {
            prop_assert_eq!(&difference.old, &old.get(&difference.path));
            prop_assert_ne!(&difference.old, &difference.new);
            match difference.new {
                Some(node) => patched.insert(&difference.path, node).unwrap(),
                None => drop(patched.remove(&difference.path)),
            }
        }
        prop_assert_eq!(patched, new);
    }

    #[test]
    fn following_takes_the_files_and_keeps_what_did_not_change((old, new) in pair()) {
        let fresh = fetched(&new, 99);
        let mut followed = old.clone();
        let changed = followed.follow(&fresh, 1234);
        let tag = |tree: &Dir| Node::from(tree.clone()).tag();
        prop_assert_eq!(tag(&followed), tag(&fresh));
        prop_assert_eq!(changed, tag(&old) != tag(&fresh));
        for (path, node) in nodes(&followed) {
            let Node::File(file) = node else { continue };
            prop_assert!(file.extents.iter().all(|extent| extent.block.expires() == Some(99)));
            match old.file(&path) {
                Some(before) if before.extents == file.extents => prop_assert_eq!(&file, before),
                _ => prop_assert_eq!(file.meta.mtime, Some(1234)),
            }
        }
        prop_assert!(!followed.follow(&fresh, 5678));
    }

    #[test]
    fn only_appends_extend_a_file(old in extents(), more in extents()) {
        let appended: keepfs::manifest::Extents = old.iter().chain(more.iter()).cloned().collect();
        prop_assert!(appended.extends(&old));
        prop_assert_eq!(content(&appended), [content(&old), content(&more)].concat());
        prop_assert!(!more.extends(&old) || content(&more).starts_with(&content(&old)));
    }
}
