//! `replace_files` against a plain model, and its extensions.

use std::collections::{BTreeMap, HashMap};

use keepfs::manifest::{Dir, Node, Precondition, Update, UpdateError, path};
use proptest::collection::{btree_map, btree_set, vec};
use proptest::prelude::*;

use crate::strategies::{self, *};
use crate::support::Tree;

const HASH: &str = "0123456789abcdef0123456789abcdef+1";

#[derive(Clone, Debug)]
struct Case {
    current: Dir,
    supplied: Dir,
    other: Dir,
    update: Update,
}

impl Case {
    fn apply_to(&self, tree: &mut Dir) -> Result<Vec<usize>, UpdateError> {
        let used = self.update.replace_files.values().any(|s| s.starts_with("manifest_text"));
        let collections = HashMap::from([(HASH.to_owned(), self.other.clone())]);
        self.update.apply(tree, used.then_some(&self.supplied), &collections)
    }
}

fn target() -> impl Strategy<Value = String> + Clone {
    prop_oneof![1 => Just("/".to_owned()), 20 => strategies::path(short_name()).prop_map(|p| format!("/{p}"))]
}

/// Mostly a path that exists, as few updates would succeed otherwise.
fn source(kind: &'static str, tree: &Dir) -> impl Strategy<Value = String> + use<> {
    let existing = proptest::sample::select(nodes(tree).into_keys().collect::<Vec<_>>());
    prop_oneof![9 => existing, 1 => strategies::path(short_name())]
        .prop_map(move |path| format!("{kind}/{path}"))
}

fn plain_case() -> impl Strategy<Value = Case> {
    let tree = || tree(short_name(), no_meta());
    (tree(), tree(), tree()).prop_flat_map(|(current, supplied, other)| {
        let source = prop_oneof![
            Just(String::new()),
            source("current", &current),
            source("manifest_text", &supplied),
            source(HASH, &other),
        ];
        btree_map(target(), source, 1..4).prop_map(move |replace_files| Case {
            current: current.clone(),
            supplied: supplied.clone(),
            other: other.clone(),
            update: Update { replace_files, ..Update::default() },
        })
    })
}

fn extended_case() -> impl Strategy<Value = Case> {
    let groups = vec(btree_map(target(), 0..5u8, 1..3), 0..3);
    let attributes = btree_map(target(), any_meta(), 0..2);
    (plain_case(), groups, btree_set(target(), 0..2), attributes, any::<bool>()).prop_map(
        |(mut case, mut groups, make_directories, attributes, guard_targets)| {
            if guard_targets {
                let targets = case.update.replace_files.keys().cloned();
                groups.extend(targets.zip([0, 4, 1]).map(|entry| BTreeMap::from([entry])));
            }
            let condition = |(target, kind): (String, u8)| {
                let condition = match kind {
                    0 => Precondition::Absent,
                    1 => Precondition::Directory,
                    2 => Precondition::EmptyDirectory,
                    3 => Precondition::unchanged(case.other.get(&target[1..]).as_ref()),
                    _ => Precondition::unchanged(case.current.get(&target[1..]).as_ref()),
                };
                (target, condition)
            };
            let groups = groups.into_iter().map(|group| group.into_iter().map(condition).collect());
            let preconditions = groups.collect();
            case.update = Update { preconditions, make_directories, attributes, ..case.update };
            case
        },
    )
}

/// The entries at and beneath `path`, by what follows it: `""` is a file there, `"/"` a directory.
fn subtree(tree: &Tree, path: &str) -> Tree {
    let whole = tree.iter().map(|(key, content)| (format!("/{key}"), content.clone()));
    let prefix = format!("/{path}");
    let prefix = prefix.trim_end_matches('/');
    let rest = |(key, content): (String, _)| {
        let rest = key.strip_prefix(prefix).filter(|r| r.is_empty() || r.starts_with('/'))?;
        Some((rest.to_owned(), content))
    };
    whole.chain([("/".to_owned(), Vec::new())]).filter_map(rest).collect()
}

/// What Arvados's documentation says of `replace_files`, on flat maps. `None` is a refusal.
fn model(case: &Case) -> Option<Tree> {
    let entries = &case.update.replace_files;
    let inside = |inner: &str, outer: &str| {
        inner != outer && inner.starts_with(&format!("{}/", outer.trim_end_matches('/')))
    };
    for (outer, source) in entries {
        if !source.is_empty() && entries.keys().any(|inner| inside(inner, outer)) {
            return None;
        }
    }
    let before = if entries.contains_key("/") { Tree::new() } else { flatten(&case.current) };
    let parents = |path: &str| -> Vec<String> {
        path.match_indices('/').map(|(at, _)| path[..at].to_owned()).collect()
    };
    let mut after = before.clone();
    for (target, source) in entries {
        let path = &target[1..];
        if source.is_empty() && parents(path).iter().any(|parent| before.contains_key(parent)) {
            return None;
        }
        after.retain(|key, _| key != path && !key.starts_with(&format!("{path}/")));
    }
    for (target, source) in entries {
        let found = match source.split_once('/') {
            None => continue,
            Some(("current", path)) => subtree(&before, path),
            Some(("manifest_text", path)) => subtree(&flatten(&case.supplied), path),
            Some((_, path)) => subtree(&flatten(&case.other), path),
        };
        let path = &target[1..];
        let file_onto_root = path.is_empty() && found.contains_key("");
        if found.is_empty() || file_onto_root || parents(path).iter().any(|p| after.contains_key(p))
        {
            return None;
        }
        after.extend(parents(path).into_iter().map(|parent| (parent + "/", Vec::new())));
        for (rest, content) in found {
            after.insert(format!("{path}{rest}").trim_start_matches('/').to_owned(), content);
        }
    }
    after.remove("");
    Some(after)
}

