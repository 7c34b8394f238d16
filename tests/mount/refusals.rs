//! A mount that cannot start says why, once, and leaves nothing mounted.

use std::process::Command;

use serde_json::json;

use crate::on_both_servers;
use crate::support::data::tree;
use crate::support::files::write;
use crate::support::mount::MountPoint;
use crate::support::{Endpoint, Fault, Flavor, Mount, Proxy, Run, Site};
use crate::support::{free_port, keepfs, read_tree, scratch, tool};

on_both_servers!(a_wrong_token, an_unknown_collection);

#[track_caller]
fn assert_refused(mut command: Command, id: &str, causes: &[&str]) {
    let (point, home) = (MountPoint::default(), scratch());
    command.env("HOME", home.path()).args(["mount", "--read-write", "--collection", id]);
    let message = command.arg(point.path()).fails();
    assert!(!point.is_mounted());
    assert_eq!(message.lines().count(), 1, "{message}");
    for cause in causes {
        assert!(
            message.to_lowercase().contains(&cause.to_lowercase()),
            "no {cause:?} in {message}"
        );
    }
}

const UNKNOWN: &str = "zzzzz-4zz18-000000000000000";

fn a_wrong_token(flavor: Flavor) {
    let site = Site::new(flavor);
    assert_refused(site.endpoint.with_token("mistyped").keepfs(), &site.uuid, &["token"]);
}

fn an_unknown_collection(flavor: Flavor) {
    let site = Site::new(flavor);
    for id in [&(site.uuid[..5].to_owned() + &UNKNOWN[5..]), "0123456789abcdef0123456789abcdef+1"] {
        assert_refused(site.endpoint.keepfs(), id, &[id, "does not exist"]);
    }
}

#[test]
fn an_unreachable_host() {
    let nowhere = Endpoint { host: format!("127.0.0.1:{}", free_port()), token: "any".into() };
    assert_refused(nowhere.keepfs(), UNKNOWN, &[&nowhere.host, "refused"]);
}

#[test]
fn an_untrusted_certificate() {
    let site = Site::new(Flavor::Ours);
    let mut command = site.endpoint.keepfs();
    command.env_remove("ARVADOS_API_HOST_INSECURE");
    assert_refused(command, &site.uuid, &["certificate"]);
}

#[test]
fn no_credentials() {
    assert_refused(keepfs(), UNKNOWN, &["ARVADOS_API_HOST", "--local"]);
}

/// keepfs with no privileges, in a mount namespace that `script` has changed.
fn in_namespace(site: &Site, script: &str) -> Command {
    let script =
        format!("{script}; exec setpriv --bounding-set=-all --inh-caps=-all keepfs \"$@\"");
    let mut command = tool("unshare");
    command.envs(site.endpoint.env()).args([
        "--map-root-user",
        "--mount",
        "sh",
        "-ec",
        &script,
        "sh",
    ]);
    command
}

#[test]
fn no_fuse_device() {
    let site = Site::new(Flavor::Ours);
    let command = in_namespace(&site, "mount -t tmpfs none /dev; touch /dev/null");
    assert_refused(command, &site.uuid, &["/dev/fuse"]);
}

#[test]
fn no_fusermount() {
    let site = Site::new(Flavor::Ours);
    let command = in_namespace(&site, "mount --bind /dev/null \"$(command -v fusermount3)\"");
    assert_refused(command, &site.uuid, &["fusermount3"]);
}

/// Arvados stores such a manifest. Our server does not, so the proxy supplies it.
#[test]
fn a_malformed_manifest() {
    let site = Site::new(Flavor::Stock);
    let proxy = Proxy::start(&site.endpoint);
    let damage = Fault::Edit(|reply| {
        let empty = "d41d8cd98f00b204e9800998ecf8427e+0";
        reply["manifest_text"] = json!(format!(". {empty} 0:0:f\n./d {empty} 0:9:long\n"));
    });
    proxy.always(|request| request.path.starts_with("/arvados/v1/collections/"), damage);
    assert_refused(proxy.keepfs(), &site.uuid, &["manifest", "line 2", "past the end"]);
}

#[test]
fn a_cluster_older_than_3_0_is_only_read() {
    let files = tree([("f", "x")]);
    let site = Site::holding(Flavor::Stock, &files);
    let proxy = Proxy::start(&site.endpoint);
    let older = Fault::Edit(|discovery| discovery["revision"] = json!("20231117"));
    proxy.always(|request| request.path.starts_with("/discovery/"), older);
    assert_refused(proxy.keepfs(), &site.uuid, &["3.0"]);
    let mount = Mount::start(&proxy, &["--collection", &site.uuid]);
    assert!(write(mount.join("g"), "y").is_err());
    assert_eq!(read_tree(&mount), files);
}
