//! `kill -9` on mounts and servers under load loses nothing that was acknowledged.

use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rand::RngExt;

use crate::on_both_servers;
use crate::support::data::{rng, tree};
use crate::support::files::*;
use crate::support::proxy::Request;
use crate::support::wait::beside;
use crate::support::{Flavor, Mount, Proxy, Run, Server, Site, Tree};
use crate::support::{assert_same_tree, eventually, random_bytes, sized};

on_both_servers!(killing_mounts_and_the_server_in_turn);

/// Writes numbered files, and remembers which were acknowledged.
#[derive(Default)]
struct Load {
    begun: AtomicU64,
    acknowledged: Mutex<Vec<u64>>,
}

impl Load {
    fn content(number: u64) -> Vec<u8> {
        random_bytes(number, if number % 20 == 19 { 400_000 } else { 100 })
    }

    fn step(&self, mount: &Path) {
        let number = self.begun.fetch_add(1, Ordering::SeqCst);
        let (temporary, path) =
            (mount.join(format!("in/{number}~")), mount.join(format!("in/{number}")));
        match write(&temporary, Self::content(number)).and_then(|()| fs::rename(temporary, path)) {
            Ok(()) => self.acknowledged.lock().push(number),
            Err(_) => sleep(Duration::from_millis(5)),
        }
    }

    fn progress(&self) -> usize {
        self.acknowledged.lock().len()
    }

    fn lost(&self, stored: &Tree) -> Vec<u64> {
        let is_lost = |n: &u64| stored.get(&format!("in/{n}")) != Some(&Self::content(*n));
        self.acknowledged.lock().iter().copied().filter(is_lost).collect()
    }

    /// No file is there in part, or under both of its names.
    fn assert_whole(stored: &Tree) {
        let files = stored.iter().filter(|(path, _)| !path.ends_with('/'));
        let found: Tree = files.map(|(path, content)| (path.clone(), content.clone())).collect();
        let number = |path: &str| path[3..].trim_end_matches('~').parse().expect(path);
        let whole = found.keys().map(|path| (path.clone(), Self::content(number(path))));
        assert_same_tree(&found, &whole.collect());
        assert!(!found.keys().any(|path| found.contains_key(&format!("{path}~"))));
    }
}

/// An empty mount point has no such directory, so no write goes to the disk beneath it.
fn empty_site() -> Tree {
    tree([("in/", "")])
}

fn killing_mounts_and_the_server_in_turn(flavor: Flavor) {
    const ROUNDS_IN_A_COLLECTION: usize = 10;
    let mut site = Site::on(Server::start(flavor), &Tree::new());
    let mut rng = rng(0);
    for _ in 0..sized(10, 200) / ROUNDS_IN_A_COLLECTION {
        site.uuid = site.client.collection_of(&empty_site());
        let mut mounts = [(); 2].map(|()| site.impatient_mount(&site.endpoint));
        let (load, paths) = (Load::default(), mounts.each_ref().map(|it| it.path().to_owned()));
        let rounds = || {
            for round in 0..ROUNDS_IN_A_COLLECTION {
                let before = load.progress();
                eventually("the writers go on", || load.progress() > before + 2);
                sleep(Duration::from_millis(rng.random_range(0..100)));
                match round % 2 {
                    0 => site.server().restart(),
                    _ => mounts[rng.random_range(0..2)].restart(),
                }
            }
        };
        let both = || beside(|| load.step(&paths[0]), || beside(|| load.step(&paths[1]), rounds));
        beside(|| load.step(&paths[0]), both);
        mounts.iter().for_each(|mount| drop(names(mount)));
        let stored = site.cleared();
        assert_eq!(load.lost(&stored), [0; 0], "of {}", load.progress());
        Load::assert_whole(&stored);
        println!("{ROUNDS_IN_A_COLLECTION} rounds kept {} files", load.progress());
    }
    site.server().store.command(&["admin", "check"]).succeeds();
}

/// Real Arvados may store an update whose sender hung up over later ones. `KEEPFS_TEST_CLUSTER` makes
/// this a measure of that.
#[test]
fn killing_a_mount_in_mid_update_loses_none_of_the_others_files() {
    let mut files = empty_site();
    files.extend((0..sized(100, 1000)).map(|n| (format!("old/{n}"), vec![1])));
    let site = Site::holding(Flavor::Stock, &files);
    let others = [(); 2].map(|()| site.impatient_mount(&site.endpoint));
    let (proxy, load, mut rng) = (Proxy::start(&site.endpoint), Load::default(), rng(0));
    let kills = || proxy.abandoned().into_iter().filter(Request::is_update).count();
    let rounds = || {
        while kills() < sized(3, 100) {
            let start = Instant::now();
            site.put("probe", rng.random::<u32>().to_string());
            let one_update = start.elapsed();
            let mut victim = site.impatient_mount(&proxy);
            let (path, (report, arrived)) = (victim.path().to_owned(), mpsc::channel());
            proxy.at_update(rng.random_range(0..2), move || report.send(()).ok().and(None));
            beside(
                || load.step(&path),
                || {
                    arrived.recv().unwrap();
                    sleep(one_update.mul_f64(rng.random()));
                    victim.kill();
                },
            );
        }
    };
    beside(|| load.step(others[0].path()), || beside(|| load.step(others[1].path()), rounds));
    others.iter().for_each(Mount::sync);
    let lost = load.lost(&site.stored());
    println!("{} kills in mid-update lost {} of {} files", kills(), lost.len(), load.progress());
    assert_eq!(lost, [0; 0]);
}
