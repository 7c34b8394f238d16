//! Flags and variables as people type them.

use jiff::Timestamp;

use crate::support::*;
use crate::{Node, count_named, keep};

/// etcd takes any text as a name, so two spellings would be two locks.
#[test]
fn every_spelling_of_a_collection_names_one_lock() {
    let (site, etcd) = (Site::new(Flavor::Ours), Etcd::start(1));
    let node = Node::at(&site.endpoint);
    let service = etcd.urls()[0].replace("http:", "etcd:");
    let lock = format!("lock --token-service {service} --no-wait name --collection");
    let script = format!("{lock} {} -- keepfs {lock} {} -- true", site.uuid, keep(&site, ""));
    let outcome = node.keepfs(&Vec::from_iter(script.split(' '))).outcome();
    assert_eq!(outcome.status.code(), Some(75), "{outcome:?}");
    let mistyped = format!("{lock} results -- true");
    assert!(node.keepfs(&Vec::from_iter(mistyped.split(' '))).fails().contains("uuid"));
}

#[test]
fn an_api_token_can_last_months() {
    let server = Server::start(Flavor::Ours);
    let admin = |words: &[&str]| server.store.command(&[&["admin", "token"], words].concat());
    admin(&["create", "user", "--expires-in", "3 months"]).succeeds();
    let listed = admin(&["list"]).succeeds();
    let expiry = listed.split_whitespace().find_map(|word| word.parse::<Timestamp>().ok());
    let left = expiry.unwrap().duration_since(Timestamp::now());
    assert!((88..=92).contains(&(left.as_hours() / 24)), "{listed}");
    assert!(admin(&["create", "user", "--expires-in", "9000 years"]).fails().contains("too long"));
}

#[test]
fn a_new_collection_takes_its_flags_as_a_mount_does() {
    let site = Site::new(Flavor::Ours);
    let node = Node::at(&site.endpoint);
    node.sh("touch f");
    let home = site.client.get("users/current")["uuid"].as_str().unwrap().to_owned();
    let flags = ["--storage-classes", " default,", "--project", &format!("keep:{home}")];
    node.keepfs(&["cp", "f", "new:name"]).args(flags).succeeds();
    assert_eq!(count_named(&site, "name"), 1);
}

#[test]
fn a_log_filter_hides_no_warning_and_a_bad_one_is_refused() {
    let home = scratch();
    let run = |filter| {
        let script = "keepfs run --local store --out out=new:name --grace 0 -- sh -c 'sleep 60 &'";
        tools::shell(&home, script)
            .env("HOME", home.path())
            .env("KEEPFS_LOG", filter)
            .outcome()
            .stderr
    };
    for filter in ["", "verbose", "keepfs::commit=debug"] {
        assert!(run(filter).contains("WARNING: stopping the processes"), "{filter}");
    }
    assert!(run("keepfs=loud").contains("KEEPFS_LOG is not a valid filter"));
}

#[test]
fn a_command_that_would_not_run_is_refused() {
    let error = keepfs().args(["mount", "--unmount", "dir", "--exec", "true"]).fails();
    assert!(error.contains("cannot be used with"), "{error}");
}

#[test]
fn variables_name_a_store_and_do_not_divert_one_that_a_flag_names() {
    let (postgres, dir) = (Postgres::start(), scratch());
    let blocks = format!("file://{}/blocks", dir.path().display());
    let variables = [("KEEPFS_DATABASE", postgres.new_database()), ("KEEPFS_BLOCKS", blocks)];
    let mut serve = keepfs();
    serve.args(["serve", "--listen=127.0.0.1:0", "--settings=ready"]).current_dir(&dir);
    serve.envs(variables.clone());
    let mut server = Process::spawn("the server", serve);
    server.wait_until_ready(|| dir.path().join("ready").exists());
    assert!(dir.path().join("blocks/keepfs-store").exists());

    let other = Server::start(Flavor::Ours);
    other.store.command(&["admin", "check"]).envs([variables[1].clone()]).succeeds();
    assert!(other.store.command(&["admin", "check"]).envs(variables).fails().contains("drop one"));
}
