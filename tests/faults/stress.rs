//! Eight `find`s, writers and remote changes, with caches too small for any of it.

use std::fs;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rand::RngExt;
use serde_json::json;

use crate::on_both_servers;
use crate::support::data::rng;
use crate::support::files::*;
use crate::support::{Flavor, Mount, Site, Tree, in_parallel, random_bytes, sh, sized};

on_both_servers!(nothing_stalls_vanishes_or_grows);

const COLLECTIONS: usize = 6;
const STEADY_FILES: usize = 200;
const STALL: Duration = Duration::from_secs(60);

fn nothing_stalls_vanishes_or_grows(flavor: Flavor) {
    let site = Site::new(flavor);
    let project = json!({"name": site.uuid, "group_class": "project"});
    let project = site.client.create("group", project);
    let path = |n: usize| format!("d{}/steady{n}", n % 10);
    let steady: Tree = (0..STEADY_FILES).map(|n| (path(n), random_bytes(n as u64, 9000))).collect();
    let manifest = site.client.store(&steady);
    let uuids = (0..COLLECTIONS).map(|n| {
        let record =
            json!({"name": format!("c{n}"), "owner_uuid": project, "manifest_text": manifest});
        site.client.create("collection", record)
    });
    let uuids: Vec<_> = uuids.collect();
    let tiny = ["--ram-cache", "--memory", "1MiB", "--directory-cache", "1", "--refresh-time", "1"];
    let mount = Mount::start(
        &site.endpoint,
        &[&["--read-write", "--project", &project], &tiny[..]].concat(),
    );

    let (start, length) = (Instant::now(), Duration::from_secs(sized(5, 600)));
    let samples = Mutex::new(Vec::new());
    let slowest = in_parallel(13, |role| {
        let (mut rng, mut slowest) = (rng(role as u64), Duration::ZERO);
        while start.elapsed() < length {
            let (n, collection) =
                (rng.random_range(0..STEADY_FILES), rng.random_range(0..COLLECTIONS));
            let (dir, began) = (mount.join(format!("c{collection}")), Instant::now());
            match role {
                0..8 => {
                    // Only the files that come and go may be missing.
                    let find = "find . -name 'steady*' -size +1";
                    assert_eq!(sh(&mount, find).lines().count(), COLLECTIONS * STEADY_FILES);
                    assert!(fs::read(dir.join(path(n))).unwrap() == steady[&path(n)]);
                }
                8 | 9 => {
                    let (file, content) = (
                        dir.join(format!("d1/passing{role}")),
                        random_bytes(rng.random(), n * 100),
                    );
                    write(&file, &content).unwrap();
                    assert!(fs::read(&file).unwrap() == content);
                    fs::remove_file(file).unwrap();
                }
                10 => {
                    let passing = format!("d{}/passing-remote{}", n % 10, rng.random::<u32>());
                    site.client.put_file(&uuids[collection], &passing, "x");
                    site.client.remove(&uuids[collection], &passing);
                }
                11 => site.client.put_file(&uuids[collection], &path(n), &steady[&path(n)]),
                _ => {
                    samples
                        .lock()
                        .push((mount.process.memory("VmRSS"), mount.process.open_descriptors()));
                    std::thread::sleep(length / 100);
                    continue;
                }
            }
            slowest = slowest.max(began.elapsed());
        }
        slowest
    });

    let samples = samples.into_inner();
    let peak =
        |part: &[(u64, usize)]| part.iter().fold((0, 0), |a, b| (a.0.max(b.0 >> 20), a.1.max(b.1)));
    let (early, late) = (peak(&samples[..samples.len() / 3]), peak(&samples));
    let slowest = slowest.into_iter().max().unwrap();
    println!(
        "MiB and descriptors: {early:?} early, {late:?} at most; the slowest step took {slowest:?}"
    );
    assert!(slowest < STALL && late.0 <= early.0 + 48 && late.1 <= early.1 + 32);
    assert_eq!(mount.status()["commits"]["errors"], 0);
}
