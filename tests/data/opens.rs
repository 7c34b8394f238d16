//! What an open tells a kernel that has not yet heard of another writer's change.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use keepfs::commit::{self, Collections};
use keepfs::fs::{self, Access, Caching, Caller, Entry, Fs, Ino, Kernel, OpenFlags, Pending};
use keepfs::tokens::Tokens;
use parking_lot::Mutex;

use crate::rig::{api_and_blocks, in_memory};
use crate::support::data::tree;
use crate::support::{Flavor, Site, scratch};

const ROOT: Ino = 1;
const CALLER: Caller = Caller { is_root: false, pid: 1 };
const TO_READ: OpenFlags =
    OpenFlags { access: Access::Read, append: false, truncate: false, exclusive: false };

/// The inodes whose attributes it was told to forget.
#[derive(Default)]
struct Listener(Mutex<Vec<Ino>>);

impl Kernel for Listener {
    fn forget_attributes(&self, ino: Ino) {
        self.0.lock().push(ino);
    }
    fn forget_name(&self, _: Ino, _: &[u8], _: Pending) {}
    fn keep_data(&self, _: Ino, _: &[u8]) {}
    fn forget_data(&self, _: Ino, _: Range<u64>) {}
}

#[test]
fn each_open_drops_the_earlier_size_and_pages() {
    let (site, state) = (Site::holding(Flavor::Ours, &tree([("f", "old")])), scratch());
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let (fs, ino) = runtime.block_on(async {
        let (api, blocks) = api_and_blocks(&site.endpoint, in_memory(16)).await;
        let tokens = Tokens::new(&api, &Default::default()).unwrap();
        let options = commit::Options {
            writable: true,
            write_back: false,
            on_conflict: Default::default(),
            put_mode: Default::default(),
            refresh_time: Duration::from_secs(3600),
            tree_cache: usize::MAX,
            state_dir: state.path().to_owned(),
        };
        let collections = Collections::new(api, blocks, tokens, None, options);
        let root = Entry::Collection { collection: collections.get(&site.uuid), mtime: 0 };
        let fs = Fs::new(collections, root, fs::Options::default());
        let ino = fs.lookup(CALLER, ROOT, b"f").await.unwrap().ino;
        (fs, ino)
    });
    site.put("f", "new and longer");
    runtime.block_on(async {
        fs.collections().refresh().await.unwrap();
        let kernel = Arc::new(Listener::default());
        fs.attach(kernel.clone());
        let open = async || fs.open(CALLER, ino, TO_READ).await.unwrap();
        // The answer to the second may reach the kernel first.
        let (first, second) = (open().await, open().await);
        assert_eq!([first.caching, second.caching], [Caching::Renew; 2]);
        assert_eq!(*kernel.0.lock(), [ino; 2]);
        fs.read(ino, first.handle, 0, 1).await.unwrap();
        assert_eq!(open().await.caching, Caching::Keep);
    });
}
