//! Nobody reaches what is not theirs or shared with them.

use keepfs::manifest::Digest;
use serde_json::json;

use crate::rig::{Events, Rig, ask, names, project, share, status, update};
use crate::support::data::tree;
use crate::support::{Reply, eventually};

on_every_store!(
    strangers_and_revoked_tokens_are_refused_on_every_route,
    sharing_gives_its_level_and_no_more,
    events_reach_only_those_who_may_read,
);

fn strangers_and_revoked_tokens_are_refused_on_every_route(rig: &Rig) {
    let owner = &rig.client;
    let me = owner.get("users/current")["uuid"].as_str().unwrap().to_owned();
    let token = owner.get("api_client_authorizations/current")["uuid"].as_str().unwrap().to_owned();
    let group = project(owner, "private", None);
    let manifest = owner.store(&tree([("secret", "content")]));
    let uuid = owner.create("collection", json!({"manifest_text": manifest, "owner_uuid": group}));
    let hash = owner.portable_data_hash(&uuid);
    let link = owner.create("link", json!({"link_class": "tag", "name": "t", "head_uuid": uuid}));
    let block = format!("/{}", manifest.split(' ').nth(1).unwrap());

    let mut private = vec![
        ("GET", format!("collections/{hash}")),
        ("GET", format!("collections/{hash}/changes")),
        ("GET", format!("collections/{uuid}/changes")),
        ("GET", format!("collections/{uuid}/changes?since=1")),
        ("GET", format!("collections/{uuid}?include_trash=true")),
        ("GET", format!("groups/{group}/contents")),
        ("GET", format!("groups/contents?uuid={group}")),
        ("GET", format!("api_client_authorizations/{token}")),
        ("DELETE", format!("api_client_authorizations/{token}")),
    ];
    for record in
        [format!("collections/{uuid}"), format!("groups/{group}"), format!("links/{link}")]
    {
        private.extend(["GET", "PUT", "PATCH", "DELETE"].map(|method| (method, record.clone())));
        private.extend(["trash", "untrash"].map(|action| ("POST", format!("{record}/{action}"))));
    }
    let (stranger_uuid, endpoint) = rig.new_user("stranger");
    let stranger = endpoint.client();
    for (method, target) in &private {
        assert_eq!(status(&stranger, method, target), 404, "{method} {target}");
    }
    let home = format!("groups/{me}/contents?recursive=true");
    for list in
        ["collections", "groups", "links", "logs", "groups/shared", "groups/contents", &home]
    {
        let list = ask(&stranger, list, json!({"include_trash": true})).ok().json();
        assert_eq!((&list["items"], &list["items_available"]), (&json!([]), &json!(0)));
    }
    assert_eq!(stranger.get("api_client_authorizations")["items_available"], 1);
    assert_eq!(status(&stranger, "GET", &block), 400);
    let own = stranger.new_collection();
    assert_eq!(stranger.replace_files(&own, json!({"/x": format!("{hash}/")}), "").status, 404);
    assert_eq!(
        stranger.replace_files(&own, json!({"/x": "manifest_text/"}), &manifest).status,
        403
    );
    let segments =
        json!({format!("{}+7 0 7", Digest::of(b"mine...")): format!("{} 0 7", &block[1..])});
    assert_eq!(update(&stranger, &own, json!({"replace_segments": segments})).status, 403);
    for (kind, attributes, expected) in [
        ("collection", json!({"manifest_text": manifest}), 403),
        ("collection", json!({"owner_uuid": group}), 403),
        ("collection", json!({"owner_uuid": me}), 403),
        ("group", json!({"name": "x", "group_class": "project", "owner_uuid": group}), 403),
        ("link", json!({"link_class": "tag", "name": "x", "head_uuid": uuid}), 404),
        (
            "link",
            json!({"link_class": "permission", "name": "can_read", "head_uuid": uuid, "tail_uuid": stranger_uuid}),
            404,
        ),
        ("api_client_authorization", json!({"owner_uuid": me}), 422),
        ("user", json!({"username": "x"}), 403),
    ] {
        let reply = stranger.call("POST", &format!("{kind}s"), &json!({kind: attributes}));
        assert_eq!(reply.status, expected, "{kind} {attributes}");
    }

    // A token of the owner, which a second process has just honoured.
    let second = rig.another_server();
    let revoked = rig.admin(&["token", "create", "user"]);
    assert_eq!(
        status(&second.with_token(&revoked).client(), "GET", &format!("collections/{uuid}")),
        200
    );
    rig.admin(&["token", "revoke", revoked.split('/').nth(1).unwrap()]);
    let mut all = private;
    for resource in ["collections", "groups", "links", "users", "logs", "api_client_authorizations"]
    {
        all.extend(["GET", "POST"].map(|method| (method, resource.to_owned())));
    }
    let others = [
        "users/current",
        "groups/shared",
        "keep_services/accessible",
        "/keepfs/v1/space",
        "/metrics",
    ];
    all.extend(others.map(|target| ("GET", target.to_owned())));
    all.extend([("GET", block.clone()), ("HEAD", block), ("PUT", format!("/{}", Digest::of(b"")))]);
    all.push(("POST", "/".into()));
    let misnamed = format!("v2/{}/{}", revoked.split('/').nth(1).unwrap(), rig.server.token);
    for token in [&revoked, "wrong", "", &misnamed] {
        let endpoint = second.with_token(token);
        let client = endpoint.client();
        for (method, target) in &all {
            assert_eq!(status(&client, method, target), 401, "{method} {target}");
        }
        assert!(Events::connect(&endpoint).is_none());
    }
    // What a browser remembers from WebDAV opens nothing else.
    let browser = reqwest::Client::builder().no_proxy().build().unwrap();
    for (path, expected) in [
        (format!("c={uuid}/secret"), 200),
        (format!("c%3D{uuid}/secret"), 200),
        ("arvados/v1/links".into(), 401),
    ] {
        let request = browser.get(format!("{}/{path}", rig.server.webdav_url()));
        assert_eq!(Reply::to(request.basic_auth("me", Some(&rig.server.token))).status, expected);
    }
    assert_eq!(owner.tree(&uuid), tree([("secret", "content")]));
}

