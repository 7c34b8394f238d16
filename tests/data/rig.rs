//! A server behind a proxy, and block layers that use it.

use std::path::Path;

use bytes::Bytes;
use keepfs::arvados::{Api, Keep, Placement, Settings};
use keepfs::blocks::{Blocks, Content, DiskCache, Draft, Error, Options, Part, Reader};
use keepfs::manifest::{Extent, Locator};

use crate::support::proxy::Request;
use crate::support::{Endpoint, Flavor, Proxy, Server, random_bytes};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

pub struct Rig {
    pub proxy: Proxy,
    pub server: Server,
}

pub async fn connect(endpoint: &Endpoint, options: Options) -> Blocks {
    api_and_blocks(endpoint, options).await.1
}

pub async fn api_and_blocks(endpoint: &Endpoint, options: Options) -> (Api, Blocks) {
    let variables = endpoint.env();
    let variable = |name: &str| Some(variables.iter().find(|(key, _)| *key == name)?.1.clone());
    let settings = Settings::load_from(variable).unwrap();
    let api = Api::connect(&settings, 3).await.unwrap();
    let blocks = Blocks::new(Keep::new(&api, &settings), options);
    (api, blocks)
}

pub fn in_memory(mebibytes: usize) -> Options {
    Options { memory: (mebibytes * MIB) as u64, disk_cache: None }
}

pub fn on_disk(dir: &Path, mebibytes: usize) -> Options {
    let cache = DiskCache { dir: dir.to_owned(), size: (mebibytes * MIB) as u64 };
    Options { disk_cache: Some(cache), ..in_memory(16) }
}

impl Rig {
    pub fn new() -> Self {
        Self::with_keep_servers(1)
    }

    pub fn with_keep_servers(count: usize) -> Self {
        let server = Server::start(Flavor::Ours);
        Self { proxy: Proxy::with_keep_servers(&server, count), server }
    }

    /// With nothing in its memory.
    pub async fn blocks(&self, options: Options) -> Blocks {
        connect(&self.proxy, options).await
    }

    /// A file of `count` random blocks, stored by the plain client.
    pub fn file(&self, stream: u64, count: usize, block_size: usize) -> (Content, Vec<u8>) {
        let (bytes, client) = (random_bytes(stream, count * block_size), self.server.client());
        let put = |block| client.put_block(block).parse::<Locator>().unwrap();
        let parts =
            bytes.chunks(block_size).map(|block| Part::Stored(Extent::whole(put(block).into())));
        (parts.collect(), bytes)
    }

    /// What Keep holds of a stored content.
    pub async fn read_back(&self, content: &Content) -> Vec<u8> {
        let blocks = connect(&self.server, Options::default()).await;
        read_all(&blocks, &Content::from(&content.extents().unwrap())).await.unwrap()
    }

    pub fn gets(&self) -> usize {
        self.proxy.count(Request::is_block_read)
    }

    pub fn puts(&self) -> usize {
        self.proxy.count(Request::is_block_write)
    }
}

pub async fn read(reader: &Reader, content: &Content, offset: usize, len: usize) -> Vec<u8> {
    reader.read(content, offset as u64, len).await.unwrap().concat()
}

pub async fn read_all(blocks: &Blocks, content: &Content) -> Result<Vec<u8>, Error> {
    let (reader, mut all) = (blocks.reader(), Vec::new());
    for offset in (0..content.len()).step_by(128 * KIB) {
        all.extend(reader.read(content, offset, 128 * KIB).await?.concat());
    }
    Ok(all)
}

pub fn new_draft(blocks: &Blocks) -> Draft {
    blocks.draft(Content::default(), Placement::default())
}

pub fn unstored(stream: u64, len: usize) -> Content {
    Bytes::from(random_bytes(stream, len)).into()
}

pub async fn store(blocks: &Blocks, content: &Content) -> Result<(), Error> {
    blocks.store(&[content], &Placement::default()).await
}

/// Stores the draft as it is now.
pub async fn close(blocks: &Blocks, draft: &Draft) -> Content {
    let content = draft.snapshot();
    store(blocks, &content).await.unwrap();
    content
}
