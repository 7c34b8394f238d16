//! What only whole processes show: peak memory, descriptors, and a cache shared between them.

use std::fs::{self, File};
use std::io::{Read, Write};

use rustix::process::{Pid, Resource, Rlimit, prlimit};

use crate::rig::{KIB, MIB};
use crate::support::proxy::Request;
use crate::support::{
    Flavor, Mount, Server, Site, Store, Tree, in_parallel, random_bytes, scratch, sized,
};

#[test]
fn two_mounts_with_256_descriptors_fetch_each_block_once_between_them() {
    const FILES: usize = 300;
    let (site, cache) = (Site::new(Flavor::Ours), scratch());
    let content = |number: usize| random_bytes(number as u64, 20 * KIB);
    let line =
        |number| format!(". {} 0:{}:{number}\n", site.client.put_block(&content(number)), 20 * KIB);
    let manifest: String = (0..FILES).map(line).collect();
    site.client
        .replace_files(&site.uuid, serde_json::json!({"/": "manifest_text/"}), &manifest)
        .ok();
    let proxy = crate::support::Proxy::with_keep_servers(&site.endpoint, 3);
    let flags = ["--disk-cache-dir", cache.path().to_str().unwrap()];
    let mounts = [(); 2].map(|()| Mount::collection_with(&proxy, &site.uuid, &flags));
    for mount in &mounts {
        let limit = Rlimit { current: Some(256), maximum: Some(256) };
        prlimit(Pid::from_raw(mount.process.pid() as i32), Resource::Nofile, limit).unwrap();
    }
    in_parallel(100, |job| {
        for number in (job / 2..FILES).step_by(50) {
            assert!(fs::read(mounts[job % 2].join(number.to_string())).unwrap() == content(number));
        }
    });
    assert_eq!(proxy.count(Request::is_block_read), FILES);
}

#[test]
fn streaming_either_way_stays_within_the_budget() {
    let (site, pages) = (Site::new(Flavor::Ours), sized(256, 10 << 10));
    let noise = random_bytes(1, 2 * MIB);
    let page = |number: usize| &noise[number..][..MIB];
    let assert_bounded = |mount: &Mount| {
        let peak = mount.process.memory("VmHWM");
        assert!(peak < (160 + 64) * MIB as u64, "{} MiB", peak >> 20);
    };
    let writer = site.mount_with(&["--memory", "160MiB"]);
    let mut file = File::create(writer.join("large")).unwrap();
    (0..pages).for_each(|number| file.write_all(page(number)).unwrap());
    file.sync_all().unwrap();
    assert_bounded(&writer);
    for cache in ["--disk-cache", "--ram-cache"] {
        let reader = site.mount_with(&["--memory", "160MiB", cache]);
        let (mut file, mut found) = (File::open(reader.join("large")).unwrap(), vec![0; MIB]);
        for number in 0..pages {
            file.read_exact(&mut found).unwrap();
            assert!(found == page(number), "MiB {number}");
        }
        assert_bounded(&reader);
        assert_eq!(reader.status()["blocks"]["bytes_received"], pages * MIB, "{cache}");
    }
}

#[test]
fn mounts_of_a_local_store_share_the_disk_cache() {
    let (home, bytes) = (scratch(), random_bytes(1, MIB));
    let mount = || {
        let mut command = crate::support::keepfs();
        command.args(["mount", "--local"]).arg(home.path().join("store"));
        command.args(["--disk-cache", "--disk-cache-dir"]).arg(home.path().join("cache"));
        Mount::run(command)
    };
    fs::write(mount().join("file"), &bytes).unwrap();
    for fetches in [1, 0] {
        let reader = mount();
        assert!(fs::read(reader.join("file")).unwrap() == bytes);
        assert_eq!(reader.status()["blocks"]["gets"], fetches);
    }
}

#[test]
fn a_file_stays_open_for_longer_than_its_blocks_are_signed() {
    let server =
        Server::with(&Store::default(), Flavor::Ours, |serve| serve.arg("--signature-ttl=6"));
    let (site, bytes) = (Site::on(server, &Tree::new()), random_bytes(1, 8 * MIB));
    let mount = site.mount_with(&["--memory", "8MiB"]);
    let mut file = File::create(mount.join("slow")).unwrap();
    file.write_all(&bytes).unwrap();
    std::thread::sleep(std::time::Duration::from_secs(8));
    file.sync_all().unwrap();
    assert!(site.stored()["slow"] == bytes);
}
