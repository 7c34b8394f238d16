//! The HTTP API as another program would use it, and who may use what.

use serde_json::{Value, json};

use crate::support::{Client, Flavor, Reply, Server, eventually, in_parallel};

fn open(client: &Client, lease_seconds: u64) -> String {
    let body = json!({ "lease_seconds": lease_seconds });
    let reply = client.call("POST", "/keepfs/v1/tokens/sessions", &body).ok().json();
    reply["session"].as_str().unwrap().to_owned()
}

fn on_session(client: &Client, method: &str, session: &str) -> u16 {
    Reply::to(client.request(method, &format!("/keepfs/v1/tokens/sessions/{session}"))).status
}

fn ask(client: &Client, verb: &str, session: &str, more: &Value) -> Reply {
    let mut body = json!({"session": session, "name": "job", "locks": [{"mode": "exclusive"}]});
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    client.call("POST", &format!("/keepfs/v1/tokens/{verb}"), &body)
}

fn status(reply: Reply) -> Value {
    reply.ok().json()["statuses"][0].clone()
}

#[test]
fn a_program_queues_waits_and_is_served_when_a_lease_runs_out() {
    let server = Server::start(Flavor::Ours);
    let (client, plain) = (server.client(), json!({}));
    let (first, second) = (open(&client, 2), open(&client, 60));
    assert_eq!(status(ask(&client, "claim", &first, &plain)), "granted");
    assert_eq!(status(ask(&client, "claim", &second, &plain)), "busy");
    assert_eq!(status(ask(&client, "wait", &second, &plain)), "busy");
    assert_eq!(ask(&client, "test", &second, &plain).json()["blocker"]["mode"], "exclusive");
    assert_eq!(status(ask(&client, "claim", &second, &json!({"queue": true}))), "queued");
    assert_eq!(status(ask(&client, "wait", &second, &plain)), "granted");
    assert_eq!(on_session(&client, "PUT", &first), 410);
    assert_eq!(ask(&client, "claim", &first, &plain).status, 410);

    assert_eq!(ask(&client, "claim", &second, &json!({"epoch": 2})).status, 200);
    assert_eq!(ask(&client, "claim", &second, &json!({"epoch": 1, "locks": []})).status, 410);
    assert_eq!(on_session(&client, "DELETE", &second), 200);
    let racers = in_parallel(8, |_| status(ask(&client, "claim", &open(&client, 60), &plain)));
    assert_eq!(racers.iter().filter(|status| *status == "granted").count(), 1);
}

#[test]
fn bad_requests_are_told_what_is_wrong() {
    let server = Server::start(Flavor::Ours);
    let client = server.client();
    let session = open(&client, 60);
    let backwards = json!([{"mode": "shared", "range": {"start": 1, "end": 0}}]);
    for (more, expected) in [
        (json!({"name": ""}), "name"),
        (json!({"locks": [{"mode": "mine"}]}), "mine"),
        (json!({"locks": backwards}), "ends before"),
        (json!({"locks": vec![json!({"mode": "shared"}); 1025]}), "1024"),
        (json!({"qeueu": true}), "qeueu"),
        (json!({"collection": "results\0"}), "not the uuid"),
    ] {
        let reply = ask(&client, "claim", &session, &more);
        assert!(reply.status == 400 && reply.text().contains(expected), "{reply:?}");
    }
    assert_eq!(ask(&client, "claim", "no\0such", &json!({})).status, 410);
    let reply = client.call("POST", "/keepfs/v1/tokens/sessions", &json!({"lease_seconds": 0}));
    assert!(reply.status == 400 && reply.text().contains("3600"), "{reply:?}");
}

#[test]
fn a_user_reaches_only_tokens_that_are_theirs_or_shared() {
    let server = Server::start(Flavor::Ours);
    let (guest_uuid, guest) = server.new_user("guest");
    let (owner, guest) = (server.client(), guest.client());
    let uuid = owner.new_collection();
    let (plain, shared) = (json!({}), json!({"collection": uuid}));
    let (ours, theirs) = (open(&owner, 60), open(&guest, 60));
    assert_eq!(status(ask(&owner, "claim", &ours, &plain)), "granted");
    assert_eq!(status(ask(&guest, "claim", &theirs, &plain)), "granted");

    let stranger = server.with_token("mistyped").client();
    assert_eq!(stranger.call("POST", "/keepfs/v1/tokens/sessions", &plain).status, 401);
    let link = |name| json!({"link_class": "permission", "name": name, "tail_uuid": guest_uuid, "head_uuid": uuid});
    owner.create("link", link("can_read"));
    for (client, expected) in [(&guest, 410), (&stranger, 401)] {
        assert_eq!(["PUT", "DELETE"].map(|verb| on_session(client, verb, &ours)), [expected; 2]);
        for verb in ["claim", "wait", "test"] {
            assert_eq!(ask(client, verb, &ours, &plain).status, expected);
            assert_eq!(ask(&guest, verb, &theirs, &shared).status, 403);
        }
    }

    let grant = owner.create("link", link("can_write"));
    assert_eq!(status(ask(&guest, "claim", &theirs, &shared)), "granted");
    assert_eq!(status(ask(&owner, "claim", &ours, &shared)), "busy");
    Reply::to(owner.request("DELETE", &format!("links/{grant}"))).ok();
    eventually("a renewal gives up what is no longer shared", || {
        assert_eq!(on_session(&guest, "PUT", &theirs), 200);
        status(ask(&owner, "claim", &ours, &shared)) == "granted"
    });
}
