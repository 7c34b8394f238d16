//! Each method, its conditions, and what it refuses.

use std::collections::HashSet;

use serde_json::json;

use crate::support::data::tree;
use crate::support::{
    Endpoint, Flavor, Reply, Server, Store, assert_same_tree, eventually, in_parallel,
    random_bytes, sized,
};
use crate::{BEGUN, Dav, header};

pub fn start() -> (Server, String, Dav) {
    let server = Server::start(Flavor::Ours);
    let uuid = server.client().new_collection();
    let dav = Dav::new(&server, &uuid);
    (server, uuid, dav)
}

#[test]
fn a_file_of_several_blocks_goes_in_and_comes_out_in_ranges() {
    let (server, uuid, dav) = start();
    let content = random_bytes(1, (64 << 20) + 1000);
    assert_eq!(Reply::to(dav.request("PUT", "big", &[]).body(content.clone())).status, 201);
    assert!(server.client().tree(&uuid)["big"] == content && dav.get("big").body == content);
    let border = 64 << 20;
    for (range, status, expected) in [
        (format!("{}-{}", border - 5, border + 4), 206, &content[border - 5..border + 5]),
        ("-7".into(), 206, &content[content.len() - 7..]),
        (format!("{}-", content.len()), 416, &[]),
    ] {
        let reply = dav.send("GET", "big", &[("range", &format!("bytes={range}"))], "");
        assert_eq!((reply.status, &reply.body[..]), (status, expected));
    }
    dav.put("small", "0123456789");
    for range in ["bytes=0-1,4-5", "bytes=0-18446744073709551615"] {
        assert_eq!(dav.send("GET", "small", &[("range", range)], "").text(), "0123456789");
    }

    let hash = server.client().portable_data_hash(&uuid);
    for id in [hash.clone(), hash.replace('+', "-")] {
        let frozen = Dav::new(&server, &id);
        assert_eq!(frozen.get("small").text(), "0123456789");
        assert!(frozen.send("PROPFIND", "", &[], "").text().contains("/small<"));
        assert_eq!(frozen.put("small", "new"), 405);
    }
}

#[test]
fn trees_are_copied_moved_and_deleted_in_one_commit_each() {
    let (server, uuid, dav) = start();
    let client = server.client();
    assert_eq!(
        ["a", "a/b", "a", "x/y"].map(|dir| dav.status("MKCOL", dir, &[])),
        [201, 201, 405, 409]
    );
    assert_eq!(
        ["a/b/f", "a/b/f", "x/f", "a", "a/b/f/g"].map(|path| dav.put(path, "f")),
        [201, 204, 409, 405, 409]
    );
    assert_eq!(dav.put("a/%C3%A9%20%25%3C%3F", ""), 201);
    let commits = || {
        let metrics = Reply::to(client.request("GET", "/metrics")).ok().text();
        let line = metrics.lines().find(|line| line.starts_with("keepfs_commits_total")).unwrap();
        line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()
    };
    let before = commits();
    let send = |method, from, to, more: &[_]| {
        dav.status(method, from, &[&[("destination", &*dav.url(to))], more].concat())
    };
    assert_eq!(send("COPY", "a", "c", &[]), 201);
    assert_eq!(send("COPY", "a", "d", &[("depth", "0")]), 201);
    assert_eq!(send("MOVE", "c/b", "a", &[("overwrite", "F")]), 412);
    assert_eq!(send("MOVE", "c/b", "a", &[]), 204);
    assert_eq!(send("COPY", "c", "e", &[]), 201);
    assert_eq!(dav.status("DELETE", "e", &[]), 204);
    assert_eq!(commits() - before, 5);

    assert_eq!(
        [("a", "a/in"), ("a/f", "a"), ("no", "z"), ("a", "no/z")].map(|(from, to)| send(
            "MOVE",
            from,
            to,
            &[]
        )),
        [403, 403, 404, 409]
    );
    assert_eq!(send("MOVE", "a", "d", &[("overwrite", "f")]), 400);
    assert_eq!(send("MOVE", "a/f", "c/#f", &[]), 400);
    let elsewhere = Dav::new(&server, &client.new_collection()).url("a");
    assert_eq!(dav.status("MOVE", "a", &[("destination", &elsewhere)]), 502);
    assert_eq!(dav.status("DELETE", "a", &[("depth", "0")]), 400);
    assert_eq!(dav.status("DELETE", "", &[]), 405);
    assert_eq!(
        [".arvados%23collection", "%FF", "a/.keepfs-x.claim"].map(|path| dav.put(path, "")),
        [403, 400, 403]
    );
    assert_eq!(dav.send("PUT", "a/f", &[("content-range", "bytes 1-1/2")], "g").status, 400);
    let deep = format!("<propfind xmlns='DAV:'>{}", "<a>".repeat(20_000));
    assert!(dav.send("PROPFIND", "", &[], &deep).text().contains("nests"));
    let expected = tree([("a/", ""), ("a/f", "f"), ("c/", ""), ("c/é %<?", ""), ("d/", "")]);
    assert_same_tree(&client.tree(&uuid), &expected);
}

