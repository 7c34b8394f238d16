//! `--write-back`: its barriers, and its journal through crashes, clashes and full disks.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use rand::RngExt;

use crate::support::data::{rng, tree};
use crate::support::files::{self, Errno, errno, text, versions};
use crate::support::proxy::Request;
use crate::support::*;
use crate::{keep, many_files, on_both_servers, write_tree};

on_both_servers!(
    barriers_wait_for_the_server,
    a_killed_untar_keeps_every_closed_file,
    a_replay_follows_the_conflict_rules,
    an_append_whose_reply_was_lost_is_replayed_once,
    another_api_token_sends_all_that_it_can,
);

const WRITE_BACK: &[&str] = &["--write-back", "--retries=0"];

fn walk(dir: &Path) -> impl Iterator<Item = walkdir::DirEntry> {
    walkdir::WalkDir::new(dir).into_iter().flatten()
}

fn journals(mount: &Mount) -> Vec<PathBuf> {
    let paths = walk(mount.home()).map(walkdir::DirEntry::into_path);
    paths.filter(|path| path.extension().is_some_and(|it| it == "journal")).collect()
}

/// A mount that has checked its permission, and can no longer reach the server.
fn cut_off_mount(site: &Site) -> (Proxy, Mount) {
    let (proxy, mount) = site.proxied_mount(WRITE_BACK);
    sh(&mount, "touch probe; rm probe");
    mount.sync();
    proxy.always(|_| true, Fault::DropRequest);
    (proxy, mount)
}

/// As the user of `mount`.
fn send_journals(site: &Site, mount: &Mount) -> Command {
    let mut send = site.endpoint.keepfs();
    send.env("HOME", mount.home()).args(["sync", &keep(site, "")]);
    send
}

fn crash_and_replay(proxy: &Proxy, mount: &mut Mount) {
    mount.kill();
    mount.process.wait();
    proxy.heal();
    mount.restart();
}

fn barriers_wait_for_the_server(flavor: Flavor) {
    let site = Site::new(flavor);
    let (proxy, mut mount) = site.proxied_mount(WRITE_BACK);
    proxy.always(Request::is_update, Fault::DelayRequest(Duration::from_millis(50)));
    let is_stored = |name: &str| site.stored().get(name).is_some_and(|content| content == b"x");

    let mut file = File::create(mount.join("fsync")).unwrap();
    file.write_all(b"x").and_then(|()| file.sync_all()).unwrap();
    assert!(is_stored("fsync"));

    files::write(mount.join("closed"), "x").unwrap();
    File::open(mount.join("closed")).unwrap().sync_all().unwrap();
    assert!(is_stored("closed"));

    files::write(mount.join("sync"), "x").unwrap();
    mount.sync();
    assert!(is_stored("sync"));

    file.lock().unwrap();
    files::write(mount.join("unlock"), "x").unwrap();
    file.unlock().unwrap();
    assert!(is_stored("unlock"));

    drop(file);
    files::write(mount.join("unmount"), "x").unwrap();
    mount.unmount();
    assert!(is_stored("unmount") && journals(&mount).is_empty());
}

#[test]
fn an_untar_takes_few_requests() {
    let (site, source, files) = (Site::new(Flavor::Ours), scratch(), many_files(2000, 4096));
    write_tree(source.path(), &files);
    let (proxy, mount) = site.proxied_mount(WRITE_BACK);
    let (before, start) = (proxy.requests().len(), Instant::now());
    sh(&mount, &format!("tar -C {:?} -c . | tar -x", source.path()));
    assert_same_tree(&read_tree(&mount), &files);
    assert_same_tree(&site.settled([&mount]), &files);
    // Batches go by the clock, so a slow machine makes more of them.
    let (requests, allowed) = (proxy.requests().len() - before, 10 + 6 * start.elapsed().as_secs());
    assert!(requests as u64 <= allowed, "{requests} requests in {:?}", start.elapsed());
}

