//! `flock` and `fcntl` locks across mounts, whoever grants the tokens.

use std::fs::{File, TryLockError};
use std::io::{self, Read, Seek, Write};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::thread;

use crate::support::files::{self, Errno, close, conflicts, errno, open, versions};
use crate::support::process::Signal;
use crate::support::site::DEAF;
use crate::support::tools::shell;
use crate::support::{
    Etcd, Flavor, Mount, Process, Run, Server, Site, Tree, eventually, in_parallel, sized,
};

/// A site, and how its mounts find their token service.
pub struct Rig {
    pub site: Site,
    flags: Vec<String>,
    service: Option<Server>,
}

impl Rig {
    pub fn new(flavor: Flavor) -> Self {
        Self {
            site: Site::on(Server::start(flavor), &Tree::new()),
            flags: Vec::new(),
            service: None,
        }
    }

    pub fn with_etcd(mut self, members: &[String]) -> Self {
        let flag = |url: &String| format!("--token-service={}", url.replace("http", "etcd"));
        self.flags.extend(members.iter().map(flag));
        self
    }

    fn with_server(mut self) -> Self {
        let service = self.service.insert(Server::start(Flavor::Ours));
        self.flags.push(format!("--token-service={}", service.url()));
        self
    }

    /// It hears of no change, so only a lock can have brought it up to date.
    pub fn mount(&self, flags: &[&str]) -> Mount {
        let mut command = self.site.endpoint.keepfs();
        command.args(["mount", "--read-write", "--collection", &self.site.uuid]);
        command.args(DEAF).args(&self.flags).args(flags);
        if let Some(service) = &self.service {
            command.env("KEEPFS_TOKEN_SERVICE_TOKEN", &service.token);
            command.env("KEEPFS_TOKEN_SERVICE_INSECURE", "1");
        }
        Mount::run(command)
    }

    pub fn mounts(&self, count: usize, flags: &[&str]) -> Vec<Mount> {
        (0..count).map(|_| self.mount(flags)).collect()
    }
}

/// Rewrites a locked file from what it holds, and closes it.
pub fn rewrite(mut file: File, change: impl FnOnce(&str) -> String) -> io::Result<()> {
    let mut old = String::new();
    file.read_to_string(&mut old)?;
    file.rewind()?;
    file.write_all(change(&old).as_bytes())?;
    close(file)
}

#[test]
fn on_our_server() {
    suite(&Rig::new(Flavor::Ours), 50);
}

#[test]
fn on_stock_with_a_keepfs_server_for_tokens() {
    suite(&Rig::new(Flavor::Stock).with_server(), sized(10, 50));
}

#[test]
fn on_stock_with_etcd() {
    let etcd = Etcd::start(1);
    suite(&Rig::new(Flavor::Stock).with_etcd(&etcd.urls()), sized(10, 50));
}

fn suite(rig: &Rig, additions: usize) {
    let mounts = rig.mounts(6, &[]);
    let [one, other] = [0, 1].map(|index| mounts[index].path());
    flock_is_shared_or_exclusive(one, other);
    fcntl_locks_ranges(one, other);
    unlocking_commits_and_locking_refreshes(one, other);
    a_wait_ends_with_a_signal_or_with_the_holder(one, other);

    in_parallel(6, |index| {
        for _ in 0..additions {
            let file = open(mounts[index].join("counter"));
            file.lock().unwrap();
            rewrite(file, |old| (old.parse().unwrap_or(0) + 1).to_string()).unwrap();
        }
    });
    let created = in_parallel(6, |index| errno(files::write_new(mounts[index].join("only"), "x")));
    assert_eq!(created.iter().filter(|it| **it == Some(Errno::EXIST)).count(), 5, "{created:?}");
    assert!(created.contains(&None));
    crate::crowd::add_entries(&mounts, || true).check(&rig.site, &mounts);
    let tree = rig.site.settled(&mounts);
    assert_eq!(versions(&tree, "counter"), [(6 * additions).to_string()]);
    assert!(conflicts(&tree).is_empty(), "{:?}", conflicts(&tree));
}

fn is_refused(attempt: Result<(), TryLockError>) -> bool {
    match attempt {
        Ok(()) => false,
        Err(TryLockError::WouldBlock) => true,
        Err(error) => panic!("{error}"),
    }
}

fn flock_is_shared_or_exclusive(one: &Path, other: &Path) {
    let (first, second) = (open(one.join("flock")), open(other.join("flock")));
    first.lock_shared().unwrap();
    assert!(!is_refused(second.try_lock_shared()));
    assert!(is_refused(open(other.join("flock")).try_lock()));
    second.unlock().unwrap();
    first.lock().unwrap();
    assert!(is_refused(second.try_lock_shared()));
    assert!(is_refused(open(one.join("flock")).try_lock_shared()));
    assert!(!is_refused(open(other.join("another")).try_lock()));
    let duplicate = first.try_clone().unwrap();
    close(first).unwrap();
    assert!(is_refused(second.try_lock_shared()));
    close(duplicate).unwrap();
    second.lock().unwrap();
}

/// Returns the type, start and length that the call leaves in its argument.
fn fcntl(file: &File, call: i32, kind: i32, start: i64, len: i64) -> io::Result<(i32, i64, i64)> {
    let mut lock =
        libc::flock { l_type: kind as i16, l_whence: 0, l_start: start, l_len: len, l_pid: 0 };
    // SAFETY: the descriptor is open, and `lock` outlives the call.
    match unsafe { libc::fcntl(file.as_raw_fd(), call, &mut lock) } {
        0 => Ok((lock.l_type.into(), lock.l_start, lock.l_len)),
        _ => Err(io::Error::last_os_error()),
    }
}

