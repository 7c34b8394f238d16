//! Writers take turns under a lock, so each call must do just what it does in a local directory.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use rand::RngExt;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rustix::fs::{CWD, RenameFlags, renameat_with};

use crate::on_both_servers;
use crate::support::data::{rng, tree};
use crate::support::files::*;
use crate::support::{Flavor, Mount, Site, assert_same_tree, read_tree, scratch};

on_both_servers!(mounts_that_take_turns_act_as_one_local_directory);

const TURNS: usize = 60;
const CALLS_IN_A_TURN: usize = 25;
const HANDLES: usize = 3;

#[derive(Debug)]
enum Call {
    Write(String, Vec<u8>),
    WriteNew(String, Vec<u8>),
    Append(String, Vec<u8>),
    Read(String),
    Size(String),
    List(String),
    Unlink(String),
    MakeDir(String),
    RemoveDir(String),
    Rename(String, String, RenameFlags),
    Open(usize, String),
    WriteAt(usize, u64, Vec<u8>),
    SetLength(usize, u64),
    ReadOpen(usize),
    Sync(usize),
}

fn random_path(rng: &mut SmallRng) -> String {
    let depth = *[1, 1, 1, 2, 2, 3].choose(rng).unwrap();
    (0..depth).map(|_| *["a", "b", "c d"].choose(rng).unwrap()).collect::<Vec<_>>().join("/")
}

impl Call {
    fn random(rng: &mut SmallRng) -> Self {
        let (path, other, handle) =
            (random_path(rng), random_path(rng), rng.random_range(0..HANDLES));
        let bytes = (0..rng.random_range(0..12)).map(|_| rng.random_range(b'a'..=b'z')).collect();
        let offset = *[0, 3, 10, 4090, 9000].choose(rng).unwrap();
        match rng.random_range(0..22) {
            0 => Self::Write(path, bytes),
            1 => Self::WriteNew(path, bytes),
            2 => Self::Append(path, bytes),
            3 | 4 => Self::Read(path),
            5 => Self::Size(path),
            6 => Self::List(path),
            7 | 8 => Self::Unlink(path),
            9 | 10 => Self::MakeDir(path),
            11 => Self::RemoveDir(path),
            12 | 13 => Self::Rename(path, other, RenameFlags::empty()),
            14 => Self::Rename(path, other, RenameFlags::NOREPLACE),
            15 => Self::Rename(path, other, RenameFlags::EXCHANGE),
            16 => Self::Open(handle, path),
            17 | 18 => Self::WriteAt(handle, offset, bytes),
            19 => Self::SetLength(handle, offset),
            20 => Self::ReadOpen(handle),
            _ => Self::Sync(handle),
        }
    }
}

/// A program's view of one directory tree.
struct Program<'a> {
    root: &'a Path,
    handles: [Option<File>; HANDLES],
}

impl<'a> Program<'a> {
    fn new(root: &'a Path) -> Self {
        Self { root, handles: Default::default() }
    }

    /// What the call found, as text.
    fn make(&mut self, call: &Call) -> io::Result<String> {
        let at = |path: &String| self.root.join(path);
        let handle = |number: &usize| self.handles[*number].as_ref().ok_or(Errno::BADF);
        match call {
            Call::Write(path, bytes) => write(at(path), bytes)?,
            Call::WriteNew(path, bytes) => write_new(at(path), bytes)?,
            Call::Append(path, bytes) => append(at(path), bytes)?,
            Call::Read(path) => return fs::read_to_string(at(path)),
            Call::Size(path) => {
                let found = fs::metadata(at(path))?;
                return Ok(format!("{:?}", found.is_file().then_some(found.size())));
            }
            Call::List(path) => return fs::read_dir(at(path)).map(|_| names(at(path)).join("/")),
            Call::Unlink(path) => fs::remove_file(at(path))?,
            Call::MakeDir(path) => fs::create_dir(at(path))?,
            Call::RemoveDir(path) => fs::remove_dir(at(path))?,
            Call::Rename(from, to, flags) => renameat_with(CWD, at(from), CWD, at(to), *flags)?,
            Call::Open(number, path) => {
                self.handles[*number].replace(try_open(at(path))?).map(close).transpose()?;
            }
            Call::WriteAt(number, offset, bytes) => handle(number)?.write_all_at(bytes, *offset)?,
            Call::SetLength(number, length) => handle(number)?.set_len(*length)?,
            Call::ReadOpen(number) => {
                let mut bytes = vec![0; 1 << 16];
                let length = handle(number)?.read_at(&mut bytes, 0)?;
                return Ok(String::from_utf8_lossy(&bytes[..length]).into());
            }
            Call::Sync(number) => handle(number)?.sync_all()?,
        }
        Ok(String::new())
    }
}

fn mount_s_turn(mount: &Mount, local: &Path, rng: &mut SmallRng) {
    let lock = File::open(mount.join("lock")).unwrap();
    lock.lock().unwrap();
    let (mut ours, mut oracle) = (Program::new(mount.path()), Program::new(local));
    let calls: Vec<_> = (0..CALLS_IN_A_TURN).map(|_| Call::random(rng)).collect();
    for (index, call) in calls.iter().enumerate() {
        let [found, expected] = [&mut ours, &mut oracle].map(|program| {
            let result = program.make(call);
            result.map(|text| text.replace("\0\0\0\0\0\0\0\0", "_")).map_err(|error| error.kind())
        });
        assert_eq!(found, expected, "at the end of {:?}", &calls[..=index]);
    }
    ours.handles.into_iter().flatten().for_each(|file| close(file).unwrap());
    // A close would release it too, but only after it has returned.
    lock.unlock().unwrap();
}

fn client_s_turn(site: &Site, local: &Path, rng: &mut SmallRng) {
    let (path, content) = (random_path(rng), rng.random::<u32>().to_string());
    if write(local.join(&path), &content).is_ok() {
        site.put(&path, content);
    } else if fs::remove_dir_all(local.join(&path)).is_ok() {
        site.client.remove(&site.uuid, &path);
    }
}

fn mounts_that_take_turns_act_as_one_local_directory(flavor: Flavor) {
    super::repeat(1, |run| {
        let (site, local) = (Site::holding(flavor, &tree([("lock", "")])), scratch());
        write(local.path().join("lock"), "").unwrap();
        let mut mounts = [(); 3].map(|()| site.impatient_mount(&site.endpoint));
        let mut rng = rng(run);
        for _ in 0..TURNS {
            let mount = &mut mounts[rng.random_range(0..3)];
            mount_s_turn(mount, local.path(), &mut rng);
            match rng.random_range(0..30) {
                0 => mount.restart(),
                1..8 => client_s_turn(&site, local.path(), &mut rng),
                _ => {}
            }
        }
        let expected = read_tree(&local);
        assert_same_tree(&site.stored(), &expected);
        for mount in &mounts {
            File::open(mount.join("lock")).unwrap().lock().unwrap();
            assert_same_tree(&read_tree(mount), &expected);
        }
        TURNS * CALLS_IN_A_TURN
    });
}
