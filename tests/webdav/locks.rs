//! LOCK keeps others out: on every server process, during an upload, and against `flock`.

use serde_json::json;

use crate::methods::start;
use crate::support::files::open;
use crate::support::{Flavor, Mount, Postgres, Server, Store, eventually, in_parallel};
use crate::{Dav, header};

/// The If header that submits the new lock, unless it was refused.
fn lock(dav: &Dav, path: &str, scope: &str, headers: &[(&str, &str)]) -> Option<String> {
    let body = format!(
        "<lockinfo xmlns='DAV:'><lockscope><{scope}/></lockscope><locktype><write/></locktype></lockinfo>"
    );
    let reply = dav.send("LOCK", path, headers, &body);
    (reply.status != 423).then(|| format!("({})", header(&reply.ok(), "lock-token")))
}

fn unlock(dav: &Dav, path: &str, condition: &str) -> u16 {
    dav.status("UNLOCK", path, &[("lock-token", condition.trim_matches(['(', ')']))])
}

#[test]
fn a_lock_holds_on_every_process_of_sqlite() {
    across_processes(&Store::default());
}

#[test]
fn a_lock_holds_on_every_process_of_postgres() {
    let postgres = Postgres::start();
    across_processes(&Store::default().on_postgres(&postgres));
}

fn across_processes(store: &Store) {
    let servers = [(); 2].map(|()| Server::on(store, Flavor::Ours));
    let uuid = servers[0].client().new_collection();
    let davs = servers.each_ref().map(|server| Dav::new(server, &uuid));
    let [one, other] = &davs;
    one.status("MKCOL", "é", &[]);
    one.put("é/f", "old");

    let taken =
        in_parallel(8, |index| lock(&davs[index % 2], ["é", "é/f"][index / 4], "exclusive", &[]));
    let [held] = &Vec::from_iter(taken.into_iter().flatten())[..] else { panic!("not one lock") };
    assert_eq!(
        [one.put("é/f", ""), other.put("é/f", ""), other.status("DELETE", "é", &[])],
        [423; 3]
    );
    assert_eq!(other.put("éé", "beside"), 201);
    assert_eq!(other.send("PUT", "é/f", &[("if", held)], "new").status, 204);
    assert_eq!(unlock(other, "é/f", held), 204);
    assert_eq!(one.send("PUT", "é/f", &[("if", held)], "stale").status, 412);

    let upload = other.begin_put("é/f", &[]);
    lock(one, "é/f", "exclusive", &[("timeout", "Second-2")]).unwrap();
    assert_eq!((upload.finish(), one.get("é/f").text()), (423, "new".into()));
    eventually("the lock times out", || other.put("é/f", "") == 204);

    let listing = lock(one, "é", "exclusive", &[("depth", "0")]).unwrap();
    assert_eq!(
        [other.put("é/f", ""), other.put("é/g", ""), other.status("DELETE", "é/f", &[])],
        [204, 423, 423]
    );
    assert_eq!(other.status("DELETE", "é", &[("if", &listing)]), 204);
    assert_eq!(one.status("MKCOL", "é", &[]), 201);
}

#[test]
fn a_lock_is_its_user_s_and_keeps_flock_out() {
    let (server, uuid, dav) = start();
    let (guest_uuid, user) = server.new_user("guest");
    let link = json!({"link_class": "permission", "name": "can_write", "tail_uuid": guest_uuid, "head_uuid": uuid});
    server.client().create("link", link);
    let guest = Dav::as_user(&server, &user, &uuid);
    let held = lock(&dav, "f", "exclusive", &[]).unwrap();
    assert_eq!(
        [guest.status("PUT", "f", &[("if", &held)]), unlock(&guest, "f", &held)],
        [423, 409]
    );
    let session = held.trim_end_matches([')', '>']).rsplit(':').next().unwrap();
    let renewal = format!("/keepfs/v1/tokens/sessions/{session}");
    assert_eq!(dav.client.call("PUT", &renewal, &json!({})).status, 410);

    let mount = Mount::collection(&server, &uuid);
    let file = open(mount.join("f"));
    assert!(file.try_lock_shared().is_err());
    assert_eq!(unlock(&dav, "f", &held), 204);
    file.lock_shared().unwrap();
    assert_eq!(dav.status("DELETE", "f", &[]), 204);
    assert!(lock(&dav, "f", "exclusive", &[]).is_none() && dav.get("f").status == 404);
    assert!(lock(&dav, "f", "shared", &[]).is_some());
}
