//! Writers race with no lock. Every version is a line of its own, and a ledger says which lines were
//! acknowledged and which were read by a writer that then replaced them. All others must remain.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use rand::RngExt;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rustix::fs::{CWD, RenameFlags, renameat_with};

use crate::on_both_servers;
use crate::support::data::{assert_shows, rng, tree, try_read_tree};
use crate::support::files::*;
use crate::support::wait::beside;
use crate::support::{Flavor, Mount, Site, Tree, in_parallel, sized};

on_both_servers!(racing_writers_lose_no_version);

const MOUNTS: usize = 3;
const DIRECTORIES: [&str; 6] = ["", "", "d", "e", "d/e", CLIENT_S];
/// On stock, a mount that takes a free name replaces what a plain client makes there at that moment.
/// So this one is made, removed and moved away, but nothing is moved to it.
const CLIENT_S: &str = "c";

#[derive(Default)]
struct Ledger {
    issued: AtomicUsize,
    acknowledged: Mutex<BTreeSet<String>>,
    replaced: Mutex<BTreeSet<String>>,
    /// What happened in which order, to explain a loss.
    history: Mutex<Vec<String>>,
}

impl Ledger {
    /// Makes up a line, and notes whether `store` took it.
    fn record(&self, store: impl FnOnce(&str) -> io::Result<()>) -> io::Result<()> {
        let line = format!("<{}>", self.issued.fetch_add(1, Ordering::Relaxed));
        self.history.lock().push(format!("{:?} writes {line}", thread::current().id()));
        store(&format!("{line}\n"))?;
        self.acknowledged.lock().insert(line);
        Ok(())
    }

    fn give_up(&self, text: &str) {
        self.history.lock().push(format!("{:?} has read {text:?}", thread::current().id()));
        self.replaced.lock().extend(text.lines().map(str::to_owned));
    }

    fn check(&self, stored: &Tree) {
        let (text, mut present) = (contents(stored).concat(), BTreeSet::new());
        for line in text.lines() {
            let number = line.strip_prefix('<').and_then(|rest| rest.strip_suffix('>'));
            assert!(number.is_some_and(|n| n.parse::<u32>().is_ok()), "nobody wrote {line:?}");
            assert!(present.insert(line), "{line} is stored twice");
        }
        let (acknowledged, replaced) = (self.acknowledged.lock(), self.replaced.lock());
        let kept = acknowledged.difference(&replaced);
        let lost: Vec<_> = kept.filter(|line| !present.contains(line.as_str())).collect();
        if let Some(first) = lost.first() {
            let history = self.history.lock();
            let since = history.iter().skip_while(|event| !event.ends_with(first.as_str()));
            since.take(500).for_each(|event| eprintln!("{event}"));
            panic!("of {} versions these are lost: {lost:?}", acknowledged.len());
        }
        assert!(!present.is_empty() && !replaced.is_empty(), "the run did nothing");
    }
}

struct Writer<'a> {
    ledger: &'a Ledger,
    mount: Mount,
    rng: SmallRng,
    /// The paths that this step has chosen.
    chosen: Vec<PathBuf>,
}

