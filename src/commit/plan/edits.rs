//! The net effect of several changes on a tree, in a form that one `replace_files` can express.

use std::collections::BTreeMap;
use std::ops::Bound;

use crate::manifest::{self, Dir, Extents, File, Meta, Node, Update, path};

#[derive(Clone, Debug)]
pub(in crate::commit) enum Edit {
    Put(Extents),
    /// What this path held before the update.
    Move(String),
    Delete,
    MakeDir,
}

pub(in crate::commit) struct Edits {
    pub before: Dir,
    pub after: Dir,
    pub by_path: BTreeMap<String, Edit>,
    attributes: BTreeMap<String, Meta>,
}

/// The range of the paths that lie strictly beneath `dir`.
pub(in crate::commit) fn beneath(dir: &str) -> (Bound<String>, Bound<String>) {
    // '0' is the character after '/'.
    match dir {
        "" => (Bound::Excluded(String::new()), Bound::Unbounded),
        _ => (Bound::Included(format!("{dir}/")), Bound::Excluded(format!("{dir}0"))),
    }
}

impl Edits {
    pub fn new(look: Dir) -> Self {
        Self {
            after: look.clone(),
            before: look,
            by_path: BTreeMap::new(),
            attributes: BTreeMap::new(),
        }
    }

    /// The caller has checked that no parent of `path` is a file.
    fn place(&mut self, path: &str, node: Node, edit: Edit) {
        if self.after.get(path).is_none() {
            self.touch_parent(path);
        }
        self.after.insert(path, node).expect("the planner checked the parents");
        self.by_path.insert(path.to_owned(), edit);
    }

    fn touch_parent(&mut self, path: &str) {
        let (parent, now) = (path::split(path).0, Meta::modified_at(manifest::now_nanos()));
        self.after.set_meta(parent, &now);
        if let Some(earlier) = self.attributes.get_mut(parent) {
            earlier.apply(&now);
        }
    }

    pub fn put(&mut self, path: &str, file: File) {
        self.attributes.insert(path.to_owned(), file.meta.clone());
        let edit = Edit::Put(file.extents.clone());
        self.place(path, Node::File(file), edit);
    }

    pub fn make_dir(&mut self, path: &str, meta: &Meta) {
        self.place(path, Dir::default().into(), Edit::MakeDir);
        self.set_meta(path, meta);
    }

    pub fn set_meta(&mut self, path: &str, patch: &Meta) {
        self.after.set_meta(path, patch);
        self.attributes.entry(path.to_owned()).or_default().apply(patch);
    }

    /// Takes a node out, with the edit and attributes that would put it somewhere else.
    pub fn take(&mut self, path: &str) -> Option<Taken> {
        let node = self.after.remove(path)?;
        self.touch_parent(path);
        self.by_path.extract_if(beneath(path), |_, _| true).for_each(drop);
        let edit = match self.before.get(path) {
            Some(_) => self.by_path.insert(path.to_owned(), Edit::Delete),
            None => self.by_path.remove(path),
        };
        let edit = edit.unwrap_or_else(|| Edit::Move(path.to_owned()));
        Some(Taken { node, edit, attributes: self.attributes.remove(path) })
    }

    pub fn give(&mut self, path: &str, taken: Taken) {
        match taken.attributes {
            Some(attributes) => self.attributes.insert(path.to_owned(), attributes),
            None => self.attributes.remove(path),
        };
        self.place(path, taken.node, taken.edit);
    }

    /// Whether what `path` held before is replaced or deleted, and not moved elsewhere.
    pub fn destroys(&self, path: &str) -> bool {
        self.by_path.contains_key(path)
            && self.before.get(path).is_some()
            && !self.by_path.values().any(|edit| matches!(edit, Edit::Move(from) if from == path))
    }

    /// The update without preconditions, and the files that it takes from `manifest_text`.
    pub fn to_update(&self) -> (Update, Dir) {
        let (mut update, mut supplied) = (Update::default(), Dir::default());
        for (path, edit) in &self.by_path {
            let target = path::absolute(path);
            let source = match edit {
                Edit::Put(extents) => {
                    let name = supplied.len().to_string();
                    supplied
                        .insert(&name, extents.clone().into())
                        .expect("the root is a directory");
                    format!("manifest_text/{name}")
                }
                Edit::Move(from) => format!("current/{from}"),
                Edit::Delete => String::new(),
                Edit::MakeDir => {
                    update.make_directories.insert(target);
                    continue;
                }
            };
            update.replace_files.insert(target, source);
        }
        let attributes = self.attributes.iter().filter(|(_, meta)| **meta != Meta::default());
        update.attributes =
            attributes.map(|(path, meta)| (path::absolute(path), meta.clone())).collect();
        (update, supplied)
    }
}

pub(in crate::commit) struct Taken {
    node: Node,
    edit: Edit,
    attributes: Option<Meta>,
}
