//! Project directories.

use std::fs;
use std::time::Duration;

use serde_json::{Value, json};

use crate::support::files::*;
use crate::support::proxy::Request;
use crate::support::site::DEAF;
use crate::support::{Fault, Flavor, Mount, Proxy, Server, Site};
use crate::support::{eventually, in_parallel, scratch, sh, sized, within};
use crate::{Project, add_collection, is_for_api, on_both_servers, trash, update};

on_both_servers!(
    a_project_shows_its_collections_and_subprojects,
    a_large_project_is_paged_and_never_listed_to_reach_one_name,
    a_filter_group_shows_its_matches_and_ends_beneath_itself,
    filters_narrow_listings_and_lookups,
    mkdir_rename_and_rmdir_act_on_collections,
    rmdir_spares_a_file_that_arrives_meanwhile,
    a_lost_reply_makes_and_moves_a_collection_once,
    events_keep_a_project_fresh_across_a_reconnection,
    commits_do_not_make_a_project_stale,
    without_events_a_project_is_polled,
);

const PROMPTLY: Duration = Duration::from_secs(3);

fn a_project_shows_its_collections_and_subprojects(flavor: Flavor) {
    let project = Project::new(flavor);
    for name in ["plain", "[1] \"odd\" %_\\ é", "twin"] {
        project.add_collection(name);
    }
    project.client().create("collection", json!({"owner_uuid": project.uuid}));
    trash(project.client(), &project.add_collection("trashed"));
    let twin = project.add_project("twin");
    add_collection(project.client(), &twin, "inner");

    // By name before any listing, and then from the listing.
    let mount = project.mount(&[]);
    for _ in 0..2 {
        assert_eq!(text(mount.join("[1] \"odd\" %_\\ é/file")), "[1] \"odd\" %_\\ é");
        assert_eq!(text(mount.join("twin/inner/file")), "inner");
        assert_eq!(errno(fs::metadata(mount.join("trashed"))), Some(Errno::NOENT));
        assert_eq!(names(&mount), ["[1] \"odd\" %_\\ é", "plain", "twin"]);
    }
    assert_eq!(sh(&mount, "stat -c %A ."), "drwxr-xr-x\n");
    assert_eq!(sh(project.mount(&["--read-only"]).path(), "stat -c %A ."), "dr-xr-xr-x\n");
    let record = text(mount.join("twin/.arvados#project"));
    assert!(record.contains("\n    \"name\": \"twin\",\n") && record.ends_with("}\n"), "{record}");
    assert_eq!(serde_json::from_str::<Value>(&record).unwrap()["uuid"], twin);
}

#[test]
fn a_slash_in_a_name_shows_as_its_substitute() {
    fn with_a_slash(reply: &mut Value) {
        for item in reply["items"].as_array_mut().unwrap() {
            item["name"] = item["name"].as_str().unwrap().replace('|', "/").into();
        }
    }
    let project = Project::new(Flavor::Ours);
    project.add_collection("a|b");
    let proxy = Proxy::start(&project.site.endpoint);
    proxy.always(|request| request.path.contains("/contents"), Fault::Edit(with_a_slash));
    for (flags, name) in [(&[][..], "a_b"), (&["--fsns", "{slash}"], "a{slash}b")] {
        let mount = project.mount_through(&proxy, flags);
        assert_eq!(names(&mount), [name]);
        assert_eq!(text(mount.join(name).join("file")), "a|b");
    }
}

fn a_large_project_is_paged_and_never_listed_to_reach_one_name(flavor: Flavor) {
    let (project, count) = (Project::new(flavor), sized(1100, 10_000));
    let expected: Vec<_> = (0..count).map(|number| format!("c{number:05}")).collect();
    in_parallel(8, |part| {
        for name in expected.iter().skip(part).step_by(8) {
            project
                .client()
                .create("collection", json!({"owner_uuid": project.uuid, "name": name}));
        }
    });
    let proxy = Proxy::start(&project.site.endpoint);
    let mount = project.mount_through(&proxy, DEAF);
    let at_start = proxy.count(is_for_api);
    assert!(mount.join("c00123").is_dir());
    assert_eq!(proxy.count(is_for_api) - at_start, 1);

    assert_eq!(names(&mount), expected);
    assert_eq!(sh(&mount, "ls -l | grep -c ^d"), format!("{count}\n"));
    // A page of collections for each thousand, and an empty one of each type.
    assert_eq!(proxy.count(is_for_api) - at_start, 1 + usize::div_ceil(count, 1000) + 2);
}

