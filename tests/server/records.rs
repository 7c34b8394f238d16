//! Projects, names, tags and the trash, and lists of them.

use serde_json::{Value, json};

use crate::rig::{Rig, ask, names, project, status, update};
use crate::support::Reply;

on_every_store!(filters_and_paging, projects_names_and_trash);

fn filters_and_paging(rig: &Rig) {
    let client = &rig.client;
    let home = project(client, "home", None);
    let odd = "it's \"?\" $1 a.b\\";
    let uuids = [
        ("B", json!({"n": 10, "tags": ["x", "y"], "s": "Text", "ok": true})),
        ("a", json!({"n": 9, "tags": "x", "s": "other", odd: odd})),
        ("a_b", json!({"n": "9", "tags": {"k": "x"}, "ok": null})),
        ("a%'--", json!({})),
    ]
    .map(|(name, properties)| {
        client.create(
            "collection",
            json!({"name": name, "properties": properties, "owner_uuid": home}),
        )
    });
    client.put_file(&uuids[1], "f", "foo");
    let with =
        |filter: &Value| json!({"filters": [["owner_uuid", "=", home], filter], "order": "name"});
    let created = client.get(&format!("collections/{}", uuids[2]))["created_at"].clone();
    let hash = keepfs::manifest::portable_data_hash(". acbd18db4cc2f85cedef654fccc4a4d8+3 0:3:f\n");
    for (filter, expected) in [
        (json!(["portable_data_hash", "=", hash]), "a"),
        (json!(["uuid", "is_a", ["arvados#collection", "arvados#workflow"]]), "B a a%'-- a_b"),
        (json!(["name", "=", "a%'--"]), "a%'--"),
        (json!(["name", ">", "B"]), "a a%'-- a_b"),
        (json!(["name", "in", ["a", "b"]]), "a"),
        (json!(["name", "in", []]), ""),
        (json!(["name", "not in", ["a", "B"]]), "a%'-- a_b"),
        (json!(["name", "like", "b"]), ""),
        (json!(["name", "ilike", "b"]), "B"),
        (json!(["name", "like", "a\\_%"]), "a_b"),
        (json!(["any", "ilike", "%TEXT%"]), "B"),
        (json!(["description", "!=", "x"]), "B a a%'-- a_b"),
        (json!(["description", "!=", null]), ""),
        (json!(["created_at", ">=", created]), "a%'-- a_b"),
        (json!(["file_count", ">", 0]), "a"),
        (json!(["is_trashed", "=", true]), ""),
        (json!(["storage_classes_desired", "contains", ["default"]]), "B a a%'-- a_b"),
        (json!(["properties", "exists", "ok"]), "B a_b"),
        (json!(["properties.ok", "exists", false]), "a a%'--"),
        (json!(["properties.ok", "=", true]), "B"),
        (json!(["properties.n", "=", 9]), "a"),
        (json!(["properties.n", "!=", 9]), "B a%'-- a_b"),
        (json!(["properties.n", "in", ["9", 10]]), "B a_b"),
        (json!(["properties.n", ">", 9.5]), "B"),
        (json!(["properties.s", "<", "a"]), "B"),
        (json!(["properties.s", "ilike", "t%"]), "B"),
        (json!(["properties.tags", "contains", "x"]), "B a"),
        (json!([format!("properties.<{odd}>"), "=", odd]), "a"),
    ] {
        assert_eq!(names(client, "collections", with(&filter)), expected, "{filter}");
    }
    for filter in [
        json!(["name; --", "=", "x"]),
        json!(["name", "= 1 OR", "x"]),
        json!(["name", "=", "\0"]),
        json!(["name", "like", "x\\"]),
        json!(["file_count", "<", "many"]),
        json!(["name", "="]),
    ] {
        assert_eq!(ask(client, "collections", with(&filter)).status, 422, "{filter}");
    }
    for params in [json!({"order": "name; x"}), json!({"select": ["nope"]}), json!({"limit": -1})] {
        assert_eq!(ask(client, "collections", params).status, 422);
    }

    let sub = project(client, "sub", Some(&home));
    client.create("collection", json!({"name": "deep", "owner_uuid": sub}));
    let contents = format!("groups/{home}/contents");
    let page = |offset| {
        names(
            client,
            &contents,
            json!({"order": ["name desc"], "limit": 2, "offset": offset, "count": "none"}),
        )
    };
    assert_eq!([0, 2, 4, 6].map(page), ["sub a_b", "a%'-- a", "B", ""]);
    assert_eq!(
        names(
            client,
            &contents,
            json!({"filters": [["collections.name", "=", "deep"]], "recursive": true})
        ),
        "sub deep"
    );
    assert_eq!(
        names(
            client,
            &contents,
            json!({"filters": [["uuid", "is_a", "arvados#group"], ["group_class", "=", "project"]]})
        ),
        "sub"
    );
    let list =
        ask(client, &contents, json!({"limit": 5000, "select": ["uuid", "file_count"]})).json();
    assert_eq!((&list["limit"], &list["items_available"]), (&json!(1000), &json!(5)));
    let filters =
        json!([["uuid", "is_a", "arvados#collection"], ["collections.properties.n", "=", 10]]);
    let saved = client.create(
        "group",
        json!({"name": "f", "group_class": "filter", "properties": {"filters": filters}}),
    );
    assert_eq!(names(client, "groups/contents", json!({"uuid": saved})), "B");

    for (tag, head) in [("red", 0), ("red", 1), ("blue", 1)] {
        client.create("link", json!({"link_class": "tag", "name": tag, "head_uuid": uuids[head]}));
    }
    let tags = json!({"filters": [["link_class", "=", "tag"]], "select": ["name"], "distinct": true, "order": "name"});
    assert_eq!(names(client, "links", tags), "blue red");
    let form =
        [("_method", "GET"), ("where", r#"{"name": "a"}"#), ("select", r#"["manifest_text"]"#)];
    let list = Reply::to(client.request("POST", "collections").form(&form)).ok().json();
    assert!(list["items"][0]["manifest_text"].as_str().unwrap().ends_with(" 0:3:f\n"), "{list}");
}

fn projects_names_and_trash(rig: &Rig) {
    let client = &rig.client;
    let outer = project(client, "outer", None);
    let inner = project(client, "inner", Some(&outer));
    assert_eq!(
        client.call("PUT", &format!("groups/{outer}"), &json!({"owner_uuid": inner})).status,
        422
    );
    let named = json!({"name": "data", "owner_uuid": inner});
    let first = client.create("collection", named.clone());
    client.put_file(&first, "f", "foo");
    assert_eq!(client.call("POST", "collections", &named).status, 422);
    let unique = client.call("POST", "collections?ensure_unique_name=true", &named).ok().json();
    assert_eq!(unique["name"], format!("data ({})", &unique["uuid"].as_str().unwrap()[12..]));
    for name in ["a/b", "..", &"x".repeat(256), "\0"] {
        assert_eq!(update(client, &first, json!({"collection": {"name": name}})).status, 422);
    }
    assert_eq!(
        update(client, &first, json!({"portable_data_hash": format!("{:032}+1", 0)})).status,
        422
    );

    assert_eq!(update(client, &first, json!({"is_trashed": "yes"})).status, 422);

    let path = format!("collections/{first}");
    let hash = client.portable_data_hash(&first);
    let trashed = Reply::to(client.request("DELETE", &path)).ok().json();
    assert_eq!(trashed["manifest_text"], ". acbd18db4cc2f85cedef654fccc4a4d8+3 0:3:f\n");
    assert!(trashed["delete_at"].as_str() > trashed["trash_at"].as_str());
    assert_eq!(
        (status(client, "GET", &path), status(client, "GET", &format!("collections/{hash}"))),
        (404, 404)
    );
    assert_eq!(client.try_put_file(&first, "g", b"x").status, 404);
    assert_eq!(status(client, "POST", &format!("{path}/trash")), 200);
    let in_trash = json!({"include_trash": true, "filters": [["is_trashed", "=", true]]});
    assert_eq!(names(client, "collections", in_trash), "data");
    client.create("collection", named);
    assert_eq!(status(client, "POST", &format!("{path}/untrash")), 422);
    assert_eq!(status(client, "POST", &format!("{path}/untrash?ensure_unique_name=1")), 200);
    assert_eq!(client.get(&path)["delete_at"], Value::Null);

    assert_eq!(status(client, "POST", &format!("groups/{outer}/trash")), 200);
    assert_eq!(
        (status(client, "GET", &path), status(client, "GET", &format!("groups/{inner}"))),
        (404, 404)
    );
    assert_eq!(names(client, "groups/contents", json!({})), "default");
    assert_eq!(status(client, "POST", &format!("groups/{outer}/untrash")), 200);

    // A record can be sent back as it came.
    let mut record = client.get(&path);
    record["description"] = "edited".into();
    let saved = update(client, &first, json!({"collection": record})).ok().json();
    assert_eq!(
        (&saved["description"], &saved["portable_data_hash"]),
        (&json!("edited"), &json!(hash))
    );
}
