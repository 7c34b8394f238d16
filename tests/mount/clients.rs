//! Arvados's own Python clients against `keepfs serve`, beside our mount.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::json;

use crate::on_both_servers;
use crate::support::data::tree;
use crate::support::files::*;
use crate::support::{Flavor, Mount, Run, Server, Site, Tree};
use crate::support::{assert_same_tree, random_bytes, read_tree, scratch, tool};

on_both_servers!(
    we_read_what_arv_put_stores,
    they_read_what_we_store,
    we_read_what_arv_mount_stores,
    a_large_file_gets_the_same_hash_both_ways,
);

fn client(site: &Site, home: &Path, program: &str) -> Command {
    let mut command = tool(program);
    command.envs(site.endpoint.env()).env("HOME", home);
    command
}

fn arv_mount(site: &Site, flags: &[&str]) -> Mount {
    let mut command = tool("arv-mount");
    command.envs(site.endpoint.env()).args(flags);
    Mount::run(command)
}

/// Returns the new collection's uuid.
fn arv_put(site: &Site, path: &Path) -> String {
    let home = scratch();
    client(site, home.path(), "arv-put").arg("--no-progress").arg(path).succeeds().trim().into()
}

fn sample() -> Tree {
    let mut files = tree([
        ("empty", ""),
        ("a b:c\\d é", "an odd name"),
        ("dir/", ""),
        ("dir/sub dir/", ""),
        ("dir/sub dir/f", "nested"),
    ]);
    files.insert("dir/random".into(), random_bytes(1, 3_000_000));
    files
}

fn fill(root: &Path, files: &Tree) {
    for (path, content) in files {
        match path.ends_with('/') {
            true => fs::create_dir(root.join(path)).unwrap(),
            false => write(root.join(path), content).unwrap(),
        }
    }
}

fn we_read_what_arv_put_stores(flavor: Flavor) {
    let (site, source) = (Site::new(flavor), scratch());
    fill(source.path(), &sample());
    let uuid = arv_put(&site, &source.path().join(""));
    assert_same_tree(&read_tree(Mount::collection(&site.endpoint, &uuid)), &sample());
}

fn they_read_what_we_store(flavor: Flavor) {
    let (site, home, target) = (Site::new(flavor), scratch(), scratch());
    let mut mount = site.mount();
    fill(mount.path(), &sample());
    mount.unmount();

    let mut get = client(&site, home.path(), "arv-get");
    get.args(["--no-progress", &format!("{}/", site.uuid)]).arg(target.path().join("")).succeeds();
    assert_same_tree(&read_tree(&target), &sample());

    let listing = client(&site, home.path(), "arv-ls").arg(&site.uuid).succeeds();
    let mut listed: Vec<_> = listing.lines().map(|line| line.trim_start_matches("./")).collect();
    listed.sort();
    assert_eq!(listed, sample().keys().filter(|path| !path.ends_with('/')).collect::<Vec<_>>());

    assert_same_tree(&read_tree(arv_mount(&site, &["--collection", &site.uuid])), &sample());
}

fn we_read_what_arv_mount_stores(flavor: Flavor) {
    let site = Site::new(flavor);
    let theirs = arv_mount(&site, &["--read-write", "--collection", &site.uuid]);
    fill(theirs.path(), &sample());
    assert_same_tree(&read_tree(site.mount()), &sample());
}

fn a_large_file_gets_the_same_hash_both_ways(flavor: Flavor) {
    let (site, source) = (Site::new(flavor), scratch());
    let content = random_bytes(1, 200 << 20);
    write(source.path().join("large"), &content).unwrap();
    let theirs = arv_put(&site, &source.path().join("large"));
    let mut mount = site.mount();
    write(mount.join("large"), &content).unwrap();
    mount.unmount();
    assert_eq!(site.client.portable_data_hash(&site.uuid), site.client.portable_data_hash(&theirs));
}

#[test]
fn every_view_lists_what_arv_mount_lists() {
    let site = Site::on(Server::start(Flavor::Stock), &Tree::new());
    let api = &site.client;
    let project = api.create("group", json!({"name": "lab", "group_class": "project"}));
    api.create("group", json!({"name": "inner", "group_class": "project", "owner_uuid": project}));
    let manifest = api.store(&tree([("d/f", "content"), ("e/", "")]));
    let data = json!({"name": "data", "owner_uuid": project, "manifest_text": manifest});
    let data = api.create("collection", data);
    api.create("collection", json!({"name": "at home", "manifest_text": manifest}));
    api.create("collection", json!({"name": "lab", "manifest_text": manifest}));
    api.create("link", json!({"link_class": "tag", "name": "good", "head_uuid": data}));
    let hash = api.portable_data_hash(&data);

    let custom =
        ["--mount-home", "h", "--mount-by-tag", "t", "--mount-by-pdh", "p", "--mount-tmp", "s"];
    let views: [(&[&str], &[String]); 9] = [
        (&[], &[format!("by_id/{data}"), format!("by_id/{project}")]),
        (&["--home"], &[]),
        (&["--shared"], &[]),
        (&["--by-tag"], &[]),
        (&["--by-id"], &[data.clone(), format!("by_id/{hash}")]),
        (&["--by-pdh"], &[hash.clone(), data.clone()]),
        (&["--project", &project], &[]),
        (&["--home", "--filters", r#"[["collections.name", "=", "data"]]"#], &[]),
        (&[&custom[..], &["--read-write"]].concat(), &[format!("p/{hash}")]),
    ];
    for (flags, lookups) in views {
        let list = |mount: Mount| {
            let found: Vec<_> = lookups.iter().map(|path| mount.join(path).exists()).collect();
            let mut tree = read_tree(&mount);
            // Each explains itself in its own words.
            tree.iter_mut()
                .filter(|(path, _)| path.ends_with("README"))
                .for_each(|(_, c)| c.clear());
            (found, tree)
        };
        let (ours, theirs) =
            (list(Mount::start(&site.endpoint, flags)), list(arv_mount(&site, flags)));
        println!("with {flags:?}");
        assert_eq!(ours.0, theirs.0);
        assert_same_tree(&ours.1, &theirs.1);
    }
}
