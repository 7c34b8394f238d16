//! Parsing and printing.

use std::collections::BTreeMap;
use std::fmt::Write;

use keepfs::manifest::{Digest, Locator, Repack, map_locators, parse, portable_data_hash};
use keepfs::manifest::{print, print_with};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use crate::strategies::*;
use crate::support::Tree;

/// A directory, its blocks, and tokens as position, length and path.
type Line = (Vec<String>, Vec<&'static [u8]>, Vec<(usize, usize, String)>);

fn line() -> impl Strategy<Value = Line> {
    let token = (0..40usize, 0..40usize, vec(short_name(), 1..3).prop_map(|names| names.join("/")));
    (vec(short_name(), 0..3), vec(select(&BLOCKS[..]), 1..5), vec(token, 1..3))
}

/// Text that is not in normal form, and the tree that it means, unless a name is used both for a
/// file and for a directory.
fn loose_manifest(lines: &[Line]) -> (String, Option<Tree>) {
    let (mut text, mut tree) = (String::new(), Tree::new());
    for (dirs, blocks, tokens) in lines {
        let dir: String = dirs.iter().map(|name| format!("{name}/")).collect();
        let data = blocks.concat();
        text += format!("./{dir}").trim_end_matches('/');
        blocks.iter().for_each(|block| write!(text, " {}", block_id(block)).unwrap());
        for (start, len, name) in tokens {
            let start = start % (data.len() + 1);
            let len = len % (data.len() - start + 1);
            write!(text, " {start}:{len}:{name}").unwrap();
            let path = format!("{dir}{name}");
            tree.extend(path.match_indices('/').map(|(at, _)| (path[..=at].to_owned(), vec![])));
            tree.entry(path).or_default().extend(&data[start..][..len]);
        }
        text.push('\n');
    }
    let clash = tree.keys().any(|path| tree.contains_key(&format!("{path}/")));
    (text, (!clash).then_some(tree))
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn parse_undoes_print(tree in tree(any_name(), no_meta())) {
        let text = print(&tree);
        let parsed = parse(&text).unwrap();
        prop_assert_eq!(&parsed, &tree);
        prop_assert_eq!(print(&parsed), text);
    }

    #[test]
    fn only_spaces_and_newlines_separate_words(tree in tree(any_name(), no_meta())) {
        let text = print(&tree);
        let separators = text.chars().filter(|c| c.is_whitespace() || *c < ' ');
        prop_assert!(separators.into_iter().all(|c| c == ' ' || c == '\n'));
    }

    #[test]
    fn loose_text_means_what_the_format_says(lines in vec(line(), 0..4)) {
        let (text, expected) = loose_manifest(&lines);
        let parsed = parse(&text);
        prop_assert_eq!(parsed.as_ref().ok().map(flatten), expected, "{}", text);
        if let Ok(parsed) = parsed {
            prop_assert_eq!(parse(&print(&parsed)).unwrap(), parsed);
        }
    }

    #[test]
    fn the_hash_is_that_of_the_text_without_hints(tree in tree(any_name(), no_meta())) {
        let bare = print_with(&tree, &mut |out, locator| write!(out, "{}", locator.id()).unwrap());
        let expected = format!("{}+{}", Digest::of(bare.as_bytes()), bare.len());
        prop_assert_eq!(portable_data_hash(&print(&tree)), expected);
    }

    #[test]
    fn damaged_text_is_refused_by_line_or_means_a_sound_tree(
        text in mutated(tree(any_name(), no_meta()).prop_map(|tree| print(&tree))),
    ) {
        match parse(&text) {
            Ok(tree) => {
                prop_assert_eq!(parse(&print(&tree)).unwrap(), tree.clone());
                let respelled = map_locators(&text, |out, at| write!(out, "{}", at.id()).unwrap());
                prop_assert_eq!(parse(&respelled).unwrap(), tree);
            }
            Err(error) => prop_assert!((1..=text.split('\n').count()).contains(&error.line)),
        }
    }

    #[test]
    fn a_damaged_locator_is_refused_or_prints_as_it_parses(
        text in mutated(Just(format!("{}+K@zzzzz", locator(b"a", 1)))),
    ) {
        if let Ok(locator) = text.parse::<Locator>() {
            let again: Locator = locator.to_string().parse().unwrap();
            prop_assert_eq!(again.to_string(), locator.to_string());
            prop_assert_eq!(format!("{locator:?}"), locator.id().to_string());
        }
    }

    #[test]
    fn a_damaged_repack_is_refused_or_keeps_every_size(
        tree in tree(short_name(), no_meta()),
        new in mutated(Just(format!("{} 2 3", block_id(BLOCKS[4])))),
    ) {
        let map = BTreeMap::from([(format!("{} 0 3", block_id(BLOCKS[2])), new)]);
        if let Ok(repack) = Repack::parse(&map) {
            let sizes = |tree| -> Vec<_> {
                nodes(tree).values().map(|n| n.as_file().map(|file| file.extents.size())).collect()
            };
            let mut repacked = tree.clone();
            repack.apply(&mut repacked);
            prop_assert_eq!(sizes(&repacked), sizes(&tree));
        }
    }
}

#[test]
fn known_text_has_its_known_hash() {
    let text = ". acbd18db4cc2f85cedef654fccc4a4d8+3 0:3:foo\n";
    assert_eq!(portable_data_hash(text), "1f4b0bc7583c2a7f9102c395f4ffc5e3+45");
    assert_eq!(portable_data_hash(""), "d41d8cd98f00b204e9800998ecf8427e+0");
}

#[test]
fn directories_print_depth_first() {
    let empty = block_id(b"");
    let lines = |dirs: [&str; 3]| dirs.map(|dir| format!("./{dir} {empty} 0:0:f\n")).concat();
    assert_eq!(print(&parse(&lines(["a-b", "a/b", "a"])).unwrap()), lines(["a", "a/b", "a-b"]));
}

#[test]
fn names_that_are_not_text_stay_apart() {
    let tree = parse(&format!(". {} 0:1:\\376 1:2:\\377\n", block_id(b"bcd"))).unwrap();
    assert_eq!(flatten(&tree).into_values().collect::<Vec<_>>(), [&b"b"[..], b"cd"]);
}

#[test]
fn an_error_never_shows_a_signature() {
    let signed = locator(b"a", 1);
    for text in [
        format!(". {signed}+bad 0:1:f\n"),
        format!("{signed} 0:1:f\n"),
        format!(". {signed} 0:1:f {signed}\n"),
        format!(". {signed} 0:2:f\n"),
    ] {
        let error = parse(&text).unwrap_err();
        assert!(!format!("{error} {error:?}").contains("ffffffff"), "{error}");
    }
}
