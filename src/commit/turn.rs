//! Waiting for the token of contended paths, so that writers take turns instead of retrying.

use std::ops::RangeInclusive;

use super::Error;
use super::change::Queued;
use super::context::PutMode;
use super::replica::Replica;
use crate::manifest::Digest;
use crate::tokens::{Key, Mode, Tokens};

/// Gives the token back when dropped.
pub(super) struct Turn {
    tokens: Tokens,
    key: Key,
    range: RangeInclusive<u64>,
}

/// A path is one byte of its collection's `commit` token. A batch takes the range that spans its
/// paths: one request, so two batches cannot deadlock.
fn span(batch: &[Queued]) -> RangeInclusive<u64> {
    let bytes = batch.iter().flat_map(|queued| queued.change.paths()).map(|path| {
        let [a, b, c, d, ..] = Digest::of(path.as_bytes()).0;
        u64::from(u32::from_be_bytes([a, b, c, d]))
    });
    let (first, last) =
        bytes.fold((u64::MAX, 0), |(first, last), at| (at.min(first), at.max(last)));
    first.min(last)..=last
}

/// None if the mode lets the batch go on without a token.
pub(super) async fn take(replica: &Replica, batch: &[Queued]) -> Result<Option<Turn>, Error> {
    let context = &replica.context;
    let key = Key {
        collection: Some(replica.id.clone()),
        name: "commit".into(),
        owner: rand::random::<u32>().into(),
    };
    let range = span(batch);
    match context.tokens.acquire(&key, range.clone(), Mode::Exclusive, true).await {
        Ok(()) => Ok(Some(Turn { tokens: context.tokens.clone(), key, range })),
        Err(error) if context.options.put_mode == PutMode::MandateToken => {
            Err(Error::NoToken(error.to_string()))
        }
        Err(error) => {
            tracing::warn!("committing to {} without a token: {error}", replica.id);
            context.stats.lock().token_fallbacks += 1;
            Ok(None)
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let (tokens, key, range) = (self.tokens.clone(), self.key.clone(), self.range.clone());
        tokio::spawn(async move { tokens.release(&key, range).await });
    }
}
