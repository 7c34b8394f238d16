//! 144 clients on six mounts add their entries to one file, while those who grant tokens come and go.

use std::sync::Barrier;
use std::thread::{self, sleep};
use std::time::Duration;

use rustix::thread::UnshareFlags;
use tokio::sync::oneshot;

use crate::mounts::{Rig, rewrite};
use crate::support::files::{self, Errno, conflicts, errno, open};
use crate::support::process::Signal;
use crate::support::{
    Etcd, Flavor, Mount, Postgres, Server, Site, Store, Tree, in_parallel, sized,
};

const CLIENTS: usize = 144;

/// The lines that were acknowledged.
pub struct Entries(Vec<String>);

impl Entries {
    #[track_caller]
    pub fn check(mut self, site: &Site, mounts: &[Mount]) {
        let tree = site.settled(mounts);
        assert!(conflicts(&tree).is_empty(), "{:?}", conflicts(&tree));
        let mut stored = Vec::from_iter(str::from_utf8(&tree["entries"]).unwrap().lines());
        stored.sort();
        self.0.sort();
        assert!(self.0.len() >= CLIENTS);
        assert_eq!(stored, self.0);
    }
}

/// Each client reads the file and writes it back with a line more, under `flock`: once, and then
/// until `is_done`.
pub fn add_entries(mounts: &[Mount], is_done: impl Fn() -> bool + Sync) -> Entries {
    let added = in_parallel(CLIENTS, |client| {
        let mut added = Vec::new();
        while added.is_empty() || !is_done() {
            let file = open(mounts[client % mounts.len()].join("entries"));
            let entry = format!("{client}.{}", added.len());
            match errno(file.lock()) {
                None => rewrite(file, |old| format!("{old}{entry}\n")).unwrap(),
                Some(Errno::NOLCK) => continue,
                Some(errno) => panic!("{errno}"),
            }
            added.push(entry);
        }
        added
    });
    Entries(added.concat())
}

/// The clients get a descriptor table of their own. Otherwise each program that `churn` starts would
/// close copies of their files, and so wait for the very server that it is about to become.
fn add_entries_during(mounts: &[Mount], churn: impl FnOnce()) -> Entries {
    let (is_apart, (running, done)) = (Barrier::new(2), oneshot::channel::<()>());
    thread::scope(|scope| {
        let clients = scope.spawn(|| {
            // SAFETY: these threads use only descriptors that they open themselves.
            unsafe { rustix::thread::unshare_unsafe(UnshareFlags::FILES) }.unwrap();
            is_apart.wait();
            add_entries(mounts, || running.is_closed())
        });
        is_apart.wait();
        let ends_even_by_panic = done;
        churn();
        drop(ends_even_by_panic);
        clients.join().unwrap()
    })
}

fn five_members_stop_die_freeze_leave_and_join(flavor: Flavor) {
    let mut etcd = Etcd::start(5);
    // Mounts are told only of the member that is about to go for good.
    let rig = Rig::new(flavor).with_etcd(&etcd.urls()[..1]);
    let mounts = rig.mounts(6, &["--token-request-mode=primary_consensus"]);
    mounts.iter().for_each(|mount| open(mount.join("entries")).lock().unwrap());
    let entries = add_entries_during(&mounts, || {
        for _ in 0..sized(1, 5) {
            let settle = |etcd: &Etcd| (0..5).for_each(|index| etcd.wait_until_healthy(index));
            etcd.members[0].process.signal(Signal::STOP);
            sleep(Duration::from_secs(2));
            etcd.members[0].process.signal(Signal::CONT);
            settle(&etcd);
            etcd.members[1].process.kill();
            etcd.members[2].process.terminate();
            sleep(Duration::from_secs(sized(0, 3)));
            etcd.members[1..3].iter_mut().for_each(|member| member.process.respawn());
            settle(&etcd);
            etcd.remove_member(0);
            etcd.add_member();
        }
    });
    entries.check(&rig.site, &mounts);
}

#[test]
fn on_five_etcd_members() {
    let flavors: &[_] = sized(&[Flavor::Stock], &[Flavor::Stock, Flavor::Ours]);
    flavors.iter().copied().for_each(five_members_stop_die_freeze_leave_and_join);
}

