//! Blocks as objects in S3.

use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as Key};
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{ClientConfigKey, ObjectStoreExt, RetryConfig};
use tokio::sync::{Semaphore, SemaphorePermit};
use url::Url;

use super::Chunks;
use crate::server::{Error, Result};

/// An upload is held in memory until its MD5 has matched. More than this many bytes wait their turn.
const MEMORY: usize = 512 << 20;

pub struct Bucket {
    pub url: Url,
    objects: PrefixStore<AmazonS3>,
    memory: Semaphore,
}

impl Bucket {
    /// The endpoint, region and credentials come from the `AWS_` variables.
    pub fn at(url: Url) -> Result<Self> {
        // Our clients retry too, and a request should fail before they give up on it.
        let retry = RetryConfig {
            max_retries: 4,
            retry_timeout: Duration::from_secs(30),
            ..Default::default()
        };
        let builder = AmazonS3Builder::from_env()
            .with_bucket_name(url.host_str().unwrap_or_default())
            // The default of 30 s would cut off a client that reads a block slowly.
            .with_config(Key::Client(ClientConfigKey::Timeout), "600s")
            .with_retry(retry);
        // With none of these, the library would ask the cloud's metadata address.
        let has = |key| builder.get_config_value(&key).is_some_and(|value| !value.is_empty());
        let has_role = has(Key::WebIdentityTokenFile) && has(Key::RoleArn);
        if !(has(Key::AccessKeyId) || has_role || has(Key::MetadataEndpoint)) {
            return Err(Error::Setup(format!(
                "{url} needs credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or \
                 AWS_WEB_IDENTITY_TOKEN_FILE and AWS_ROLE_ARN, or AWS_METADATA_ENDPOINT"
            )));
        }
        let prefix = Path::from_url_path(url.path()).map_err(object_store::Error::from)?;
        let objects = PrefixStore::new(builder.build()?, prefix);
        Ok(Self { url, objects, memory: Semaphore::new(MEMORY) })
    }

    pub async fn reserve(&self, bytes: usize) -> Result<SemaphorePermit<'_>> {
        self.memory.acquire_many(bytes as u32).await.map_err(|_| Error::Interrupted)
    }

    pub async fn put(&self, name: &str, chunks: Vec<Bytes>) -> Result<()> {
        self.objects.put(&name.into(), chunks.into_iter().collect()).await?;
        Ok(())
    }

    pub async fn get(&self, name: &str) -> Result<Option<Chunks>> {
        let object = unless_absent(self.objects.get(&name.into()).await)?;
        Ok(object.map(|object| object.into_stream().err_into().boxed()))
    }

    pub async fn remove(&self, name: &str) -> Result<()> {
        unless_absent(self.objects.delete(&name.into()).await).map(drop)
    }
}

fn unless_absent<T>(outcome: object_store::Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(object_store::Error::NotFound { .. }) => Ok(None),
        outcome => Ok(Some(outcome?)),
    }
}
