//! The work that every server process does in the background. None of it minds running twice.

use std::time::Duration;

use super::db::{SECOND, now, sql};
use super::events::REPLAYED_FOR;
use super::{Result, Server};

const INTERVAL: Duration = Duration::from_secs(30);
/// A block that came with a commit is often read soon after, or replaced.
const MOVED_AFTER: i64 = 60 * SECOND;
/// A collection that did not end is started again after this long.
const RETRIED_AFTER: i64 = 3600 * SECOND;
const COLLECTED_EVERY: i64 = 24 * 3600 * SECOND;

pub async fn run(server: Server) {
    // With short signatures, garbage comes due sooner.
    let interval = INTERVAL.min(Duration::from_secs(server.signature_ttl.into()));
    loop {
        tokio::time::sleep(interval).await;
        for outcome in [tidy(&server).await, collect_if_due(&server).await] {
            if let Err(error) = outcome {
                tracing::warn!("the store's upkeep failed, and will be tried again: {error}");
            }
        }
    }
}

async fn tidy(server: &Server) -> Result<()> {
    server.volume.tidy().await?;
    let mut transaction = server.db.write().await?;
    // The newest stays, or SQLite would give out its number again.
    transaction.defer(sql!(
        "DELETE FROM notices WHERE id < coalesce(
             (SELECT id FROM notices WHERE created_at > ? ORDER BY id LIMIT 1),
             (SELECT max(id) FROM notices))",
        now() - REPLAYED_FOR
    ));
    if transaction.is_postgres() {
        transaction.defer(sql!(
            "DELETE FROM uuid_locks WHERE uuid IN (SELECT uuid FROM uuid_locks FOR UPDATE SKIP LOCKED)"
        ));
    }
    transaction.commit().await?;
    let settled = now() - MOVED_AFTER;
    while server.move_blocks_to_volume(settled).await? {}
    Ok(())
}

async fn collect_if_due(server: &Server) -> Result<()> {
    let every = COLLECTED_EVERY.min(i64::from(server.signature_ttl) * SECOND);
    let (due, lease) = (now() - every, RETRIED_AFTER.min(every));
    let take_turn =
        sql!("UPDATE store SET collected_at = ? WHERE collected_at < ?", due + lease, due);
    if server.db.execute(take_turn).await? > 0 {
        let collected = server.collect_garbage().await?;
        server.db.execute(sql!("UPDATE store SET collected_at = ?", now())).await?;
        server.metrics.blocks_collected.inc_by(collected.blocks);
        if collected.blocks > 0 {
            tracing::info!("garbage collection {collected}");
        }
    }
    Ok(())
}
