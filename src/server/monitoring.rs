//! The health check, and metrics for Prometheus.

use std::time::Duration;

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use axum::{Json, Router};
use prometheus_client::encoding::EncodeLabelSet;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use serde_json::json;

use super::db::sql;
use super::{Caller, Error, Result, Server, is_webdav};

const HEALTH_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct Answer {
    area: &'static str,
    status: u16,
}

pub struct Metrics {
    registry: Registry,
    requests: Family<Answer, Histogram, fn() -> Histogram>,
    pub commits: Counter,
    pub bytes_stored: Counter,
    pub bytes_served: Counter,
    pub blocks_collected: Counter,
}

impl Metrics {
    pub fn new() -> Self {
        let mut registry = Registry::with_prefix("keepfs");
        let mut counter = |name: &str, help: &str| {
            let counter = Counter::default();
            registry.register(name, help, counter.clone());
            counter
        };
        let commits = counter("commits", "Updates that changed a collection");
        let bytes_stored = counter("block_bytes_stored", "Bytes of blocks taken from clients");
        let bytes_served = counter("block_bytes_served", "Bytes of blocks sent to clients");
        let blocks_collected = counter("blocks_collected", "Blocks removed as garbage");
        let histogram: fn() -> Histogram = || Histogram::new(exponential_buckets(0.00025, 4.0, 10));
        let requests = Family::new_with_constructor(histogram);
        registry.register("request_seconds", "Time until the answer begins", requests.clone());
        Self { registry, requests, commits, bytes_stored, bytes_served, blocks_collected }
    }

    pub fn answered(&self, area: &'static str, status: StatusCode, took: Duration) {
        let answer = Answer { area, status: status.as_u16() };
        self.requests.get_or_create(&answer).observe(took.as_secs_f64());
    }
}

/// A label never quotes the path, which can hold a signature.
pub fn area_of(path: &str) -> &'static str {
    const AREAS: [(&str, &str); 8] = [
        ("/arvados/v1/collections", "collections"),
        ("/arvados/", "api"),
        ("/discovery/", "api"),
        ("/keepfs/v1/tokens", "tokens"),
        ("/keepfs/", "api"),
        ("/websocket", "events"),
        ("/_health/", "monitoring"),
        ("/metrics", "monitoring"),
    ];
    let other = if is_webdav(path) { "webdav" } else { "keep" };
    AREAS.iter().find(|(prefix, _)| path.starts_with(prefix)).map_or(other, |(_, area)| area)
}

pub fn routes() -> Router<Server> {
    Router::new().route("/_health/ping", get(health)).route("/metrics", get(metrics))
}

/// It needs no token, so it tells which part fails and leaves the cause to the log.
async fn health(State(server): State<Server>) -> impl IntoResponse {
    let database =
        async { server.db.query().fetch_one(sql!("SELECT cluster_id FROM store")).await.map(drop) };
    let blocks = async {
        server
            .volume
            .claimant()
            .await?
            .map(drop)
            .ok_or(Error::Damaged("the blocks are gone".into()))
    };
    let (database, blocks) = tokio::join!(
        tokio::time::timeout(HEALTH_TIMEOUT, database),
        tokio::time::timeout(HEALTH_TIMEOUT, blocks)
    );
    for (part, outcome) in [("the database", database), ("block storage", blocks)] {
        if let Err(error) = outcome.unwrap_or(Err(Error::Interrupted)) {
            tracing::warn!("{part} fails the health check: {error}");
            let answer = json!({"health": "ERROR", "error": format!("{part} does not answer")});
            return (StatusCode::SERVICE_UNAVAILABLE, Json(answer));
        }
    }
    (StatusCode::OK, Json(json!({"health": "OK"})))
}

async fn metrics(State(server): State<Server>, _: Caller) -> Result<impl IntoResponse> {
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &server.metrics.registry)
        .map_err(|_| Error::Interrupted)?;
    let format = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    Ok(([(header::CONTENT_TYPE, format)], text))
}
