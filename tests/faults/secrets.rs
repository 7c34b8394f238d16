//! No API token or signature shows, and no name from a collection forges a line of a log.

use std::fs;

use serde_json::json;

use crate::on_both_servers;
use crate::support::data::tree;
use crate::support::files::*;
use crate::support::proxy::Request;
use crate::support::{Fault, Flavor, Mount, Proxy, Run, Server, Site, Store, scratch, sh};

on_both_servers!(nothing_shows_a_token_or_a_signature, a_name_stays_text_in_the_log);

#[track_caller]
fn assert_no_secret(site: &Site, place: &str, text: &str) {
    let token = site.endpoint.token.rsplit('/').next().unwrap();
    let is_signed = |rest: &str| rest.bytes().take_while(u8::is_ascii_hexdigit).count() == 40;
    let has_signature =
        |line: &str| ["+A", "%2BA"].iter().any(|hint| line.split(hint).skip(1).any(is_signed));
    let leak = text.lines().find(|line| line.contains(token) || has_signature(line));
    assert_eq!(leak, None, "in {place}");
}

fn nothing_shows_a_token_or_a_signature(flavor: Flavor) {
    let server = Server::with(&Store::default(), flavor, |it| it.env("KEEPFS_LOG", "trace"));
    let mut site = Site::on(server, &tree([("f", "content")]));
    site.put("unread", "more content");
    let (proxy, files) = (Proxy::start(&site.endpoint), scratch());
    let mut command = proxy.keepfs();
    command
        .env("KEEPFS_LOG", "trace")
        .env("XDG_STATE_HOME", files.path())
        .env("XDG_CACHE_HOME", files.path());
    command.args([
        "mount",
        "--read-write",
        "--write-back",
        "--retries",
        "1",
        "--collection",
        &site.uuid,
    ]);
    let mut mount = Mount::run(command);
    assert_eq!(text(mount.join("f")), "content");
    for fault in [Fault::Corrupt, Fault::DropRequest, Fault::Status(403)] {
        proxy.always(Request::is_block_read, fault);
        fs::read(mount.join("unread")).unwrap_err();
    }
    proxy.cut_events();
    proxy.always(Request::is_update, Fault::DropRequest);
    // The journal keeps this edit, with the signed locator of the rest of the file.
    write_and_close(open(mount.join("f")), "C").unwrap();
    let failed_sync = mount.command("sync").fails();

    let process = |pid| fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap();
    let forged = format!("{}+1+A{}@7fffffff", "0".repeat(32), "1".repeat(40));
    let mut shown = vec![
        ("the error of sync", failed_sync),
        ("status", mount.command("status").outcome().stdout),
        ("the status file", text(mount.join(".keepfs#status"))),
        ("the mount's arguments", process(mount.process.pid())),
        ("the server's arguments", process(site.server().process.pid())),
        ("the mount table", text("/proc/self/mountinfo")),
        ("Keep's refusal", site.client.get_block(&forged).text()),
        ("the API's refusal", {
            let manifest = format!(". {forged} 0:1:f\n");
            site.client
                .replace_files(&site.uuid, json!({"/g": "manifest_text/f"}), &manifest)
                .text()
        }),
    ];
    mount.process.terminate();
    shown.push(("the mount's log", mount.process.log()));
    shown.push(("the server's log", site.server().process.log()));
    shown.iter().for_each(|(place, text)| assert_no_secret(&site, place, text));

    // The journal, the cache, the store and the settings file are each closed to others.
    let open_to_others = "find . -mindepth 1 ! -perm /077 -prune -o -type f -print";
    assert_eq!(sh(&files, "find . -type f -path '*journal*' | wc -l"), "1\n");
    assert_eq!(sh(&files, open_to_others), "");
    assert_eq!(sh(site.server().settings_file().parent().unwrap(), open_to_others), "");
}

fn a_name_stays_text_in_the_log(flavor: Flavor) {
    let name = "x\nFORGED \x1b[2J\r'; DROP TABLE files; --";
    let site = Site::new(flavor);
    let (proxy, mount) = site.proxied_mount(&["--retries", "0"]);
    let file = open(mount.join(name));
    site.put(name, "theirs");
    write_and_close(file, "mine").unwrap();
    assert_eq!(versions(&site.settled([&mount]), name), ["mine", "theirs"]);
    proxy.always(Request::is_update, Fault::Status(422));
    write(mount.join(name), "refused").unwrap_err();
    for shown in [mount.process.log(), mount.command("status").outcome().stdout] {
        assert!(shown.contains("FORGED"), "{shown}");
        assert!(!shown.contains("\nFORGED") && !shown.contains(['\x1b', '\r']), "{shown:?}");
    }
}
