//! Input past a stated limit is refused, and the mount and the server go on.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use keepfs::manifest::path::{MAX_DEPTH, MAX_MADE_DEPTH};
use keepfs::manifest::{BlockId, Meta};
use rustix::fs::{XattrFlags, setxattr};
use serde_json::json;

use crate::on_both_servers;
use crate::support::data::tree;
use crate::support::files::*;
use crate::support::{Fault, Flavor, Reply, Server, Site, Tree, assert_same_tree, eventually};

on_both_servers!(
    no_path_grows_past_the_deepest,
    sizes_that_cannot_be_stored_are_refused_at_once,
    odd_entries_of_another_client_do_no_harm,
    oversized_requests_cost_the_server_little,
);

fn no_path_grows_past_the_deepest(flavor: Flavor) {
    let deep = "d/".repeat(MAX_MADE_DEPTH - 1);
    let deepest = "e/".repeat(MAX_DEPTH - 1) + "another client's";
    let site = Site::holding(flavor, &tree([(&deep, ""), ("two/levels/", ""), (&deepest, "")]));
    let mount = site.mount();
    fs::remove_file(mount.join(deepest)).unwrap();
    let bottom = mount.join(&deep);
    fs::create_dir(bottom.join("last")).unwrap();
    for refused in [
        fs::create_dir(bottom.join("last/more")),
        write(bottom.join("last/more"), "x"),
        fs::rename(mount.join("two"), bottom.join("two")),
    ] {
        assert_eq!(errno(refused), Some(Errno::NAMETOOLONG));
    }
    write(bottom.join("file"), "x").unwrap();
    write(bottom.join("file"), "replaced").unwrap();
    let stored = site.settled([&mount]);
    assert_eq!(stored[&format!("{deep}file")], b"replaced");
    assert_eq!(text(site.mount().join(deep + "file")), "replaced");
}

fn sizes_that_cannot_be_stored_are_refused_at_once(flavor: Flavor) {
    let site = Site::holding(flavor, &tree([("f", "kept")]));
    let mount = site.mount();
    let file = open(mount.join("f"));
    assert_eq!(errno(file.set_len(1 << 62)), Some(Errno::FBIG));
    assert_eq!(errno(file.write_at(b"x", 1 << 62)), Some(Errno::FBIG));
    close(file).unwrap();
    let value = vec![0; Meta::MAX_XATTR_BYTES / 2];
    let set = |name| setxattr(mount.join("f"), name, &value, XattrFlags::empty());
    assert_eq!((set("user.a"), set("user.b")), (Ok(()), Err(Errno::NOSPC)));
    assert_same_tree(&site.settled([&mount]), &tree([("f", "kept")]));
}

fn odd_entries_of_another_client_do_no_harm(flavor: Flavor) {
    let overlong = "n".repeat(5000);
    let odd = [
        (&*overlong, "a name that no call can pass"),
        ("empty.keepfs-symlink", ""),
        ("nul.keepfs-symlink", "a\0b"),
        ("long.keepfs-symlink", &overlong),
        (".keepfs-symlink", "no name"),
        ("..keepfs-symlink", "the name of a directory"),
        ("f.keepfs-symlink", "the name of a file"),
        ("f", "content"),
    ];
    let site = Site::holding(flavor, &tree(odd));
    let mount = site.mount();
    let listed = names(&mount);
    assert!(listed.contains(&"f".into()) && listed.windows(2).all(|pair| pair[0] != pair[1]));
    for name in listed {
        fs::symlink_metadata(mount.join(&name)).expect(&name);
    }
    append(mount.join("f"), " and more").unwrap();
    let expected = tree(odd).into_iter().chain(tree([("f", "content and more")]));
    assert_same_tree(&site.settled([&mount]), &expected.collect());
}

#[test]
fn a_manifest_that_goes_bad_under_a_mount_fails_only_its_calls() {
    let site = Site::holding(Flavor::Stock, &tree([("f", "old")]));
    let (proxy, mount) = site.proxied_mount(&[]);
    assert_eq!(text(mount.join("f")), "old");
    let damage = Fault::Edit(|reply| reply["manifest_text"] = json!(". nonsense\n"));
    proxy.always(|request| request.path.contains("/collections/"), damage);
    site.put("f", "new");
    assert_eq!(errno(File::options().write(true).open(mount.join("f"))), Some(Errno::IO));
    eventually("the log names the line", || mount.process.log().contains("line 1"));
    proxy.heal();
    append(mount.join("f"), " and more").unwrap();
    assert_same_tree(&site.settled([&mount]), &tree([("f", "new and more")]));
}

fn oversized_requests_cost_the_server_little(flavor: Flavor) {
    let mut site = Site::on(Server::start(flavor), &Tree::new());
    let (client, target) = (site.client.clone(), format!("collections/{}", site.uuid));
    let blocks = format!(" {}", client.put_block(b"a")).repeat(4001);
    let files: String = (0..20_000).map(|n| format!(" 0:4001:{n}")).collect();
    let of_manifest = |text: String| json!({"collection": {"manifest_text": text}}).to_string();
    let bodies = [
        " ".repeat(129 << 20),
        "[".repeat(1 << 20),
        of_manifest(format!(".{blocks}{files}\n")),
        of_manifest(format!(". {} 0:0:{}f\n", BlockId::EMPTY, "d/".repeat(1 << 20))),
    ];
    for body in bodies {
        let request = client.request("PUT", &target).header("content-type", "application/json");
        // The server may hang up before it has read all of a body that is too long.
        if let Ok(reply) = Reply::try_to(request.body(body)) {
            assert!((400..500).contains(&reply.status), "{}", reply.status);
            assert!(reply.body.len() < 10_000 && reply.json()["errors"][0].is_string());
        }
    }
    assert_eq!(client.manifest(&site.uuid), "");
    let peak = site.server().process.memory("VmHWM") >> 20;
    assert!(peak < 512, "the server took {peak} MiB");
}
