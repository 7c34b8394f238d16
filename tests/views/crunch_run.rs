//! What crunch-run does with arv-mount, step by step.

use std::fs::{self, File};
use std::path::PathBuf;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::data::tree;
use crate::support::files::*;
use crate::support::mount::MountPoint;
use crate::support::proxy::Request;
use crate::support::{Endpoint, Fault, Flavor, Process, Proxy, Run, Site};
use crate::support::{eventually, random_bytes, scratch, sh};
use crate::{arv_mount, on_both_servers};

on_both_servers!(a_container_reads_its_input_and_leaves_its_output, an_image_is_cached_by_uuid);

struct Container {
    point: MountPoint,
    process: Process,
    endpoint: Endpoint,
    home: TempDir,
}

impl Container {
    fn start(endpoint: &Endpoint, flags: &str) -> Self {
        let (point, home) = (MountPoint::default(), scratch());
        let flags = format!(
            "--foreground --read-write --storage-classes default --crunchstat-interval=0.2 {flags} \
             --mount-by-id by_uuid"
        );
        let mut command = arv_mount(endpoint);
        command.env("HOME", home.path()).current_dir(&home).args(flags.split_whitespace());
        command.arg(point.path());
        let mut process = Process::spawn("arv-mount", command);
        process.wait_until_ready(|| point.path().join("by_id/README").exists());
        Self { point, process, endpoint: endpoint.clone(), home }
    }

    fn join(&self, path: impl AsRef<std::path::Path>) -> PathBuf {
        self.point.path().join(path)
    }

    fn record(&self, dir: &str) -> Value {
        serde_json::from_str(&text(self.join(dir).join(".arvados#collection"))).unwrap()
    }

    fn stop(&mut self) {
        let mut unmount = arv_mount(&self.endpoint);
        unmount.args(["--unmount-timeout=8", "--unmount"]).arg(self.point.path()).succeeds();
        assert!(self.process.wait().success());
        fs::remove_dir(self.point.path()).unwrap();
    }

    /// The totals on the last statistics line of this name.
    fn statistics(&self, name: &str) -> Option<[f64; 2]> {
        let (log, prefix) = (self.process.log(), format!("crunchstat: {name} "));
        let line = log.lines().rev().find_map(|line| line.strip_prefix(&prefix))?;
        let words: Vec<_> = line.split(' ').collect();
        assert_eq!(words[4..8], ["--", "interval", "0.2000", "seconds"], "{line}");
        assert_eq!((words.len(), words[1], words[3]), (12, words[9], words[11]), "{line}");
        Some([0, 2].map(|at| words[at].parse().unwrap()))
    }
}

fn a_container_reads_its_input_and_leaves_its_output(flavor: Flavor) {
    let input = random_bytes(1, 3 << 20);
    let site = Site::holding(flavor, &[("input".to_owned(), input.clone())].into());
    let hash = site.client.portable_data_hash(&site.uuid);
    assert!(arv_mount(&site.endpoint).arg("--version").succeeds().starts_with("arv-mount "));
    let flags = "--allow-other --disk-cache --disk-cache-dir cache --file-cache 2147483648 \
                 --mount-tmp tmp0 --mount-tmp tmp1 --mount-by-pdh by_id --disable-event-listening";
    let mut container = Container::start(&site.endpoint, flags);

    let job = format!("mkdir tmp0/dir; cat < by_id/{hash}/input | cat > tmp0/dir/copy");
    sh(container.point.path(), &job);
    // What a job leaves open counts too.
    let mut open = File::create(container.join("tmp0/open")).unwrap();
    std::io::Write::write_all(&mut open, b"unclosed").unwrap();
    assert_eq!(errno(std::os::unix::fs::symlink("x", container.join("tmp0/l"))), Some(Errno::PERM));
    let output = container.record("tmp0");
    assert_eq!(output["uuid"], Value::Null);
    assert_eq!(output["storage_classes_desired"], json!(["default"]));
    let saved = site.client.create("collection", json!({"manifest_text": output["manifest_text"]}));
    assert_eq!(output["portable_data_hash"], site.client.portable_data_hash(&saved));
    let mut expected = tree([("dir/", ""), ("open", "unclosed")]);
    expected.insert("dir/copy".into(), input.clone());
    assert!(site.client.tree(&saved) == expected);
    assert_eq!(container.record("tmp1")["manifest_text"], "");

    let size = input.len() as f64;
    eventually("the statistics are in", || {
        container.statistics("net:keep0").is_some_and(|[sent, _]| sent >= size + 8.0)
    });
    for name in ["keepcalls", "fuseops", "fuseop:read", "fuseop:write", "fuseop:mkdir"] {
        assert!(container.statistics(name).unwrap().iter().all(|figure| *figure > 0.0), "{name}");
    }
    let [written, read] = container.statistics("blkio:0:0").unwrap();
    assert!(written == size + 8.0 && (size..size + 4096.0).contains(&read), "{written} {read}");
    assert!(container.statistics("keepcache").unwrap()[1] > 0.0);
    eventually("the block is cached", || {
        !sh(&container.home, "find cache -type f -size +1M").is_empty()
    });
    container.stop();
}

fn an_image_is_cached_by_uuid(flavor: Flavor) {
    let site = Site::new(flavor);
    let flags = "--ram-cache --file-cache 67108864 --mount-by-id by_id";
    let mut container = Container::start(&site.endpoint, flags);
    let by_uuid = format!("by_uuid/{}", site.uuid);
    write(container.join(&by_uuid).join("image.sif"), "image").unwrap();
    let hash = container.record(&by_uuid)["portable_data_hash"].as_str().unwrap().to_owned();
    assert_eq!(text(container.join("by_id").join(&hash).join("image.sif")), "image");
    container.stop();
    assert_eq!(site.client.portable_data_hash(&site.uuid), hash);
    assert!(!container.home.path().join(".cache").exists());
}

#[test]
fn failures_of_keep_are_logged_in_the_words_that_become_warnings() {
    let site = Site::holding(Flavor::Stock, &tree([("input", "data")]));
    let proxy = Proxy::start(&site.endpoint);
    let container = Container::start(&proxy, "--retries 0 --mount-tmp tmp0 --mount-by-id by_id");
    proxy.always(Request::is_block_read, Fault::Status(404));
    let input = container.join("by_id").join(&site.uuid).join("input");
    assert_eq!(errno(fs::read(input)), Some(Errno::IO));
    assert!(container.process.log().contains("Block not found error"));

    proxy.always(Request::is_block_write, Fault::Status(500));
    let stored = write(container.join("tmp0/output"), "data")
        .and_then(|()| fs::read(container.join("tmp0/.arvados#collection")));
    assert_eq!(errno(stored), Some(Errno::IO));
    assert!(container.process.log().contains("Keep write error"));
}
