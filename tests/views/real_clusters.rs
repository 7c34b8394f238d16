//! What an Arvados cluster may do and `keepfs serve --stock` does not, played by stand-ins.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;
use std::{fs, io};

use axum::body::Body;
use axum::extract::WebSocketUpgrade;
use axum::extract::ws::Message;
use axum::http::StatusCode;
use axum::routing::{any, get};
use axum::{Json, Router};
use futures::stream;
use keepfs::arvados::{Api, Event, Events, Method, Resend, Retry, Settings};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::time::{sleep, timeout};

use crate::Project;
use crate::support::files::*;
use crate::support::wait::hang_limit;
use crate::support::{Fault, Flavor, Mount, Proxy};

/// A client of a server that has these routes beside its discovery document.
async fn client_of(routes: Router) -> Api {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let host = listener.local_addr().unwrap();
    let websocket = format!("ws://{host}/websocket");
    let document = json!({"uuidPrefix": "zzzzz", "maxRequestSize": 0, "websocketUrl": websocket});
    let routes = routes.route("/discovery/v1/apis/arvados/v1/rest", get(Json(document)));
    tokio::spawn(axum::serve(listener, routes).into_future());
    let settings = Settings::new(format!("http://{host}").parse().unwrap(), "secret".into());
    Api::connect(&settings, 2).await.unwrap()
}

async fn update(api: &Api) -> Result<Value, keepfs::arvados::Error> {
    api.send(Method::PUT, "record", &json!({"collection": {}}), Resend::IfUnsent).await
}

#[tokio::test]
async fn a_request_size_of_zero_is_no_limit() {
    let api = client_of(Router::new().route("/arvados/v1/record", any("true"))).await;
    assert_eq!(update(&api).await, Ok(json!(true)));
}

#[tokio::test]
async fn the_cause_of_an_error_outlasts_the_url_before_it() {
    let url = format!("//railsapi.internal/arvados/v1/groups?filters={}", "%22".repeat(330));
    let errors = json!({"errors": [format!("request failed: {url}: 422: Invalid attribute")]});
    let refuse = any((StatusCode::UNPROCESSABLE_ENTITY, Json(errors)));
    let api = client_of(Router::new().route("/arvados/v1/record", refuse)).await;
    let error = update(&api).await.unwrap_err();
    assert!(error.to_string().contains("Invalid attribute"), "{error}");
}

#[tokio::test]
async fn only_a_503_that_is_really_empty_lets_an_update_be_sent_again() {
    let requests = Arc::new(AtomicUsize::new(0));
    let counter = requests.clone();
    let refuse = any(async move || {
        let broken = stream::once(async {
            // The head leaves meanwhile.
            sleep(Duration::from_millis(20)).await;
            Err::<String, _>(io::Error::other("broken"))
        });
        let is_first = counter.fetch_add(1, SeqCst) == 0;
        let body = if is_first { Body::empty() } else { Body::from_stream(broken) };
        (StatusCode::SERVICE_UNAVAILABLE, body)
    });
    let api = client_of(Router::new().route("/arvados/v1/record", refuse)).await;
    assert!(update(&api).await.unwrap_err().may_have_applied());
    assert_eq!(requests.load(SeqCst), 2);
}

#[tokio::test]
async fn pages_that_do_not_move_on_are_an_error() {
    let page = get(Json(json!({"items": [{"name": "tag"}]})));
    let api = client_of(Router::new().route("/arvados/v1/links", page)).await;
    let error = api.list_all::<Value>("links", "name", json!({})).await.err().unwrap();
    assert!(error.to_string().contains("pages"), "{error}");
}

/// Arvados reads nothing more from a client, not even a ping, until it has replayed its log.
#[tokio::test]
async fn events_flow_again_after_a_drop_without_waiting_for_a_replay() {
    let websocket = get(async |upgrade: WebSocketUpgrade| {
        upgrade.on_upgrade(async |mut socket| {
            let request = socket.recv().await.unwrap().unwrap().into_data();
            socket.send(Message::text(r#"{"status": 200}"#)).await.unwrap();
            if serde_json::from_slice::<Value>(&request).unwrap()["last_log_id"].is_u64() {
                return std::future::pending().await;
            }
            let event = json!({"id": 7, "object_uuid": "zzzzz-4zz18-000000000000000"});
            socket.send(Message::text(event.to_string())).await.unwrap();
        })
    });
    let events = Events::start(&client_of(Router::new().route("/websocket", websocket)).await);
    let mut heard = events.subscribe();
    for _connection in 0..2 {
        let mut next = async || timeout(hang_limit(), heard.recv()).await.unwrap().unwrap();
        assert_eq!(next().await, Event::Gap);
        assert!(matches!(next().await, Event::Changed { .. }));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_long_queue_at_the_start_is_waited_out() {
    let server = crate::support::Server::start(Flavor::Stock);
    let proxy = Proxy::start(&server);
    proxy.times(1, |_| true, Fault::DelayRequest(hang_limit()));
    let mut settings = Settings::new(proxy.url().parse().unwrap(), proxy.token.clone());
    settings.insecure = true;
    let retry = Retry { retries: 10, patience: Duration::from_millis(300) };
    assert_eq!(Api::connect_with(&settings, retry).await.err(), None);
    assert_eq!(proxy.faults(), 1);
}

#[test]
fn a_project_of_another_cluster_is_shown_and_stores_nothing() {
    let project = Project::new(Flavor::Stock);
    project.add_collection("data");
    let proxy = Proxy::start(&project.site.endpoint);
    let routed = format!("cluster_id={}", &project.uuid[..5]);
    proxy.set(move |request| match &request.path {
        path if path.starts_with("/discovery/") => {
            Some(Fault::Edit(|document| document["uuidPrefix"] = json!("other")))
        }
        // The controller splits a list among clusters only if it has no filter but the uuids.
        path if path.contains("/groups?") && !path.contains(&routed) => Some(Fault::Status(400)),
        _ => None,
    });
    let mount = Mount::start(&proxy, &["--read-write"]);
    let remote = mount.join("by_id").join(&project.uuid);
    assert_eq!(text(remote.join("data/file")), "data");
    assert_eq!(errno(fs::create_dir(remote.join("new"))), Some(Errno::ROFS));
    assert_eq!(errno(write(remote.join("data/new"), "text")), Some(Errno::ROFS));
    // The user is the other cluster's too, as with a shared login.
    fs::create_dir(mount.join("home").join(&project.uuid)).unwrap();
}