/// What a catalog loads for an update: its footprint, and whatever lies on the way there.
fn load_footprint(case: &Case) -> Option<Dir> {
    let footprint = case.update.footprint().ok()?;
    let mut part = Dir::default();
    for (at, node) in nodes(&case.current) {
        let mut wanted = footprint.subtrees.iter().chain(&footprint.nodes);
        if wanted.any(|wanted| path::beneath(wanted, &at).is_some())
            || footprint.subtrees.iter().any(|top| path::beneath(&at, top).is_some())
        {
            match node {
                Node::Dir(dir) => part.make_dir(&at).unwrap().meta = dir.meta.clone(),
                file => part.insert(&at, file).unwrap(),
            }
        }
    }
    Some(part)
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn replace_files_agrees_with_the_model(case in plain_case()) {
        let mut tree = case.current.clone();
        let result = case.apply_to(&mut tree);
        prop_assert_eq!(result.is_ok().then(|| flatten(&tree)), model(&case), "{:?}", result);
    }

    #[test]
    fn a_failed_update_changes_nothing(case in extended_case()) {
        let mut tree = case.current.clone();
        let result = case.apply_to(&mut tree);
        prop_assert!(result.is_ok() || tree == case.current);
    }

    #[test]
    fn the_footprint_is_all_that_an_update_needs(case in extended_case()) {
        let mut whole = case.current.clone();
        let expected = case.apply_to(&mut whole);
        let Some(loaded) = load_footprint(&case) else {
            prop_assert!(expected.is_err());
            return Ok(());
        };
        let mut part = loaded.clone();
        prop_assert_eq!(case.apply_to(&mut part), expected);
        // As a catalog does, write back only the rows that differ.
        let row = |node: &Node| (node.as_file().map(|f| f.extents.clone()), node.meta().clone());
        let rows = |tree| -> BTreeMap<_, _> {
            nodes(tree).iter().map(|(path, node)| (path.clone(), row(node))).collect()
        };
        let (mut stored, loaded) = (rows(&case.current), rows(&loaded));
        stored.retain(|path, _| !loaded.contains_key(path));
        stored.extend(rows(&part));
        prop_assert_eq!(stored, rows(&whole));
    }

    #[test]
    fn a_refused_group_is_as_if_it_had_not_been_sent(case in extended_case()) {
        let mut tree = case.current.clone();
        let Ok(refused) = case.apply_to(&mut tree) else { return Ok(()) };
        let mut rest = case.clone();
        for (index, group) in std::mem::take(&mut rest.update.preconditions).iter().enumerate() {
            let holds = group.iter().all(|(at, wanted)| wanted.holds(&case.current, &at[1..]));
            prop_assert_eq!(holds, !refused.contains(&index));
            for target in group.keys().filter(|_| !holds) {
                rest.update.replace_files.remove(target);
                rest.update.make_directories.remove(target);
                rest.update.attributes.remove(target);
            }
        }
        let mut expected = case.current.clone();
        rest.apply_to(&mut expected).unwrap();
        prop_assert_eq!(tree, expected);
    }

    #[test]
    fn unchanged_holds_exactly_while_the_extents_are_the_same(
        old in tree(short_name(), no_meta()),
        edits in edits(short_name(), no_meta()),
        at in strategies::path(short_name()),
    ) {
        let new = edited(&old, &edits);
        let holds = Precondition::unchanged(old.get(&at).as_ref()).holds(&new, &at);
        prop_assert_eq!(holds, new.find(&at) == Ok(old.get(&at)));
    }

    #[test]
    fn making_a_directory_never_empties_one(old in tree(short_name(), no_meta()), at in target()) {
        let update = Update { make_directories: [at.clone()].into(), ..Update::default() };
        let mut new = old.clone();
        let made = update.apply(&mut new, None, &HashMap::new()).is_ok();
        prop_assert_eq!(made, new.dir(&at[1..]).is_some());
        let new = flatten(&new);
        prop_assert!(flatten(&old).iter().all(|(path, content)| new.get(path) == Some(content)));
    }

    #[test]
    fn a_damaged_request_is_refused_or_leaves_a_sound_tree(
        mut case in plain_case(),
        target in mutated(target()),
        source in mutated(Just("current/a/b".to_owned())),
        damage_target in any::<bool>(),
    ) {
        let (sound_target, sound_source) = case.update.replace_files.pop_first().unwrap();
        let entry = if damage_target { (target, sound_source) } else { (sound_target, source) };
        case.update.replace_files.extend([entry]);
        let mut tree = case.current.clone();
        prop_assert!(case.apply_to(&mut tree).is_err() || case.update.footprint().is_ok());
        prop_assert_eq!(keepfs::manifest::parse(&keepfs::manifest::print(&tree)).unwrap(), tree);
    }
}