#[test]
fn on_six_servers_that_stop_die_and_join() {
    let mut postgres = Postgres::start();
    let store = Store::default().on_postgres(&postgres);
    let site = Site::on(Server::on(&store, Flavor::Ours), &Tree::new());
    let mut servers = Vec::from_iter((0..6).map(|_| Server::on(&store, Flavor::Ours)));
    let mounts = Vec::from_iter(servers.iter().map(|it| Mount::collection(it, &site.uuid)));
    let entries = add_entries_during(&mounts, || {
        for round in 0..sized(4, 36) {
            sleep(Duration::from_millis(300));
            let server = &mut servers[round % 6];
            match round % 4 {
                0 | 2 => server.process.kill(),
                1 => assert!(server.process.terminate().success()),
                _ => postgres.restart(),
            }
            server.restart();
        }
    });
    entries.check(&site, &mounts);
}

/// Every mode at once, since each takes seconds to give up on etcd.
#[test]
fn each_mode_keeps_its_word_when_etcd_has_no_majority() {
    let mut etcd = Etcd::start(3);
    let rigs = [Flavor::Ours, Flavor::Stock].map(|flavor| Rig::new(flavor).with_etcd(&etcd.urls()));
    let modes = ["api_only", "prefer_token", "mandate_token"]
        .map(|mode| format!("--conditional-put-mode={mode}"));
    let mounts = rigs.each_ref().map(|rig| modes.each_ref().map(|mode| rig.mounts(2, &[mode])));
    let lenient = rigs[0].mounts(2, &["--token-request-mode=basic_consensus"]);
    // Returns the errors of a crowd that appends to one file.
    let append = |mounts: &[Mount], name: &str, count: usize| {
        in_parallel(count, |client| {
            errno(files::append(mounts[client % 2].join(name), format!("{client}\n")))
        })
    };
    let lines =
        |rig: &Rig, name: &str| rig.site.stored()[name].iter().filter(|it| **it == b'\n').count();
    for (rig, [api_only, prefer, mandate]) in rigs.iter().zip(&mounts) {
        // On stock, only a claim or a token keeps writers of one file apart.
        assert_eq!(append(api_only, "alone", 1), [None]);
        for (mounts, name) in [(prefer, "prefer"), (mandate, "mandate")] {
            assert_eq!(append(mounts, name, 12), [None; 12]);
            assert_eq!(lines(rig, name), 12);
        }
    }

    etcd.members[1..].iter_mut().for_each(|member| member.process.kill());
    in_parallel(9, |job| {
        let (rig, [api_only, prefer, mandate]) = (&rigs[job % 2], &mounts[job % 2]);
        match job / 2 {
            0 => assert_eq!((append(api_only, "alone", 1), lines(rig, "alone")), (vec![None], 2)),
            1 => {
                assert_eq!(append(prefer, "prefer", CLIENTS), [None; CLIENTS]);
                assert_eq!(lines(rig, "prefer"), 12 + CLIENTS);
            }
            2 => {
                assert_eq!(append(mandate, "mandate", 1), [Some(Errno::NOLCK)]);
                assert!(mandate[0].process.log().contains("mandate_token"));
                assert_eq!(lines(rig, "mandate"), 12);
            }
            3 => assert_eq!(errno(open(prefer[0].join("lock")).lock()), Some(Errno::NOLCK)),
            _ => {
                let files = in_parallel(2, |index| open(lenient[index].join("lock")));
                let taken = in_parallel(2, |index| files[index].try_lock().is_ok());
                assert!(taken.contains(&true) && taken.contains(&false));
            }
        }
    });
    let fallbacks = |mount: &Mount| mount.status()["commits"]["token_fallbacks"].as_u64().unwrap();
    let [api_only, prefer, _] = &mounts[0];
    assert_eq!(api_only.iter().map(fallbacks).sum::<u64>(), 0);
    assert!(
        prefer.iter().any(|it| fallbacks(it) > 0 && it.process.log().contains("without a token"))
    );
}