fn sharing_gives_its_level_and_no_more(rig: &Rig) {
    let owner = &rig.client;
    let (guest_uuid, guest) = rig.new_user("guest");
    let guest = guest.client();
    let outer = project(owner, "outer", None);
    let inner = project(owner, "inner", Some(&outer));
    let deep = owner.create("collection", json!({"name": "deep", "owner_uuid": inner}));
    owner.put_file(&deep, "a", "one");

    let grant = share(owner, &outer, &guest_uuid, "can_read");
    let raise = |client: &crate::support::Client, level| {
        client.call("PUT", &format!("links/{grant}"), &json!({"link": {"name": level}})).status
    };
    assert_eq!(guest.tree(&deep), tree([("a", "one")]));
    assert_eq!(guest.get(&format!("groups/{inner}"))["can_write"], false);
    let shared = ask(&guest, "groups/shared", json!({"include": "owner_uuid"})).json();
    assert_eq!(
        (&shared["items"][0]["name"], &shared["items_available"]),
        (&json!("outer"), &json!(1))
    );
    assert_eq!(shared["included"][0]["username"], "user");
    assert_eq!(guest.try_put_file(&deep, "b", b"two").status, 403);
    assert_eq!(update(&guest, &deep, json!({"select": ["uuid"]})).status, 403);
    assert_eq!(status(&guest, "DELETE", &format!("collections/{deep}")), 403);
    assert_eq!(status(&guest, "POST", &format!("groups/{inner}/trash")), 403);
    assert_eq!(raise(&guest, "can_write"), 403);

    assert_eq!(raise(owner, "can_write"), 200);
    guest.put_file(&deep, "b", "two");
    guest.create("collection", json!({"name": "added", "owner_uuid": inner}));
    assert_eq!(
        names(owner, "groups/contents", json!({"uuid": inner, "order": "name"})),
        "added deep"
    );
    assert_eq!(raise(&guest, "can_manage"), 403);
    let take = json!({"group": {"owner_uuid": guest_uuid}});
    assert_eq!(guest.call("PUT", &format!("groups/{outer}"), &take).status, 403);

    assert_eq!(status(owner, "POST", &format!("groups/{outer}/trash")), 200);
    assert_eq!(status(owner, "DELETE", &format!("links/{grant}")), 200);
    assert_eq!(status(&guest, "POST", &format!("groups/{outer}/untrash")), 404);
    assert_eq!(status(owner, "POST", &format!("groups/{outer}/untrash")), 200);
    assert_eq!(status(&guest, "GET", &format!("collections/{deep}")), 404);
    share(owner, &deep, &guest_uuid, "can_write");
    guest.put_file(&deep, "c", "three");
    assert_eq!(names(&guest, "groups/contents", json!({"exclude_home_project": true})), "deep");
    assert_eq!(status(&guest, "GET", &format!("groups/{inner}")), 404);

    // A token cannot make one that outlasts it.
    let brief = rig
        .server
        .with_token(&rig.admin(&["token", "create", "guest", "--expires-in", "1h"]))
        .client();
    let made = Reply::to(brief.request("POST", "api_client_authorizations")).ok().json();
    assert_eq!(made["expires_at"], brief.get("api_client_authorizations/current")["expires_at"]);
    assert!(made["expires_at"].is_string());
    let expiring = rig
        .server
        .with_token(&rig.admin(&["token", "create", "guest", "--expires-in", "300ms"]))
        .client();
    eventually("the token expires", || status(&expiring, "GET", "users/current") == 401);
}

fn events_reach_only_those_who_may_read(rig: &Rig) {
    let owner = &rig.client;
    let (guest_uuid, guest) = rig.new_user("guest");
    let (private, shared) = (owner.new_collection(), owner.new_collection());
    share(owner, &shared, &guest_uuid, "can_read");
    let second = rig.another_server();
    let guest = second.with_token(&guest.token);
    let mut events = Events::subscribe(&guest, None);

    owner.put_file(&private, "a", "x");
    owner.put_file(&shared, "a", "x");
    let event = events.next().unwrap();
    assert_eq!((&event["object_uuid"], &event["event_type"]), (&json!(shared), &json!("update")));
    assert_eq!(event["properties"]["new_attributes"]["keepfs_version"], 2);

    owner.put_file(&private, "b", "x");
    owner.put_file(&shared, "b", "x");
    let later = events.next().unwrap();
    assert_eq!(Events::subscribe(&guest, event["id"].as_u64()).next().unwrap()["id"], later["id"]);
    let logs =
        ask(&guest.client(), "logs", json!({"filters": [["id", ">", event["id"]]]})).ok().json();
    assert_eq!((&logs["items"][0]["uuid"], &logs["items_available"]), (&later["uuid"], &json!(1)));

    rig.admin(&["token", "revoke", guest.token.split('/').nth(1).unwrap()]);
    owner.put_file(&shared, "c", "x");
    assert_eq!(events.next(), None);
}
