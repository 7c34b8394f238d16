//! Where the bytes of blocks lie: a directory or an S3 bucket.

use std::fmt;
use std::path::PathBuf;

use bytes::Bytes;
use futures::TryStreamExt;
use tokio::sync::SemaphorePermit;
use url::Url;

use super::Chunks;
use super::bucket::Bucket;
use super::directory::{Directory, NewFile};
use crate::manifest::Digest;
use crate::server::{Error, Result};

/// Names the store to which the volume belongs.
const CLAIM: &str = "keepfs-store";

pub enum Volume {
    Directory(Directory),
    Bucket(Bucket),
}

/// A block on its way in. Dropped, it leaves nothing behind.
pub enum Upload<'a> {
    File(NewFile<'a>),
    Object { bucket: &'a Bucket, chunks: Vec<Bytes>, _memory: SemaphorePermit<'a> },
}

fn name_of(md5: Digest) -> String {
    format!("{:02x}/{md5}", md5.0[0])
}

impl Volume {
    pub fn directory(path: PathBuf) -> Self {
        Self::Directory(Directory(path))
    }

    pub fn at(url: &str) -> Result<Self> {
        let expected = "the URL of the blocks must be s3://BUCKET[/PREFIX] or file:///PATH";
        let malformed = || Error::Setup(expected.into());
        let url = Url::parse(url).map_err(|_| malformed())?;
        match url.scheme() {
            _ if url.query().is_some() || url.fragment().is_some() => Err(malformed()),
            "file" => url.to_file_path().map(Self::directory).map_err(|()| malformed()),
            "s3" if url.has_host() && url.username().is_empty() => {
                Bucket::at(url).map(Self::Bucket)
            }
            _ => Err(malformed()),
        }
    }

    /// For a block of at most `size` bytes.
    pub async fn upload(&self, size: usize) -> Result<Upload<'_>> {
        Ok(match self {
            Self::Directory(directory) => Upload::File(directory.new_file()),
            Self::Bucket(bucket) => {
                Upload::Object { bucket, chunks: Vec::new(), _memory: bucket.reserve(size).await? }
            }
        })
    }

    pub async fn write(&self, md5: Digest, chunks: Vec<Bytes>) -> Result<()> {
        self.put(&name_of(md5), chunks).await
    }

    pub async fn read(&self, md5: Digest) -> Result<Option<Chunks>> {
        self.get(&name_of(md5)).await
    }

    /// A block that is not there is no error.
    pub async fn remove(&self, md5: Digest) -> Result<()> {
        match self {
            Self::Directory(directory) => directory.remove(&name_of(md5)).await,
            Self::Bucket(bucket) => bucket.remove(&name_of(md5)).await,
        }
    }

    /// Removes what the uploads of a killed process left.
    pub async fn tidy(&self) -> Result<()> {
        match self {
            Self::Directory(directory) => directory.tidy().await,
            Self::Bucket(_) => Ok(()),
        }
    }

    /// The total and the free bytes.
    pub async fn space(&self) -> Result<(u64, u64)> {
        /// A bucket has no size, and programs that see none free refuse to write.
        const PLENTY: u64 = 1 << 50;
        match self {
            Self::Directory(directory) => directory.space().await,
            Self::Bucket(_) => Ok((PLENTY, PLENTY)),
        }
    }

    pub async fn claimant(&self) -> Result<Option<String>> {
        let Some(chunks) = self.get(CLAIM).await? else { return Ok(None) };
        let bytes = chunks.try_collect::<Vec<_>>().await?.concat();
        Ok(Some(String::from_utf8_lossy(&bytes).trim().to_owned()))
    }

    pub async fn claim(&self, id: &str) -> Result<()> {
        self.put(CLAIM, vec![format!("{id}\n").into()]).await
    }

    pub async fn require_unclaimed(&self) -> Result<()> {
        match self.claimant().await? {
            Some(_) => Err(self.taken()),
            None => Ok(()),
        }
    }

    pub async fn require_claimed_by(&self, id: &str) -> Result<()> {
        match self.claimant().await? {
            Some(claimant) if claimant == id => Ok(()),
            Some(_) => Err(self.taken()),
            None => Err(Error::Setup(format!(
                "{self} does not hold this store's blocks: give every process the same --blocks"
            ))),
        }
    }

    fn taken(&self) -> Error {
        Error::Setup(format!("{self} holds the blocks of a store with another database"))
    }

    async fn put(&self, name: &str, chunks: Vec<Bytes>) -> Result<()> {
        match self {
            Self::Directory(directory) => {
                let mut file = directory.new_file();
                for chunk in chunks {
                    file.write(chunk).await?;
                }
                file.flush().await?;
                file.publish(name).await
            }
            Self::Bucket(bucket) => bucket.put(name, chunks).await,
        }
    }

    async fn get(&self, name: &str) -> Result<Option<Chunks>> {
        match self {
            Self::Directory(directory) => directory.get(name).await,
            Self::Bucket(bucket) => bucket.get(name).await,
        }
    }
}

impl fmt::Display for Volume {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Directory(Directory(path)) => write!(formatter, "{path:?}"),
            Self::Bucket(bucket) => write!(formatter, "{}", bucket.url),
        }
    }
}

impl Upload<'_> {
    pub async fn write(&mut self, chunk: Bytes) -> Result<()> {
        match self {
            Self::File(file) => return file.write(chunk).await,
            Self::Object { chunks, .. } => chunks.push(chunk),
        }
        Ok(())
    }

    /// Call after the last write.
    pub async fn flush(&mut self) -> Result<()> {
        match self {
            Self::File(file) => file.flush().await,
            Self::Object { .. } => Ok(()),
        }
    }

    /// Takes the place of an earlier copy, which may be damaged.
    pub async fn publish(self, md5: Digest) -> Result<()> {
        match self {
            Self::File(file) => file.publish(&name_of(md5)).await,
            Self::Object { bucket, chunks, _memory } => bucket.put(&name_of(md5), chunks).await,
        }
    }
}
