//! Real clients, which sign in with Basic.

use std::fs;

use crate::Dav;
use crate::support::{
    Flavor, Run, Server, assert_same_tree, random_bytes, read_tree, scratch, tool,
};

#[test]
fn litmus_passes() {
    let (server, dir) = (Server::start(Flavor::Ours), scratch());
    let url = Dav::new(&server, &server.client().new_collection()).url("");
    let mut litmus = tool("litmus");
    litmus.current_dir(&dir).env("TESTS", "basic copymove props locks http");
    let report = litmus.args([&url, "anyone", &server.token]).succeeds();
    assert_eq!(report.matches(" 0 failed").count(), 5, "{report}");
}

#[test]
fn rclone_copies_a_tree_in_and_out() {
    let (server, dir) = (Server::start(Flavor::Ours), scratch());
    let uuid = server.client().new_collection();
    let names = [
        "plain",
        "empty",
        ".hidden",
        "a b",
        "100%",
        "q?#&=+;",
        "<\"'>",
        "é 日本",
        "back\\slash",
        "a:b",
    ];
    fs::create_dir_all(dir.path().join("in/nothing")).unwrap();
    for (index, name) in names.iter().enumerate() {
        let inner = dir.path().join("in").join(name);
        fs::create_dir(&inner).unwrap();
        let len = [5 << 20, 0].get(index).copied().unwrap_or(index * 1000);
        fs::write(inner.join(name), random_bytes(index as u64, len)).unwrap();
    }
    let password = tool("rclone").args(["obscure", "--", &server.token]).succeeds();
    let rclone = |words: &str| {
        let mut command = tool("rclone");
        command
            .current_dir(&dir)
            .args(["--config=", "--no-check-certificate"])
            .args(words.split(' '));
        command.env("RCLONE_WEBDAV_URL", Dav::new(&server, &uuid).url(""));
        command.env("RCLONE_WEBDAV_USER", "anyone").env("RCLONE_WEBDAV_PASS", password.trim());
        command.succeeds()
    };
    rclone("copy --create-empty-src-dirs in :webdav:");
    rclone("check --download in :webdav:");
    rclone("copy --create-empty-src-dirs :webdav: out");
    let expected = read_tree(dir.path().join("in"));
    assert_same_tree(&server.client().tree(&uuid), &expected);
    assert_same_tree(&read_tree(dir.path().join("out")), &expected);
}
