//! Collections by id and by tag, and the top of a mount.

use std::fs;
use std::os::unix::fs::MetadataExt;

use serde_json::json;

use crate::support::data::tree;
use crate::support::files::*;
use crate::support::proxy::Request;
use crate::support::site::DEAF;
use crate::support::{Flavor, Mount, Proxy, Site, Tree, eventually, in_parallel, sh, sized};
use crate::{Project, add_tag, is_for_api, on_both_servers, trash};

on_both_servers!(
    by_id_finds_collections_and_projects,
    stat_costs_one_request_for_each_collection_and_no_block,
    by_tag_has_no_limit_of_a_hundred,
    one_collection_is_the_same_by_every_path,
    moving_and_copying_between_collections_moves_no_data,
);

fn by_id_finds_collections_and_projects(flavor: Flavor) {
    let project = Project::new(flavor);
    let uuid = project.add_collection(&project.uuid);
    let hash = project.client().portable_data_hash(&uuid);
    let flags = ["--read-write", "--mount-by-id", "ids", "--mount-by-pdh", "hashes"];
    let mount = Mount::start(&project.site.endpoint, &flags);
    assert_eq!(sh(&mount, "echo */*"), "hashes/README ids/README\n");

    let in_project = format!("ids/{0}/{0}", project.uuid);
    for dir in [format!("ids/{uuid}"), format!("ids/{hash}"), format!("hashes/{hash}"), in_project]
    {
        assert_eq!(text(mount.join(dir).join("file")), project.uuid);
    }
    let unknown = [format!("ids/{}000000000000000", &uuid[..12]), format!("ids/{:032}+1", 0)];
    for absent in unknown.into_iter().chain([format!("hashes/{uuid}"), "ids/a?b".into()]) {
        assert_eq!(errno(fs::metadata(mount.join(&absent))), Some(Errno::NOENT), "{absent}");
    }
    let mut listed = vec!["README", &uuid, &hash, &project.uuid];
    listed.sort();
    assert_eq!(names(mount.join("ids")), listed);
    assert_eq!(errno(write(mount.join(format!("ids/{hash}/new")), "")), Some(Errno::ROFS));

    trash(project.client(), &uuid);
    eventually("it is gone", || !names(mount.join("ids")).contains(&uuid));
}

#[test]
fn without_events_an_id_goes_once_it_is_trashed() {
    let site = Site::new(Flavor::Ours);
    let flags = ["--by-id", "--disable-event-listening", "--refresh-time=0.2"];
    let mount = Mount::start(&site.endpoint, &flags);
    assert!(mount.join(&site.uuid).is_dir());
    trash(&site.client, &site.uuid);
    eventually("it is gone", || !mount.join(&site.uuid).exists());
    assert_eq!(names(&mount), ["README", "by_id"]);
}

fn stat_costs_one_request_for_each_collection_and_no_block(flavor: Flavor) {
    let (site, collections) = (Site::new(flavor), sized(100, 1000));
    let files = 10_000 / collections;
    let ids: Vec<_> = (0..collections)
        .map(|number| {
            let file = |file| (format!("dir/{file}"), format!("{number:04}").into_bytes());
            let uuid = site.client.collection_of(&(0..files).map(file).collect::<Tree>());
            if number % 2 == 0 { uuid } else { site.client.portable_data_hash(&uuid) }
        })
        .collect();
    let proxy = Proxy::start(&site.endpoint);
    let mount = Mount::start(&proxy, &["--read-write", "--by-id", "--disable-event-listening"]);
    let at_start = proxy.count(is_for_api);
    assert_eq!(at_start, 2, "the discovery document and the user");
    for id in &ids {
        in_parallel(2, |half| {
            for file in (half..files).step_by(2) {
                assert_eq!(fs::metadata(mount.join(format!("{id}/dir/{file}"))).unwrap().size(), 4);
            }
        });
    }
    assert_eq!(proxy.count(is_for_api) - at_start, collections);
    assert_eq!(proxy.count(Request::is_block_read), 0);
}

fn by_tag_has_no_limit_of_a_hundred(flavor: Flavor) {
    let site = Site::holding(flavor, &tree([("file", "tagged")]));
    let [many, one] = ["many", "one"].map(|tag| format!("{tag} {}", site.uuid));
    let mut uuids: Vec<_> = (0..110).map(|_| site.client.new_collection()).collect();
    uuids.sort();
    for uuid in &uuids {
        add_tag(&site.client, &many, uuid);
    }
    let mount = Mount::start(&site.endpoint, &["--by-tag"]);
    assert_eq!(names(mount.join(&many)), uuids);
    assert!(!names(&mount).contains(&one));

    let link = add_tag(&site.client, &one, &site.uuid);
    eventually("the new tag is listed", || names(&mount).contains(&one));
    assert_eq!(text(mount.join(&one).join(&site.uuid).join("file")), "tagged");
    assert!(!mount.join(&one).join(&uuids[0]).exists());
    site.client.call("DELETE", &format!("links/{link}"), &json!({})).ok();
    eventually("the tag is gone", || !mount.join(&one).exists());
}

fn one_collection_is_the_same_by_every_path(flavor: Flavor) {
    let project = Project::new(flavor);
    let uuid = project.add_collection("data");
    let mount = Mount::start(&project.site.endpoint, &[&["--read-write"], DEAF].concat());
    assert_eq!(names(&mount), ["README", "by_id", "by_tag", "home", "shared"]);
    assert!(text(mount.join("README")).contains(&project.site.endpoint.host));
    let paths = [format!("home/{}/data", project.site.uuid), format!("by_id/{uuid}")];
    in_parallel(2, |writer| {
        for round in 0..10 {
            let name = format!("{writer}-{round}");
            write(mount.join(&paths[writer]).join(&name), &name).unwrap();
            assert_eq!(text(mount.join(&paths[1 - writer]).join(&name)), name);
        }
    });
    for path in &paths {
        assert_eq!(names(mount.join(path)).len(), 21);
    }
}

fn moving_and_copying_between_collections_moves_no_data(flavor: Flavor) {
    let (files, site) = (tree([("dir/a", "first"), ("b", "second")]), Site::new(flavor));
    let (from, to) = (site.client.collection_of(&files), &site.uuid);
    let proxy = Proxy::start(&site.endpoint);
    let mut mount = Mount::start(&proxy, &["--read-write", "--by-id"]);
    sh(&mount, &format!("mv {from}/dir {to}/; cp {from}/b {to}/"));
    mount.unmount();
    assert_eq!(proxy.count(|request| request.is_block_read() || request.is_block_write()), 0);
    assert_eq!(site.tree(), tree([("b", "second"), ("dir/", ""), ("dir/a", "first")]));
    assert_eq!(site.client.tree(&from), tree([("b", "second")]));
}
