//! Batch jobs: copying, running, write-back, the shared cache, and the packages.

#[path = "../support/mod.rs"]
pub mod support;

mod cp;
mod cp_safety;
mod install;
mod node;
mod run;
mod typed;
mod write_back;

use std::path::{Path, PathBuf};
use std::process::Command;

use support::{Endpoint, Site, Tree, random_bytes, scratch};
use tempfile::TempDir;

/// A user's home and working directory on one host.
struct Node {
    dir: TempDir,
    endpoint: Endpoint,
}

impl Node {
    fn at(endpoint: &Endpoint) -> Self {
        Self { dir: scratch(), endpoint: endpoint.clone() }
    }

    fn join(&self, path: &str) -> PathBuf {
        self.dir.path().join(path)
    }

    fn keepfs(&self, words: &[&str]) -> Command {
        let mut command = self.endpoint.keepfs();
        command.env("HOME", self.join("home")).current_dir(&self.dir).args(words);
        command
    }

    #[track_caller]
    fn sh(&self, script: &str) -> String {
        support::sh(&self.dir, script)
    }
}

fn keep(site: &Site, path: &str) -> String {
    format!("keep:{}/{path}", site.uuid)
}

fn count_named(site: &Site, name: &str) -> usize {
    let all = site.client.get("collections");
    all["items"].as_array().unwrap().iter().filter(|item| item["name"] == name).count()
}

/// `count` files of up to `size` bytes in ten directories.
fn many_files(count: usize, size: usize) -> Tree {
    let file = |n: usize| (format!("d{}/f{n}", n % 10), random_bytes(n as u64, size - n % size));
    (0..count).map(file).chain((0..10).map(|n| (format!("d{n}/"), Vec::new()))).collect()
}

fn write_tree(root: &Path, tree: &Tree) {
    std::fs::create_dir_all(root).unwrap();
    for (path, content) in tree {
        match path.strip_suffix('/') {
            Some(dir) => std::fs::create_dir_all(root.join(dir)).unwrap(),
            None => std::fs::write(root.join(path), content).unwrap(),
        }
    }
}

fn is_mounted(dir: &Path) -> bool {
    let table = std::fs::read_to_string("/proc/self/mountinfo").unwrap();
    table.lines().any(|line| Path::new(line.split(' ').nth(4).unwrap()).starts_with(dir))
}
