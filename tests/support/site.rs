//! The usual setting of a test: a server with one collection.

use std::env;

use super::{Client, Endpoint, Flavor, Mount, Proxy, Server, Tree, eventually};

/// Flags for a mount that learns of others' changes only when it must.
pub const DEAF: &[&str] = &["--disable-event-listening", "--refresh-time", "3600"];

pub struct Site {
    server: Option<Server>,
    pub endpoint: Endpoint,
    pub client: Client,
    pub uuid: String,
}

impl Site {
    pub fn new(flavor: Flavor) -> Self {
        Self::holding(flavor, &Tree::new())
    }

    /// A stock site is on a real cluster if `KEEPFS_TEST_CLUSTER` names its settings file.
    pub fn holding(flavor: Flavor, files: &Tree) -> Self {
        match env::var_os("KEEPFS_TEST_CLUSTER").filter(|_| flavor == Flavor::Stock) {
            Some(settings) => Self::at(Endpoint::from_settings(settings.as_ref()), None, files),
            None => Self::on(Server::start(flavor), files),
        }
    }

    pub fn on(server: Server, files: &Tree) -> Self {
        Self::at(Endpoint::clone(&server), Some(server), files)
    }

    fn at(endpoint: Endpoint, server: Option<Server>, files: &Tree) -> Self {
        let client = endpoint.client();
        Self { uuid: client.collection_of(files), server, endpoint, client }
    }

    /// A test that calls this makes its site with [`Site::on`].
    #[track_caller]
    pub fn server(&mut self) -> &mut Server {
        self.server.as_mut().expect("a real cluster is not ours to control")
    }

    /// A new mount, which has nothing in its cache.
    pub fn mount(&self) -> Mount {
        self.mount_with(&[])
    }

    pub fn mount_with(&self, flags: &[&str]) -> Mount {
        Mount::collection_with(&self.endpoint, &self.uuid, flags)
    }

    pub fn mounts(&self, count: usize, flags: &[&str]) -> Vec<Mount> {
        (0..count).map(|_| self.mount_with(flags)).collect()
    }

    pub fn proxied_mount(&self, flags: &[&str]) -> (Proxy, Mount) {
        let proxy = Proxy::start(&self.endpoint);
        let mount = Mount::collection_with(&proxy, &self.uuid, flags);
        (proxy, mount)
    }

    /// A mount that takes others for dead after a second or two.
    pub fn impatient_mount(&self, through: &Endpoint) -> Mount {
        let mut command = through.keepfs();
        command.args(["mount", "--read-write", "--collection", &self.uuid]);
        command.env("KEEPFS_CLAIM_LEASE_MS", "1000").env("KEEPFS_RECEIPT_LEASE_MS", "2000");
        Mount::run(command)
    }

    /// What the server holds now, with any claims and receipts.
    #[track_caller]
    pub fn tree(&self) -> Tree {
        self.client.tree(&self.uuid)
    }

    /// The same without claims and receipts, which a mount may still be clearing.
    #[track_caller]
    pub fn stored(&self) -> Tree {
        self.tree().into_iter().filter(|(path, _)| !is_bookkeeping(path)).collect()
    }

    /// What the server holds once these mounts have finished. They must have left no trace.
    #[track_caller]
    pub fn settled<'a>(&self, mounts: impl IntoIterator<Item = &'a Mount>) -> Tree {
        mounts.into_iter().for_each(Mount::sync);
        let tree = self.tree();
        let traces: Vec<_> = tree.keys().filter(|path| is_bookkeeping(path)).collect();
        assert!(traces.is_empty(), "left in the manifest: {traces:?}");
        tree
    }

    /// What the server holds once some running mount has cleared all claims and receipts.
    #[track_caller]
    pub fn cleared(&self) -> Tree {
        let mut tree = Tree::new();
        eventually("no claim or receipt is left", || {
            tree = self.tree();
            !tree.keys().any(|path| is_bookkeeping(path))
        });
        tree
    }

    /// As a plain client.
    #[track_caller]
    pub fn put(&self, path: &str, content: impl AsRef<[u8]>) {
        self.client.put_file(&self.uuid, path, content);
    }
}

/// Whether `path` belongs to a claim, a receipt or a marker.
pub fn is_bookkeeping(path: &str) -> bool {
    path.split('/').any(keepfs::commit::is_reserved_name)
}
