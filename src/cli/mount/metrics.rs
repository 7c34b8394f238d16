//! A mount's status as Prometheus metrics.

use std::sync::Arc;
use std::{fmt, io};

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

use crate::fs::{Fs, Status};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Answers `GET /metrics` from now on.
pub fn serve(listener: std::net::TcpListener, fs: Arc<Fs>) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let listener = tokio::net::TcpListener::from_std(listener)?;
    let metrics = get(async move || ([(CONTENT_TYPE, OPEN_METRICS)], text(fs.status())));
    tokio::spawn(axum::serve(listener, Router::new().route("/metrics", metrics)).into_future());
    Ok(())
}

fn text(status: Status) -> String {
    let (mut registry, mut text) = (Registry::with_prefix("keepfs"), String::new());
    registry.register_collector(Box::new(Metrics(status)));
    prometheus_client::encoding::text::encode(&mut text, &registry).expect("a string takes all");
    text
}

/// Numbers only: the texts of a status name files.
#[derive(Debug)]
struct Metrics(Status);

impl Collector for Metrics {
    fn encode(&self, mut out: DescriptorEncoder) -> fmt::Result {
        let status @ Status { commits, blocks, calls, .. } = &self.0;
        let gauges = [
            ("uptime_seconds", "Time since the mount started", status.uptime as u64),
            ("open_files", "Files that are open", status.open_files),
            ("inodes", "Inodes in memory", status.inodes),
            ("pending_changes", "Changes that are not stored yet", commits.pending),
            ("memory_budget_bytes", "The memory for file data", blocks.memory_budget),
            ("unstored_bytes", "Written bytes in memory that Keep lacks", blocks.dirty_bytes),
            ("cached_bytes", "Blocks that are cached in memory", blocks.cached_bytes),
        ];
        let counters = [
            ("read_bytes", "Bytes that programs read", status.bytes_read),
            ("written_bytes", "Bytes that programs wrote", status.bytes_written),
            ("committed_changes", "Changes that were stored", commits.committed),
            ("commit_batches", "Updates that carried changes", commits.batches),
            ("conflicts", "Clashes with other writers", commits.conflicts),
            ("errors", "Failures that were logged", commits.errors),
            ("token_fallbacks", "Writes that went on without a token", commits.token_fallbacks),
            ("repacked_blocks", "Small blocks that were merged", commits.repacked_blocks),
            ("cache_hits", "Reads that needed no request", blocks.cache_hits),
            ("cache_misses", "Reads that waited for a block", blocks.cache_misses),
            ("keep_gets", "Blocks that were fetched", blocks.gets),
            ("keep_puts", "Blocks that were sent", blocks.puts),
            ("keep_received_bytes", "Bytes from Keep", blocks.bytes_received),
            ("keep_sent_bytes", "Bytes to Keep", blocks.bytes_sent),
        ];
        for (name, help, value) in gauges {
            out.encode_descriptor(name, help, None, MetricType::Gauge)?.encode_gauge(&value)?;
        }
        for (name, help, value) in counters {
            let mut metric = out.encode_descriptor(name, help, None, MetricType::Counter)?;
            metric.encode_counter::<NoLabelSet, _, u64>(&value, None)?;
        }
        let mut counts =
            out.encode_descriptor("calls", "Calls from the kernel", None, MetricType::Counter)?;
        for (call, totals) in calls {
            let labels = [("call", call.as_str())];
            counts
                .encode_family(&labels)?
                .encode_counter::<NoLabelSet, _, u64>(&totals.count, None)?;
        }
        let mut times = out.encode_descriptor(
            "call_seconds",
            "Time that calls took",
            None,
            MetricType::Counter,
        )?;
        for (call, totals) in calls {
            let labels = [("call", call.as_str())];
            times
                .encode_family(&labels)?
                .encode_counter::<NoLabelSet, _, u64>(&totals.seconds, None)?;
        }
        Ok(())
    }
}