fn fcntl_locks_ranges(one: &Path, other: &Path) {
    use libc::{F_GETLK, F_RDLCK, F_SETLK, F_SETLKW, F_UNLCK, F_WRLCK};
    let (first, second) = (open(one.join("ranges")), open(other.join("ranges")));
    fcntl(&first, F_SETLK, F_WRLCK, 10, 0).unwrap();
    fcntl(&first, F_SETLK, F_RDLCK, 10, 5).unwrap();
    fcntl(&first, F_SETLK, F_UNLCK, 20, 10).unwrap();
    assert_eq!(fcntl(&second, F_GETLK, F_WRLCK, 0, 11).unwrap(), (F_RDLCK, 10, 5));
    assert_eq!(fcntl(&second, F_GETLK, F_RDLCK, 99, 1).unwrap(), (F_WRLCK, 30, 0));
    assert_eq!(fcntl(&second, F_GETLK, F_WRLCK, 20, 10).unwrap().0, F_UNLCK);
    fcntl(&second, F_SETLK, F_RDLCK, 0, 15).unwrap();
    assert_eq!(errno(fcntl(&second, F_SETLK, F_RDLCK, 0, 16)), Some(Errno::AGAIN));
    assert!(!is_refused(second.try_lock()), "flock and fcntl locks are apart");
    thread::scope(|scope| {
        let waiter = scope.spawn(|| fcntl(&second, F_SETLKW, F_WRLCK, 25, 10));
        let probe = open(one.join("ranges"));
        eventually("it waits", || {
            let is_queued = fcntl(&probe, libc::F_OFD_SETLK, F_WRLCK, 25, 1).is_err();
            fcntl(&probe, libc::F_OFD_SETLK, F_UNLCK, 25, 1).unwrap();
            is_queued
        });
        assert!(!waiter.is_finished());
        // Closing any descriptor of a file drops all that the process has locked of it.
        close(probe).unwrap();
        waiter.join().unwrap().unwrap();
    });
}

fn unlocking_commits_and_locking_refreshes(one: &Path, other: &Path) {
    let (mut writer, mut reader) = (open(one.join("fresh")), open(other.join("fresh")));
    for content in ["one", "two", "longer"] {
        writer.lock().unwrap();
        writer.rewind().and_then(|()| writer.write_all(content.as_bytes())).unwrap();
        writer.unlock().unwrap();
        reader.lock_shared().unwrap();
        assert_eq!(io::read_to_string(&reader).unwrap(), content);
        reader.rewind().and_then(|()| reader.unlock()).unwrap();
    }
}

fn a_wait_ends_with_a_signal_or_with_the_holder(one: &Path, other: &Path) {
    let mut holder = Process::spawn(
        "a holder",
        shell(one, "exec 3>>held; flock -s 3; echo ready; exec sleep 600"),
    );
    eventually("it holds the lock", || holder.log().contains("ready"));
    // This flock gives up when its alarm interrupts the call.
    let impatient = shell(other, "flock --timeout 0.2 --conflict-exit-code 9 held true").outcome();
    assert_eq!(impatient.status.code(), Some(9), "{impatient:?}");
    let is_queued = || is_refused(open(one.join("held")).try_lock_shared());
    eventually("the request is withdrawn", || !is_queued());

    let [mut killed, mut patient] =
        [(); 2].map(|()| Process::spawn("a waiter", shell(other, "exec flock held true")));
    eventually("they wait", is_queued);
    killed.kill();
    assert!(!killed.is_running() && patient.is_running());
    holder.kill();
    assert!(patient.wait().success());
}

#[test]
fn a_killed_or_frozen_mount_loses_its_locks_and_its_late_write_harms_nothing() {
    let etcd = Etcd::start(1);
    let rigs = [Rig::new(Flavor::Ours), Rig::new(Flavor::Stock).with_etcd(&etcd.urls())];
    // No program starts while files are open: its copies of them would wait for a frozen mount.
    let mounts =
        rigs.each_ref().map(|rig| parking_lot::Mutex::new(rig.mounts(3, &["--token-lease=2"])));
    in_parallel(2, |index| {
        let [killed, frozen, next] = &mut mounts[index].lock()[..] else { unreachable!() };
        files::write(next.join("late"), "base").unwrap();
        let (dead, mut late) = (open(killed.join("dead")), open(frozen.join("late")));
        dead.lock().and_then(|()| late.lock()).unwrap();
        late.write_all(b"late").unwrap();
        killed.kill();
        frozen.process.signal(Signal::STOP);
        open(next.join("dead")).lock().unwrap();
        let file = open(next.join("late"));
        file.lock().unwrap();
        rewrite(file, |old| format!("{old} and next")).unwrap();

        frozen.process.signal(Signal::CONT);
        let is_acknowledged = close(late).is_ok();
        let tree = rigs[index].site.stored();
        assert_eq!(tree["late"], b"base and next");
        assert!(!is_acknowledged || versions(&tree, "late").contains(&"late".into()));
    });
}

#[test]
fn without_a_token_service_locks_hold_on_one_mount_and_a_reader_s_just_succeed() {
    let rig = Rig::new(Flavor::Stock);
    let mount = rig.mount(&[]);
    flock_is_shared_or_exclusive(mount.path(), mount.path());

    let rig = Rig::new(Flavor::Ours);
    let writer = rig.mount(&[]);
    files::write(writer.join("file"), "").unwrap();
    let held = open(writer.join("file"));
    held.lock().unwrap();
    let reader = Mount::start(&rig.site.endpoint, &["--collection", &rig.site.uuid]);
    assert!(!is_refused(File::open(reader.join("file")).unwrap().try_lock()));
}