impl Writer<'_> {
    fn directory(&mut self) -> PathBuf {
        self.mount.join(DIRECTORIES.choose(&mut self.rng).unwrap())
    }

    fn inner_directory(&mut self) -> PathBuf {
        let dir = self.mount.join(DIRECTORIES[2..].choose(&mut self.rng).unwrap());
        self.note(dir)
    }

    fn file(&mut self) -> PathBuf {
        let file = self.directory().join(["x", "y", "e"].choose(&mut self.rng).unwrap());
        self.note(file)
    }

    fn note(&mut self, path: PathBuf) -> PathBuf {
        self.chosen.push(path.strip_prefix(self.mount.path()).unwrap().to_owned());
        path
    }

    fn step(&mut self, kind: u8) -> io::Result<()> {
        let (ledger, file) = (self.ledger, self.file());
        let rename = |from, to, flags| Ok(renameat_with(CWD, from, CWD, to, flags)?);
        match kind {
            0..4 => ledger.record(|line| {
                let file = try_open(file)?;
                ledger.give_up(&io::read_to_string(&file)?);
                file.set_len(0)?;
                file.write_all_at(line.as_bytes(), 0)?;
                close(file)
            }),
            4..6 => ledger.record(|line| append(file, line)),
            6 => ledger.record(|line| write_new(file, line)),
            7 => rename(file, self.file(), RenameFlags::NOREPLACE),
            8 => rename(file, self.file(), RenameFlags::EXCHANGE),
            9 => fs::create_dir(self.inner_directory()),
            10 => fs::remove_dir(self.inner_directory()),
            11 => {
                // The slash keeps it from replacing a file.
                let to = self.mount.join(DIRECTORIES[2..5].choose(&mut self.rng).unwrap());
                fs::rename(self.inner_directory().join(""), self.note(to).join(""))
            }
            12..16 => self.remove_something(),
            16..18 => fs::read(file).map(drop),
            _ => fs::read_dir(self.directory())?.try_for_each(|e| e?.metadata().map(drop)),
        }
    }

    /// Under a name that no other writer touches, it can be read for certain before it goes.
    fn remove_something(&mut self) -> io::Result<()> {
        let listed = fs::read_dir(self.directory())?.flatten().map(|entry| entry.path());
        let listed: Vec<_> = listed.filter(|path| !path.ends_with("bin")).collect();
        let victim = listed.choose(&mut self.rng).ok_or(Errno::NOENT)?;
        if victim.is_dir() && !victim.to_string_lossy().ends_with('~') {
            return Ok(());
        }
        let own = self.mount.join(format!("bin/{}", self.rng.random::<u64>()));
        fs::rename(self.note(victim.clone()), &own)?;
        let is_dir = own.is_dir();
        let text = if is_dir {
            contents(&try_read_tree(&own)?).concat()
        } else {
            fs::read_to_string(&own)?
        };
        self.ledger.give_up(&text);
        if is_dir { fs::remove_dir_all(own) } else { fs::remove_file(own) }
    }

    fn crash_with_a_file_open(&mut self) {
        let mut unclosed = fs::File::options().append(true).open(self.file());
        unclosed.iter_mut().for_each(|file| {
            let unacknowledged =
                |line: &str| file.write_all(line.as_bytes()).and(Err(Errno::IO.into()));
            self.ledger.record(unacknowledged).unwrap_err();
        });
        self.mount.restart();
    }

    fn run(&mut self, steps: usize) {
        use Errno as E;
        const LOST_RACES: [E; 7] =
            [E::NOENT, E::EXIST, E::NOTDIR, E::ISDIR, E::NOTEMPTY, E::INVAL, E::STALE];
        let crash_at = self.rng.random_range(0..steps * 2);
        for step in 0..steps {
            let kind = self.rng.random_range(0..20);
            let error = errno(self.step(kind));
            let (writer, paths) = (thread::current().id(), std::mem::take(&mut self.chosen));
            self.ledger.history.lock().push(format!("{writer:?}: {kind} on {paths:?}: {error:?}"));
            assert!(error.is_none_or(|error| LOST_RACES.contains(&error)), "{error:?}");
            if step == crash_at {
                self.crash_with_a_file_open();
            }
        }
    }
}

/// A plain client has no way to spare what it has not seen, so it takes only new names.
fn add_file(site: &Site, ledger: &Ledger, rng: &mut SmallRng) {
    let path = format!("{CLIENT_S}/{}", rng.random::<u64>());
    let put = |line: &str| {
        site.put(&path, line);
        Ok(())
    };
    ledger.record(put).unwrap();
    thread::sleep(Duration::from_millis(100));
}

fn racing_writers_lose_no_version(flavor: Flavor) {
    let steps = sized(400, 2000);
    super::repeat(1, |run| {
        let site = Site::holding(flavor, &tree([("bin/", "")]));
        let ledger = Ledger::default();
        let stream = |number: usize| rng(run << 8 | number as u64);
        let mut choices = stream(MOUNTS);
        let mounts = beside(
            || add_file(&site, &ledger, &mut choices),
            || {
                in_parallel(MOUNTS, |number| {
                    let mount = site.impatient_mount(&site.endpoint);
                    let mut writer =
                        Writer { ledger: &ledger, mount, rng: stream(number), chosen: Vec::new() };
                    writer.run(steps);
                    writer.mount
                })
            },
        );
        mounts.iter().for_each(Mount::sync);
        let stored = site.cleared();
        ledger.check(&stored);
        mounts.iter().for_each(|mount| assert_shows(mount, &stored));
        MOUNTS * steps
    });
}