/// `tar -v` names a file before it extracts it, so all but the last that it named were closed.
fn a_killed_untar_keeps_every_closed_file(flavor: Flavor) {
    let (site, source) = (Site::new(flavor), scratch());
    let files = many_files(sized(400, 5000), 20_000);
    write_tree(&source.path().join("tree"), &files);
    sh(&source, "tar -C tree -cf archive .");
    let (mut mount, mut random) = (site.mount_with(&["--write-back"]), rng(6));
    for round in 0..sized(5, 50) {
        let (archive, log) =
            (source.path().join("archive"), source.path().join(format!("log{round}")));
        // The pauses let batches go, so that the kill also meets updates on their way.
        let script = format!(
            "mkdir {round}; stdbuf -oL tar -C {round} -xvf {archive:?} --checkpoint=100 \
             --checkpoint-action=exec='sleep 0.1' > {log:?} 2>&1"
        );
        let mut tar = Process::spawn("tar", tools::shell(&mount, &script));
        let lines = || fs::read_to_string(&log).unwrap_or_default();
        let moment = random.random_range(2..files.len());
        eventually("tar has come far enough", || lines().lines().count() >= moment);
        mount.kill();
        tar.wait();
        mount.restart();

        let log = lines();
        let mut closed: Vec<_> = log.lines().map_while(|line| line.strip_prefix("./")).collect();
        closed.pop();
        let found = read_tree(mount.join(round.to_string()));
        for path in closed.into_iter().filter(|path| !path.is_empty()) {
            assert!(found.get(path) == files.get(path), "round {round}: {path} is not whole");
        }
        assert!(found.keys().all(|path| files.contains_key(path)), "{:?}", found.keys());
    }
    mount.sync();
    assert_same_tree(&site.stored(), &read_tree(&mount));
    assert!(journals(&mount).is_empty());
}

fn a_replay_follows_the_conflict_rules(flavor: Flavor) {
    let old = [("edited", "old"), ("log", "1\n"), ("removed", "old"), ("moved", "m"), ("dir/", "")];
    let site = Site::holding(flavor, &tree(old));
    let (proxy, mut mount) = cut_off_mount(&site);
    sh(
        &mount,
        "printf ours | tee edited new; echo ours >> log; rm removed; mv moved there; rmdir dir",
    );
    files::write_new(mount.join("exclusive"), "ours").unwrap();
    for path in ["edited", "new", "exclusive", "removed", "dir/theirs"] {
        site.put(path, "theirs");
    }
    site.put("log", "1\ntheirs\n");
    crash_and_replay(&proxy, &mut mount);

    let stored = site.stored();
    for path in ["edited", "new", "exclusive"] {
        assert_eq!(versions(&stored, path), ["ours", "theirs"], "{path}");
        assert_eq!(text(mount.join(path)), "theirs");
    }
    assert_eq!(versions(&stored, "log"), ["1\ntheirs\nours\n"]);
    assert_eq!(versions(&stored, "removed"), ["theirs"]);
    assert_eq!(versions(&stored, "dir/theirs"), ["theirs"]);
    assert_eq!(
        (versions(&stored, "moved").len(), versions(&stored, "there")),
        (0, vec!["m".into()])
    );
}