#[test]
fn conditions_hold_at_the_commit_and_a_cut_upload_changes_nothing() {
    let (server, uuid, dav) = start();
    let put_if = |name, value: &str| dav.send("PUT", "f", &[(name, value)], "conditional").status;
    assert_eq!(put_if("if-match", "*"), 412);
    let created = in_parallel(6, |_| put_if("if-none-match", "*"));
    assert_eq!(created.iter().filter(|status| **status == 412).count(), 5, "{created:?}");
    let stale = header(&dav.get("f"), "etag").to_owned();
    let fresh = header(&dav.send("PUT", "f", &[], "0"), "etag").to_owned();
    assert_eq!(dav.status("GET", "f", &[("if-none-match", &fresh)]), 304);
    assert_eq!(put_if("if-match", &stale), 412);
    assert_eq!(dav.status("DELETE", "f", &[("if-match", &stale)]), 412);
    assert_eq!(put_if("if-unmodified-since", "Sat, 01 Jan 2000 00:00:00 GMT"), 412);
    assert_eq!(
        [put_if("if-unmodified-since", "yesterday"), put_if("if-none-match", "\"")],
        [400; 2]
    );

    in_parallel(6, |_| {
        for _ in 0..5 {
            while {
                let seen = dav.get("f");
                let next = (seen.text().parse::<u32>().unwrap() + 1).to_string();
                dav.send("PUT", "f", &[("if-match", header(&seen, "etag"))], &next).status == 412
            } {}
        }
    });
    let seen = dav.get("f");
    assert_eq!(seen.text(), "30");
    assert_eq!(put_if("if-unmodified-since", header(&seen, "last-modified")), 204);

    let conditional = dav.begin_put("f", &[("if-match", header(&dav.get("f"), "etag"))]);
    let (plain, shadowed) = (dav.begin_put("f", &[]), dav.begin_put("d", &[]));
    dav.begin_put("f", &[]).hang_up();
    assert_eq!(dav.get("f").text(), "conditional");
    assert_eq!(dav.put("f", "meanwhile"), 204);
    server.client().put_file(&uuid, "d/inner", "kept");
    assert_eq!([conditional.finish(), shadowed.finish()], [412, 405]);
    assert_eq!([dav.get("f").text(), dav.get("d/inner").text()], ["meanwhile", "kept"]);
    assert_eq!((plain.finish(), dav.get("f").body.len()), (204, BEGUN));
}

#[test]
fn new_files_overwrites_and_refusals_at_once_each_get_their_own_answer() {
    let (server, uuid, dav) = start();
    assert_eq!(dav.status("MKCOL", "dir", &[]), 201);
    let mut expected = tree([("dir/", ""), ("dir/kept", "kept")]);
    dav.put("dir/kept", "kept");
    let answers = in_parallel(8, |n| {
        let (own, lost) = (format!("dir/{n}"), format!("absent/{n}"));
        [(&*own, "old"), ("dir", "file"), (&own, "new"), (&lost, "lost")]
            .map(|(path, text)| dav.put(path, text))
    });
    assert_eq!(answers, [[201, 405, 204, 409]; 8]);
    expected.extend((0..8).map(|n| (format!("dir/{n}"), "new".into())));
    assert_same_tree(&server.client().tree(&uuid), &expected);
}

#[test]
fn an_upload_that_outlasts_its_first_block_s_signature_is_refused() {
    let server = Server::with(&Store::default(), Flavor::Ours, |it| it.arg("--signature-ttl=1"));
    let dav = Dav::new(&server, &server.client().new_collection());
    let mut upload = dav.begin_put("slow", &[]);
    upload.send(Ok(vec![0xee; 48 << 20]));
    let blocks = server.store.path().join("blocks");
    let is_block = |file: walkdir::DirEntry| file.file_name().len() == 32;
    eventually("a block is stored", || {
        walkdir::WalkDir::new(&blocks).into_iter().flatten().any(is_block)
    });
    std::thread::sleep(std::time::Duration::from_secs(3));
    assert_eq!((upload.finish(), dav.get("slow").status), (408, 404));
}

