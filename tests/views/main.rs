//! arv-mount's interface: its views, its flags, and the way crunch-run drives it.

mod by_id;
mod command;
mod crunch_run;
mod errors;
mod projects;
mod real_clusters;
mod sharing;
#[path = "../support/mod.rs"]
pub mod support;

use std::os::unix::process::CommandExt;
use std::process::Command;

use serde_json::{Value, json};
use support::data::tree;
use support::proxy::{Request, Service};
use support::{Client, Endpoint, Flavor, Mount, Proxy, Site, eventually};

/// A server with an empty project.
pub struct Project {
    pub site: Site,
    pub uuid: String,
}

impl Project {
    pub fn new(flavor: Flavor) -> Self {
        let site = Site::new(flavor);
        let me = site.client.get("users/current")["uuid"].as_str().unwrap().to_owned();
        Self { uuid: add_project(&site.client, &me, &site.uuid), site }
    }

    pub fn client(&self) -> &Client {
        &self.site.client
    }

    /// A collection whose one file, `file`, holds the collection's name.
    pub fn add_collection(&self, name: &str) -> String {
        add_collection(self.client(), &self.uuid, name)
    }

    pub fn add_project(&self, name: &str) -> String {
        add_project(self.client(), &self.uuid, name)
    }

    pub fn mount(&self, flags: &[&str]) -> Mount {
        self.mount_through(&self.site.endpoint, flags)
    }

    pub fn mount_through(&self, endpoint: &Endpoint, flags: &[&str]) -> Mount {
        Mount::start(endpoint, &[&["--read-write", "--project", &self.uuid], flags].concat())
    }

    /// A mount that only events can keep fresh.
    pub fn listening_mount(&self) -> (Proxy, Mount) {
        let proxy = Proxy::start(&self.site.endpoint);
        let mount = self.mount_through(&proxy, &["--refresh-time", "3600"]);
        assert!(support::files::names(&mount).iter().all(|name| name != "signal"));
        let signal = self.add_collection("signal");
        eventually("events flow", || support::files::names(&mount).contains(&"signal".into()));
        trash(self.client(), &signal);
        eventually("the signal is gone", || {
            !support::files::names(&mount).contains(&"signal".into())
        });
        (proxy, mount)
    }
}

pub fn add_project(client: &Client, owner: &str, name: &str) -> String {
    client.create("group", json!({"owner_uuid": owner, "name": name, "group_class": "project"}))
}

pub fn add_collection(client: &Client, owner: &str, name: &str) -> String {
    let manifest = client.store(&tree([("file", name)]));
    client
        .create("collection", json!({"owner_uuid": owner, "name": name, "manifest_text": manifest}))
}

pub fn add_tag(client: &Client, tag: &str, collection: &str) -> String {
    client.create("link", json!({"link_class": "tag", "name": tag, "head_uuid": collection}))
}

pub fn update(client: &Client, collection: &str, attributes: Value) {
    client
        .call("PUT", &format!("collections/{collection}"), &json!({"collection": attributes}))
        .ok();
}

pub fn trash(client: &Client, collection: &str) {
    client.call("POST", &format!("collections/{collection}/trash"), &json!({})).ok();
}

pub fn is_for_api(request: &Request) -> bool {
    request.service == Service::Api
}

/// keepfs, called by that name.
pub fn arv_mount(endpoint: &Endpoint) -> Command {
    let mut command = endpoint.keepfs();
    command.arg0("/usr/local/bin/arv-mount");
    command
}