fn a_filter_group_shows_its_matches_and_ends_beneath_itself(flavor: Flavor) {
    let project = Project::new(flavor);
    let mark = &project.uuid;
    let elsewhere = project.add_project("elsewhere");
    add_collection(project.client(), &elsewhere, &format!("{mark} data"));
    add_collection(project.client(), &elsewhere, "other");
    let (name, pattern) = (format!("{mark} search"), format!("{mark} %"));
    let filters = json!([["collections.name", "like", pattern], ["groups.name", "like", pattern]]);
    let properties = json!({ "filters": filters });
    project.client().create(
        "group",
        json!({"owner_uuid": mark, "name": name, "group_class": "filter", "properties": properties}),
    );

    let mount = project.mount(&[]);
    let search = mount.join(&name);
    assert!(search.join(format!("{mark} data/file")).is_file() && !search.join("other").exists());
    assert_eq!(names(&search), [format!("{mark} data"), name.clone()]);
    assert_eq!(names(search.join(&name)), [""; 0]);
    assert_eq!(errno(fs::create_dir(search.join("new"))), Some(Errno::PERM));
}

fn filters_narrow_listings_and_lookups(flavor: Flavor) {
    let project = Project::new(flavor);
    project.add_collection("b1");
    update(
        project.client(),
        &project.add_collection("a1"),
        json!({"properties": {"color": "red"}}),
    );
    project.add_project("a2");
    project.add_project("b2");
    let dir = scratch();
    let file = dir.path().join("filters.json");
    fs::write(&file, "\u{feff}[\r\n  [\"groups.name\", \"=\", \"b2\"]\r\n]\r\n").unwrap();
    for (filters, shown) in [
        (r#"[["name", "like", "a%"]]"#, &["a1", "a2"][..]),
        (r#"[["collections.name", "like", "a%"]]"#, &["a1", "a2", "b2"]),
        (r#"[["properties.color", "=", "red"]]"#, &["a1"]),
        (file.to_str().unwrap(), &["a1", "b1", "b2"]),
    ] {
        let mount = project.mount(&["--filters", filters]);
        let found = ["a1", "a2", "b1", "b2"].into_iter().filter(|name| mount.join(name).exists());
        assert_eq!(found.collect::<Vec<_>>(), shown, "{filters}");
        assert_eq!(names(&mount), shown, "{filters}");
    }
}

fn record_in(dir: std::path::PathBuf) -> Value {
    serde_json::from_str(&text(dir.join(".arvados#collection"))).unwrap()
}

fn mkdir_rename_and_rmdir_act_on_collections(flavor: Flavor) {
    let project = Project::new(flavor);
    let sub = project.add_project("sub");
    let mount = project.mount(DEAF);
    assert_eq!(names(&mount), ["sub"]);
    sh(&mount, "mkdir new other; echo hi > new/file");
    let uuid = record_in(mount.join("new"))["uuid"].as_str().unwrap().to_owned();

    let rename = |from, to| errno(fs::rename(mount.join(from), mount.join(to)));
    assert_eq!(rename("new", "other"), Some(Errno::PERM));
    assert_eq!(rename("sub", "renamed"), Some(Errno::PERM));
    assert_eq!(rename("new", "sub/moved"), None);
    let record = project.client().get(&format!("collections/{uuid}"));
    assert_eq!((&record["name"], &record["owner_uuid"]), (&json!("moved"), &json!(sub)));
    assert_eq!(
        sh(&mount, "find . -mindepth 1 | sort | xargs"),
        "./other ./sub ./sub/moved ./sub/moved/file\n"
    );

    assert_eq!(errno(fs::remove_dir(mount.join("sub/moved"))), Some(Errno::NOTEMPTY));
    assert_eq!(errno(fs::remove_dir(mount.join("sub"))), Some(Errno::PERM));
    sh(&mount, "rm -r sub/moved");
    assert_eq!(names(mount.join("sub")), [""; 0]);
    let record = project.client().get(&format!("collections/{uuid}?include_trash=true"));
    assert_eq!(record["is_trashed"], true);

    project.add_collection("unseen");
    assert_eq!(errno(fs::create_dir(mount.join("unseen"))), Some(Errno::EXIST));
    assert_eq!(names(project.mount(&[]).path()), ["other", "sub", "unseen"]);
}

fn rmdir_spares_a_file_that_arrives_meanwhile(flavor: Flavor) {
    let project = Project::new(flavor);
    let client = project.client().clone();
    let uuid = client.create("collection", json!({"owner_uuid": project.uuid, "name": "empty"}));
    let proxy = Proxy::start(&project.site.endpoint);
    let mount = project.mount_through(&proxy, &[]);
    proxy.set(move |request| {
        request.path.ends_with("/trash").then(|| client.put_file(&uuid, "late", "precious"));
        None
    });
    assert_eq!(errno(fs::remove_dir(mount.join("empty"))), Some(Errno::NOTEMPTY));
    assert_eq!(text(project.mount(&[]).join("empty/late")), "precious");
}

#[test]
fn an_rmdir_that_cannot_check_its_result_leaves_nothing_in_the_trash() {
    let project = Project::new(Flavor::Ours);
    project.client().create("collection", json!({"owner_uuid": project.uuid, "name": "empty"}));
    let proxy = Proxy::start(&project.site.endpoint);
    let mount = project.mount_through(&proxy, &["--retries=0"]);
    proxy.always(|request| request.path.ends_with("/trash"), Fault::DropReply);
    assert_eq!(errno(fs::remove_dir(mount.join("empty"))), Some(Errno::IO));
    assert_eq!(names(project.mount(&[]).path()), ["empty"]);
}

fn a_lost_reply_makes_and_moves_a_collection_once(flavor: Flavor) {
    let project = Project::new(flavor);
    let proxy = Proxy::start(&project.site.endpoint);
    let mount = project.mount_through(&proxy, &[]);
    let lose_a_reply = || proxy.times(1, |request| request.method != "GET", Fault::DropReply);
    for (script, left) in [("mkdir a", &["a"][..]), ("mv a b", &["b"]), ("rmdir b", &[])] {
        lose_a_reply();
        sh(&mount, script);
        assert_eq!(names(project.mount(&[]).path()), left);
    }
    assert_eq!(proxy.faults(), 3);
}

fn events_keep_a_project_fresh_across_a_reconnection(flavor: Flavor) {
    let project = Project::new(flavor);
    let sub = project.add_project("sub");
    let (proxy, mount) = project.listening_mount();
    let shows = |limit, expected: &str| {
        within(limit, expected, || sh(&mount, "echo * sub/*") == format!("{expected}\n"));
    };
    let uuid = project.add_collection("one");
    shows(PROMPTLY, "one sub sub/*");
    update(project.client(), &uuid, json!({"name": "two", "owner_uuid": sub}));
    shows(PROMPTLY, "sub sub/two");
    within(PROMPTLY, "the old name is gone", || !mount.join("one").exists());

    proxy.always(Request::is_for_events, Fault::DropRequest);
    proxy.cut_events();
    trash(project.client(), &uuid);
    project.add_collection("missed");
    proxy.heal();
    shows(Duration::from_secs(30), "missed sub sub/*");
}

fn commits_do_not_make_a_project_stale(flavor: Flavor) {
    let project = Project::new(flavor);
    let uuid = project.add_collection("busy");
    let (proxy, mount) = project.listening_mount();
    let listings = || proxy.count(|request| request.path.contains("/contents"));
    assert_eq!(names(mount.join("busy")), ["file"]);
    let before = listings();
    project.client().put_file(&uuid, "more", "x");
    eventually("the commit shows", || names(mount.join("busy")).len() == 2);
    assert_eq!(names(&mount), ["busy"]);
    assert_eq!(listings(), before);
}

fn without_events_a_project_is_polled(flavor: Flavor) {
    let project = Project::new(flavor);
    let old = project.add_collection("old");
    let proxy = Proxy::start(&project.site.endpoint);
    let mount = project.mount_through(&proxy, &["--disable-event-listening", "--refresh-time=0.3"]);
    assert_eq!(names(&mount), ["old"]);
    update(project.client(), &old, json!({"name": "new"}));
    within(PROMPTLY, "the rename shows", || {
        !mount.join("old").exists() && names(&mount) == ["new"]
    });
    assert_eq!(proxy.count(Request::is_for_events), 0);
}

#[test]
fn a_known_collection_stays_reachable_while_the_server_is_down() {
    let mut site = Site::on(Server::start(Flavor::Ours), &crate::tree([("file", "cached")]));
    update(&site.client, &site.uuid, json!({"name": "data"}));
    let mount = Mount::start(&site.endpoint, &["--home", "--refresh-time", "0.1"]);
    assert_eq!(text(mount.join("data/file")), "cached");
    site.server().process.kill();
    // Longer than the kernel keeps the name.
    std::thread::sleep(Duration::from_millis(600));
    assert_eq!(text(mount.join("data/file")), "cached");
}