/// At full size the uploads overflow the server's memory, which then packs their pieces.
#[test]
fn uploads_to_different_collections_share_no_block() {
    let server = Server::start(Flavor::Ours);
    let users = [Endpoint::clone(&server), server.new_user("guest").1];
    let uuids = users.each_ref().map(|user| user.client().new_collection());
    let davs = [0, 1].map(|index| Dav::as_user(&server, &users[index], &uuids[index]));
    let uploads = in_parallel(sized(2, 24), |number| {
        let mut upload = davs[number % 2].begin_put(&number.to_string(), &[]);
        upload.send(Ok(vec![number as u8; 1 << 20]));
        upload
    });
    uploads.into_iter().for_each(|upload| assert_eq!(upload.finish(), 201));
    let [ours, theirs] = [0, 1].map(|index| {
        let manifest = users[index].client().manifest(&uuids[index]);
        HashSet::<_>::from_iter(
            manifest.split(' ').filter_map(|word| Some(word.split_once("+A")?.0.to_owned())),
        )
    });
    assert!(!ours.is_empty() && ours.is_disjoint(&theirs));
}

#[test]
fn properties_set_at_once_outlast_an_upload_and_leave_the_hash_alone() {
    let (server, uuid, dav) = start();
    dav.put("f", "one");
    let hash = server.client().portable_data_hash(&uuid);
    let set = |index: usize, value: &str| {
        let prop = format!("<prop><p{index} xmlns='urn:test'>{value}</p{index}></prop>");
        dav.send(
            "PROPPATCH",
            "f",
            &[],
            &format!("<propertyupdate xmlns='DAV:'><set>{prop}</set></propertyupdate>"),
        )
        .status
    };
    assert_eq!(set(0, "outdated"), 207);
    let upload = dav.begin_put("f", &[]);
    assert_eq!(in_parallel(8, |index| set(index, "kept")), [207; 8]);
    assert_eq!([8, 9].map(|index| set(index, &"v".repeat(40_000))), [207, 507]);
    assert_eq!(server.client().portable_data_hash(&uuid), hash);
    assert_eq!(upload.finish(), 204);
    assert_eq!(dav.send("PROPFIND", "", &[("depth", "1")], "").text().matches(">kept<").count(), 8);
}

#[test]
fn a_browser_runs_nothing_that_is_stored() {
    let (_server, _, dav) = start();
    dav.put("%3Cscript%3E%22.html", "<script>alert(1)</script>");
    let (page, index) = (dav.get("%3Cscript%3E%22.html"), dav.get(""));
    assert_eq!(header(&page, "content-disposition"), "attachment");
    for reply in [&page, &index] {
        assert!(header(reply, "content-security-policy").starts_with("sandbox;"));
        assert_eq!(header(reply, "x-content-type-options"), "nosniff");
    }
    assert!(index.text().contains("&lt;script&gt;") && !index.text().contains("<script>"));
}

#[test]
fn a_token_in_the_query_stays_out_of_the_log() {
    let server = Server::with(&Store::default(), Flavor::Ours, |it| it.env("KEEPFS_LOG", "debug"));
    let dav = Dav::new(&server, &server.client().new_collection());
    assert_eq!(dav.status("UNHEARD", &format!("f?api_token={}", server.token), &[]), 501);
    assert!(!server.process.log().contains(&server.token));
}

#[test]
fn a_user_reaches_only_what_is_theirs_or_shared() {
    let (server, uuid, dav) = start();
    dav.put("f", "secret");
    let (guest_uuid, user) = server.new_user("guest");
    let guest = Dav::as_user(&server, &user, &uuid);
    let statuses = |dav: &Dav, methods: &str| {
        let destination = [("destination", &*dav.url("g"))];
        let mut all =
            Vec::from_iter(methods.split(' ').map(|it| dav.status(it, "f", &destination)));
        all.dedup();
        all
    };
    let (reads, writes) =
        ("GET HEAD OPTIONS PROPFIND", "PUT DELETE MKCOL COPY MOVE PROPPATCH LOCK UNLOCK");
    assert_eq!([reads, writes].map(|methods| statuses(&guest, methods)), [[404]; 2]);
    let hash = server.client().portable_data_hash(&uuid);
    assert_eq!(statuses(&Dav::as_user(&server, &user, &hash), reads), [404]);

    let link = json!({"link_class": "permission", "name": "can_read", "tail_uuid": guest_uuid, "head_uuid": uuid});
    server.client().create("link", link);
    assert_eq!((guest.get("f").text(), statuses(&guest, writes)), ("secret".into(), vec![403]));

    let token =
        user.client().get("api_client_authorizations/current")["uuid"].as_str().unwrap().to_owned();
    Reply::to(user.client().request("DELETE", &format!("api_client_authorizations/{token}"))).ok();
    assert_eq!([reads, writes].map(|methods| statuses(&guest, methods)), [[401]; 2]);
    assert!(header(&guest.get("f"), "www-authenticate").starts_with("Basic"));
    assert_eq!(dav.get("f").text(), "secret");
}