fn an_append_whose_reply_was_lost_is_replayed_once(flavor: Flavor) {
    let site = Site::holding(flavor, &tree([("log", "1\n")]));
    let (proxy, mut mount) = site.proxied_mount(WRITE_BACK);
    let publishes = |request: &Request| {
        request.is_update() && request.body.contains(r#""/log":"manifest_text/"#)
    };
    proxy.always(publishes, Fault::DelayReply(Duration::from_secs(60)));
    files::append(mount.join("log"), "2\n").unwrap();
    eventually("the append is stored", || site.stored()["log"] != b"1\n");
    assert_eq!((proxy.faults(), journals(&mount).len()), (1, 1));
    crash_and_replay(&proxy, &mut mount);
    assert_same_tree(&site.settled([&mount]), &tree([("log", "1\n2\n")]));
}

/// Large enough to be uploaded before its close, so that the journal has only signatures for it.
fn large(stream: u64) -> Vec<u8> {
    random_bytes(stream, 5 << 20)
}

/// A mount that reaches Keep and can read the collection, but gets no update through.
fn stuck_mount(site: &Site) -> (Proxy, Mount) {
    let (proxy, mount) = cut_off_mount(site);
    proxy.always(Request::is_update, Fault::DropRequest);
    (proxy, mount)
}

fn crash_with_signatures_in_the_journal(site: &Site) -> Mount {
    let (_proxy, mut mount) = stuck_mount(site);
    let edited = files::open(mount.join("edited"));
    edited.write_all_at(b"new", 0).and_then(|()| files::close(edited)).unwrap();
    files::write(mount.join("part"), large(1)).unwrap();
    sh(&mount, "printf tail >> part; mv part large; rm source; printf small > small");
    mount.kill();
    mount.process.wait();
    mount
}

fn another_api_token_sends_all_that_it_can(flavor: Flavor) {
    let old = tree([("edited", "old file"), ("source", "s")]);
    let mut site = Site::on(Server::start(flavor), &old);
    let mount = crash_with_signatures_in_the_journal(&site);
    let token = site.server().store.command(&["admin", "token", "create", "user"]).succeeds();
    let message = send_journals(&site, &mount).env("ARVADOS_API_TOKEN", token.trim()).fails();
    assert!(message.contains("the API token that wrote them"), "{message}");
    let mut expected = tree([("edited", "new file"), ("source", "s"), ("small", "small")]);
    assert_same_tree(&site.tree(), &expected);

    send_journals(&site, &mount).succeeds();
    expected.remove("source");
    expected.insert("large".into(), [&large(1)[..], b"tail"].concat());
    assert_same_tree(&site.tree(), &expected);
}

/// One wait serves two mounts: one that dies at once, and one that lives to renew its signatures.
#[test]
fn a_journal_outlasts_its_signatures() {
    let server = Server::with(&Store::default(), Flavor::Stock, |it| it.arg("--signature-ttl=6"));
    let site = Site::on(server, &tree([("edited", "old file"), ("source", "s")]));
    let early = crash_with_signatures_in_the_journal(&site);
    let (_proxy, mut late) = stuck_mount(&site);
    files::write(late.join("renewed"), large(2)).unwrap();
    let (expiry, journal) = (Instant::now() + Duration::from_secs(6), journals(&late).remove(0));
    let first = fs::read(&journal).unwrap();
    std::thread::sleep(expiry - Instant::now());
    eventually("the journal is renewed", || !fs::read(&journal).unwrap().starts_with(&first));
    late.kill();
    late.process.wait();
    send_journals(&site, &late).succeeds();

    let message = send_journals(&site, &early).fails();
    assert!(message.contains("5242880 of its bytes") && message.contains(".expired"), "{message}");
    let mut expected = tree([("edited", "new file"), ("source", "s"), ("small", "small")]);
    expected.insert("renewed".into(), large(2));
    assert_same_tree(&site.tree(), &expected);
    let saved = read_tree(early.home().join(".local/state/keepfs/rejected").join(&site.uuid));
    assert_eq!(versions(&saved, "part"), ["tail"]);
    send_journals(&site, &early).succeeds();
}

#[test]
fn a_failed_barrier_loses_nothing_and_the_journal_is_private() {
    let site = Site::new(Flavor::Ours);
    let (proxy, mount) = cut_off_mount(&site);
    files::write(mount.join("f"), "secret").unwrap();
    assert_eq!(errno(File::open(mount.join("f")).unwrap().sync_all()), Some(Errno::IO));
    assert!(mount.command("sync").fails().contains("keepfs sync keep:"));
    assert_eq!(text(mount.join("f")), "secret");
    assert!(mount.status()["commits"]["pending"].as_u64() > Some(0));

    let journal = fs::read(&journals(&mount)[0]).unwrap();
    assert!(!String::from_utf8_lossy(&journal).contains(&site.endpoint.token));
    for entry in walk(&mount.home().join(".local/state/keepfs")) {
        assert_eq!(fs::metadata(entry.path()).unwrap().mode() & 0o077, 0, "{entry:?}");
    }
    proxy.heal();
    eventually("the mount tries again", || site.stored() == tree([("f", "secret")]));
}

#[test]
fn the_journal_is_bounded() {
    const LIMIT: u64 = 256 << 20;
    const FILE: usize = 8 << 20;
    let site = Site::new(Flavor::Ours);
    let (proxy, mount) = cut_off_mount(&site);
    let content = vec![1; FILE];
    let write = |n: &usize| files::write(mount.join(n.to_string()), &content).is_ok();
    let accepted = (0..40).take_while(write).count();
    let size: u64 = journals(&mount).iter().map(|it| fs::metadata(it).unwrap().len()).sum();
    assert!(accepted < 40 && size <= LIMIT + 2 * FILE as u64, "{accepted} files in {size} bytes");
    proxy.heal();
    mount.command("sync").outcome();
    let manifest = keepfs::manifest::parse(&site.client.manifest(&site.uuid)).unwrap();
    for n in 0..accepted {
        assert_eq!(manifest.file(&n.to_string()).unwrap().extents.size(), FILE as u64);
    }
}

#[test]
fn a_full_disk_under_the_journal_loses_no_closed_file() {
    let (site, disk) = (Site::new(Flavor::Ours), Tmpfs::new(1));
    let proxy = Proxy::start(&site.endpoint);
    let mut command = proxy.keepfs();
    command.args(["mount", "--read-write", "--collection", &site.uuid]).args(WRITE_BACK);
    command.env("XDG_STATE_HOME", disk.path());
    let mut mount = Mount::run(command);
    let write = |n: u64| files::write(mount.join(n.to_string()), random_bytes(n, 300_000));

    // While the server answers, the disk only slows the writer.
    (0..8).for_each(|n| write(n).unwrap());
    mount.sync();
    proxy.always(|_| true, Fault::DropRequest);
    let failed = (8..16).find(|n| write(*n).is_err()).unwrap();
    assert!(failed > 8);
    crash_and_replay(&proxy, &mut mount);
    let stored = site.settled([&mount]);
    assert!((0..failed).all(|n| stored[&n.to_string()] == random_bytes(n, 300_000)));
}

#[test]
fn a_journal_of_a_newer_format_is_refused_and_left_alone() {
    let site = Site::new(Flavor::Ours);
    let (proxy, mut mount) = cut_off_mount(&site);
    files::write(mount.join("f"), "x").unwrap();
    mount.kill();
    mount.process.wait();
    proxy.heal();
    let journal = journals(&mount).remove(0);
    let ours = fs::read(&journal).unwrap();
    let newer =
        [b"keepfs journal 99\n", ours.strip_prefix(b"keepfs journal 1\n").unwrap()].concat();
    let mut send = send_journals(&site, &mount);

    fs::write(&journal, &newer).unwrap();
    assert!(send.fails().contains("format version 99"));
    let mut job = site.endpoint.keepfs();
    job.env("HOME", mount.home()).current_dir(mount.home());
    job.args(["run", "--out", &format!("out={}", site.uuid), "--", "true"]).succeeds();
    assert!(fs::read(&journal).unwrap() == newer && site.tree().is_empty());
    fs::write(&journal, ours).unwrap();
    send.succeeds();
    assert_same_tree(&site.tree(), &tree([("f", "x")]));
}

#[test]
fn the_journal_of_another_host_is_sent_only_when_asked_for() {
    let site = Site::new(Flavor::Ours);
    let (_proxy, mut mount) = cut_off_mount(&site);
    files::write(mount.join("f"), "x").unwrap();
    mount.kill();
    mount.process.wait();
    sh(mount.home(), "cd .local/state/keepfs/journal; mv * node17");
    assert!(send_journals(&site, &mount).fails().contains("--from-host node17"));
    assert!(site.tree().is_empty());
    send_journals(&site, &mount).args(["--from-host", "node17"]).succeeds();
    assert_same_tree(&site.tree(), &tree([("f", "x")]));
}

#[test]
fn a_mount_leaves_the_journal_of_a_live_one_alone() {
    let site = Site::new(Flavor::Ours);
    let (proxy, mount) = cut_off_mount(&site);
    files::append(mount.join("log"), "x").unwrap();
    assert!(send_journals(&site, &mount).fails().contains("still runs"));
    assert!(site.tree().is_empty());
    proxy.heal();
    assert_same_tree(&site.settled([&mount]), &tree([("log", "x")]));
}

#[test]
fn an_unanswered_append_behind_a_change_that_was_held_back_is_made_once() {
    let mut site = Site::on(Server::start(Flavor::Ours), &tree([("log", "a")]));
    let (proxy, mut mount) = stuck_mount(&site);
    files::write(mount.join("large"), large(1)).unwrap();
    files::append(mount.join("log"), "b").unwrap();
    mount.kill();
    mount.process.wait();
    let mut is_cut = false;
    proxy.set(move |request| {
        let names = |path: &str| request.body.contains(path);
        let was_cut = is_cut;
        is_cut |= request.is_update() && names("/log") && !names("/large");
        if was_cut { Some(Fault::DropRequest) } else { is_cut.then_some(Fault::DropReply) }
    });
    let token = site.server().store.command(&["admin", "token", "create", "user"]).succeeds();
    let mut send = proxy.keepfs();
    send.env("HOME", mount.home()).env("ARVADOS_API_TOKEN", token.trim());
    send.args(["sync", "--retries=0", &keep(&site, "")]).fails();
    assert_same_tree(&site.tree(), &tree([("log", "ab")]));

    send_journals(&site, &mount).succeeds();
    assert_eq!(site.tree()["log"], b"ab");
    assert!(site.tree()["large"] == large(1));
}
