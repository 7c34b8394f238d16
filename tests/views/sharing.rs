//! What one user sees of another's projects.

use std::fs;

use serde_json::json;

use crate::support::files::*;
use crate::support::{Endpoint, Flavor, Mount, Run, Server};
use crate::support::{assert_same_tree, eventually, read_tree, tool};
use crate::{add_collection, add_project, on_both_servers};

on_both_servers!(shared_lists_what_arv_mount_lists, writing_without_permission_gives_eacces);

/// The first user's project `lab`, with the collection `data`, and a second user.
struct Sharing {
    server: Server,
    guest: Endpoint,
    lab: String,
    data: String,
}

fn uuid_of(user: &Endpoint) -> String {
    user.client().get("users/current")["uuid"].as_str().unwrap().to_owned()
}

impl Sharing {
    fn new(flavor: Flavor) -> Self {
        let server = Server::start(flavor);
        server.store.command(&["admin", "user", "add", "guest"]).succeeds();
        let token = server.store.command(&["admin", "token", "create", "guest"]).succeeds();
        let lab = add_project(&server.client(), &uuid_of(&server), "lab");
        let data = add_collection(&server.client(), &lab, "data");
        Self { guest: server.with_token(token.trim()), server, lab, data }
    }

    fn grant(&self, level: &str, project: &str) {
        let (tail, head) = (uuid_of(&self.guest), project);
        let link = json!({"link_class": "permission", "name": level, "tail_uuid": tail, "head_uuid": head});
        self.server.client().create("link", link);
    }
}

fn shared_lists_what_arv_mount_lists(flavor: Flavor) {
    let sharing = Sharing::new(flavor);
    let client = sharing.server.client();
    let private = add_project(&client, &uuid_of(&sharing.server), "private");
    let inner = add_project(&client, &private, "inner");
    add_collection(&client, &inner, "notes");
    sharing.grant("can_read", &inner);
    let mount = Mount::start(&sharing.guest, &["--shared", "--refresh-time=0.5"]);
    assert_eq!(names(&mount), ["inner"]);

    sharing.grant("can_write", &sharing.lab);
    eventually("the second project shows", || names(&mount).len() == 2);
    assert!(mount.join("user/lab").is_dir());
    let ours = read_tree(&mount);
    assert!(ours.keys().any(|path| path.ends_with("lab/data/file")), "{ours:?}");
    let mut peer = tool("arv-mount");
    peer.envs(sharing.guest.env()).arg("--shared");
    assert_same_tree(&ours, &read_tree(Mount::run(peer)));
}

fn writing_without_permission_gives_eacces(flavor: Flavor) {
    let sharing = Sharing::new(flavor);
    sharing.grant("can_read", &sharing.lab);
    let before = sharing.server.client().portable_data_hash(&sharing.data);
    let mount = Mount::start(&sharing.guest, &["--read-write", "--project", &sharing.lab]);
    for (call, result) in [
        ("create", write(mount.join("data/new"), "text")),
        ("append", append(mount.join("data/file"), "text")),
        ("unlink", fs::remove_file(mount.join("data/file"))),
        ("rename", fs::rename(mount.join("data/file"), mount.join("data/moved"))),
        ("mkdir", fs::create_dir(mount.join("data/dir"))),
        ("mkdir in the project", fs::create_dir(mount.join("new"))),
        ("rename in the project", fs::rename(mount.join("data"), mount.join("moved"))),
    ] {
        assert_eq!(errno(result), Some(Errno::ACCESS), "{call}");
    }
    assert_eq!(sharing.server.client().portable_data_hash(&sharing.data), before);
    eventually("the mount shows what is stored", || {
        names(mount.join("data")) == ["file"] && text(mount.join("data/file")) == "data"
    });
}
