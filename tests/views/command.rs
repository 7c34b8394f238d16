//! The command line: starting, stopping, exit statuses and the remaining flags.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixDatagram;
use std::process::Command;
use std::time::Duration;

use serde_json::Value;
use tempfile::TempDir;

use crate::support::data::tree;
use crate::support::files::*;
use crate::support::mount::MountPoint;
use crate::support::process::Signal;
use crate::support::proxy::Request;
use crate::support::{Fault, Flavor, Mount, Process, Proxy, Run, Site, Tmpfs};
use crate::support::{eventually, keepfs, scratch, sh, tool};
use crate::{Project, arv_mount, is_for_api};

/// A collection that holds `file`, and a place to mount it.
struct Setting {
    point: MountPoint,
    site: Site,
    home: TempDir,
}

impl Setting {
    fn new() -> Self {
        let site = Site::holding(Flavor::Ours, &tree([("file", "text")]));
        Self { point: MountPoint::default(), site, home: scratch() }
    }

    fn arv_mount(&self, flags: &[&str]) -> Command {
        let mut command = arv_mount(&self.site.endpoint);
        command.env("HOME", self.home.path()).args(["--collection", &self.site.uuid]).args(flags);
        command
    }

    fn on_point(&self, flags: &[&str]) -> Command {
        let mut command = self.arv_mount(flags);
        command.arg(self.point.path());
        command
    }

    /// The script finds the mount point in `$0`.
    fn exec(&self, script: &str) -> Command {
        let mut command = self.on_point(&["--read-write"]);
        command.args(["--exec", "sh", "-c", script]).arg(self.point.path());
        command
    }
}

fn status_of(command: &mut Command) -> Option<i32> {
    command.outcome().status.code()
}

#[test]
fn a_mount_detaches_once_it_is_ready_and_is_read_only_by_default() {
    let setting = Setting::new();
    // Reading the pipes to their end shows that the mount has let go of them.
    let output = setting.on_point(&["--read-write", "--read-o"]).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    let file = setting.point.path().join("file");
    assert_eq!(text(&file), "text");
    assert_eq!(errno(write(&file, "")), Some(Errno::ROFS));
    assert!(setting.on_point(&[]).fails().contains("mounted already"));

    setting.on_point(&["--replace", "--read-write"]).succeeds();
    write(&file, "changed").unwrap();
    for _ in 0..2 {
        keepfs().args(["mount", "--unmount"]).arg(setting.point.path()).succeeds();
        assert!(!setting.point.is_mounted());
    }
    assert_eq!(setting.site.tree(), tree([("file", "changed")]));
}

#[test]
fn starting_takes_two_requests() {
    let site = Site::holding(Flavor::Ours, &tree([("file", "text")]));
    let (proxy, mount) = site.proxied_mount(&["--disable-event-listening"]);
    assert_eq!(names(&mount), ["file"]);
    assert_eq!(proxy.count(is_for_api), 2, "{:#?}", proxy.requests());
}

#[test]
fn exec_gives_the_status_of_its_command() {
    let setting = Setting::new();
    assert_eq!(setting.exec("cat $0/file; echo new > $0/new").succeeds(), "text");
    assert_eq!(setting.site.tree(), tree([("file", "text"), ("new", "new\n")]));
    assert_eq!(status_of(&mut setting.exec("exit 7")), Some(7));
    assert_eq!(status_of(&mut setting.exec("kill -TERM $$")), Some(256 - 15));
    assert_eq!(status_of(setting.on_point(&[]).args(["--exec", "/no/such"])), Some(libc::ENOENT));
    let echoed = setting.on_point(&["--exec", "echo", "--all", "--", "x", "--"]).succeeds();
    assert_eq!(echoed, "--all -- x\n");
    assert!(!setting.point.is_mounted());
}

#[test]
fn exec_passes_signals_on_and_stays_mounted_meanwhile() {
    let setting = Setting::new();
    let script =
        "trap 'echo last > $0/file; exit 3' TERM; echo ready; while sleep 0.02; do :; done";
    let mut process = Process::spawn("arv-mount", setting.exec(script));
    eventually("the command runs", || process.log().contains("ready"));
    assert_eq!(process.terminate().code(), Some(3));
    assert_eq!(setting.site.tree(), tree([("file", "last\n")]));
}

#[test]
fn bad_arguments_exit_2_and_a_failed_start_exits_1() {
    let setting = Setting::new();
    for (flags, status, cause) in [
        ("--home --shared", 2, "cannot be used with"),
        ("--replace --unmount", 2, "cannot be used with"),
        ("--collection results", 2, "uuid"),
        ("--filters [[1]]", 2, "list of filters"),
        (r#"--filters [["name","=",{}]]"#, 2, "an object"),
        ("--filters /no/such.json", 2, "readable file"),
        ("--encoding utf-16", 2, "ASCII"),
        ("--refresh-time=-1", 2, "seconds"),
        ("--unmount-timeout 1e19 --write-back", 1, "--read-write"),
        ("--file-cache lots", 2, "size"),
        ("--exec true", 2, "mount point"),
        ("--home --mount-tmp tmp", 1, "--custom"),
        ("--mount-tmp a/b", 1, "one directory name"),
        ("--mount-tmp a --mount-home a", 1, "two --mount-* flags"),
        ("--project zzzzz-j7d0g-000000000000000", 1, "cannot read project"),
        ("--logfile /no/such/log", 1, "cannot open the log"),
    ] {
        let mut command = arv_mount(&setting.site.endpoint);
        command.env("HOME", setting.home.path()).args(flags.split(' ')).arg(setting.point.path());
        let outcome = command.outcome();
        assert_eq!(outcome.status.code(), Some(status), "{flags}: {outcome:?}");
        assert!(outcome.stderr.contains(cause), "{flags}: {outcome:?}");
    }
    let store = setting.point.path().join("store");
    let mut command = setting.on_point(&["--local", store.to_str().unwrap()]);
    assert!(command.fails().contains("hide its own store"));
    assert!(setting.arv_mount(&["/no/such/dir"]).fails().contains("/no/such/dir"));
    assert!(!setting.point.is_mounted());
}

#[test]
fn unmount_all_takes_every_mount_of_its_subtype_and_nothing_else() {
    let (setting, disk) = (Setting::new(), Tmpfs::new(1));
    let top = setting.point.path();
    sh(top, "mkdir 'a b' c; ln -s 'a b' link");
    setting.arv_mount(&["--subtype", "job"]).arg(top.join("link")).succeeds();
    setting.arv_mount(&["--subtype", "other"]).arg(top.join("c")).succeeds();
    let is_mounted = |name: &str| top.join(name).join("file").exists();

    let refusal = setting.on_point(&["--unmount-all", "--subtype", "job"]).fails();
    let left = [is_mounted("a b"), is_mounted("c")];
    setting.on_point(&["--unmount-all"]).succeeds();
    assert!(refusal.contains("fuse.other") && left == [false, true] && !is_mounted("c"));
    assert!(
        setting.arv_mount(&["--unmount"]).arg(disk.path()).fails().contains("not a FUSE mount")
    );
}

#[test]
fn a_mount_in_use_comes_off_only_by_force_and_keeps_what_was_written() {
    let site = Site::new(Flavor::Ours);
    let mut mount = site.mount();
    let mut file = File::create(mount.join("open")).unwrap();
    std::io::Write::write_all(&mut file, b"unclosed").unwrap();
    assert!(mount.command("unmount").fails().contains("--force") && mount.is_mounted());
    mount.command("unmount").arg("--force=30").succeeds();
    assert!(mount.process.wait().success());
    assert_eq!(site.tree(), tree([("open", "unclosed")]));
    assert!(mount.command("unmount").fails().contains("nothing is mounted"));
}

#[test]
fn an_unmount_that_times_out_exits_1_and_the_commit_still_arrives() {
    let site = Site::new(Flavor::Ours);
    let (proxy, mut mount) = site.proxied_mount(&["--write-back"]);
    write(mount.join("slow"), "").unwrap();
    mount.sync();
    proxy.times(1, Request::is_update, Fault::DelayRequest(Duration::from_secs(3)));
    write(mount.join("slow"), "text").unwrap();
    let mut unmount = arv_mount(&site.endpoint);
    let complaint = unmount.args(["--unmount-timeout=1", "--unmount"]).arg(mount.path()).fails();
    assert!(complaint.contains("still finishing") && !mount.is_mounted(), "{complaint}");
    assert!(mount.process.wait().success());
    assert_eq!(site.tree(), tree([("slow", "text")]));
}

#[test]
fn a_frozen_mount_can_be_replaced() {
    let setting = Setting::new();
    let mut frozen = Process::spawn("arv-mount", setting.on_point(&["--foreground"]));
    frozen.wait_until_ready(|| setting.point.path().join("file").exists());
    frozen.signal(Signal::STOP);
    setting.on_point(&["--replace", "--unmount-timeout=0.2"]).succeeds();
    // When it ends, the old process must not take the new mount along.
    frozen.signal(Signal::CONT);
    frozen.wait();
    assert_eq!(text(setting.point.path().join("file")), "text");
    setting.on_point(&["--unmount"]).succeeds();
}

#[test]
fn systemd_hears_when_the_mount_is_ready() {
    let setting = Setting::new();
    let path = setting.home.path().join("notify");
    let socket = UnixDatagram::bind(&path).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    let mut command = setting.on_point(&["--foreground"]);
    command.env("NOTIFY_SOCKET", path);
    let mut process = Process::spawn("arv-mount", command);
    let mut message = [0; 64];
    let len = socket.recv(&mut message).unwrap();
    assert!(message[..len].starts_with(b"READY=1") && setting.point.is_mounted());
    process.signal(Signal::HUP);
    assert!(process.wait().success() && !setting.point.is_mounted());
}

#[test]
fn the_log_goes_to_its_file_and_holds_no_token() {
    let setting = Setting::new();
    let mut command = setting.on_point(&["--debug", "--logfile", "log"]);
    let outcome = command.current_dir(&setting.home).args(["--exec", "true"]).outcome();
    assert!(outcome.status.success() && outcome.stderr.is_empty(), "{outcome:?}");
    let pattern = r"^[-0-9]{10} [:0-9]{8} keepfs[a-z:_]*\[[0-9]+\] DEBUG: mounted on";
    tool("grep").args(["-E", pattern]).arg(setting.home.path().join("log")).succeeds();
    assert!(!text(setting.home.path().join("log")).contains(&setting.site.endpoint.token));
}

#[test]
fn settings_conf_works_as_people_save_it() {
    let setting = Setting::new();
    let crate::Endpoint { host, token } = &setting.site.endpoint;
    let dir = setting.home.path().join(".config/arvados");
    fs::create_dir_all(&dir).unwrap();
    let mount_with = |settings: String| {
        fs::write(dir.join("settings.conf"), settings).unwrap();
        let mut command = keepfs();
        command.env("HOME", setting.home.path()).args(["mount", "--exec", "true", "--"]);
        command.arg(setting.point.path()).outcome()
    };
    let outcome = mount_with(format!(
        "\u{feff}# mine\r\nexport ARVADOS_API_HOST = \"https://{host}/\"\r\n\r\n\
         ARVADOS_API_TOKEN='{token}'\r\nARVADOS_API_HOST_INSECURE=yes"
    ));
    assert!(outcome.status.success(), "{outcome:?}");
    let complaint = mount_with(format!("ARVADOS_API_HOST={host}\n{token}\n")).stderr;
    assert!(complaint.contains("line 2") && !complaint.contains(token), "{complaint}");
}

#[test]
fn names_are_translated_from_the_mount_s_encoding() {
    let site = Site::holding(Flavor::Ours, &tree([("café", "one")]));
    let mount = site.mount_with(&["--encoding", "latin-1"]);
    assert_eq!(text(mount.join(OsStr::from_bytes(b"caf\xe9"))), "one");
    write(mount.join(OsStr::from_bytes(b"th\xe9")), "two").unwrap();
    assert_eq!(site.tree(), tree([("café", "one"), ("thé", "two")]));
}

#[test]
fn storage_classes_go_with_new_collections() {
    let project = Project::new(Flavor::Ours);
    let proxy = Proxy::start(&project.site.endpoint);
    let mount = project.mount_through(&proxy, &["--storage-classes", " default,"]);
    fs::create_dir(mount.join("new")).unwrap();
    let request = proxy.requests().into_iter().find(|request| request.method == "POST").unwrap();
    let body: Value = serde_json::from_str(&request.body).unwrap();
    assert_eq!(body["collection"]["storage_classes_desired"], serde_json::json!(["default"]));
}

#[test]
fn only_the_flags_for_memory_size_the_memory() {
    let site = Site::new(Flavor::Ours);
    for (flags, mebibytes) in [
        ("--file-cache 100GiB", 384),
        ("--ram-cache --file-cache 134217728", 128),
        ("--ram-cache --file-cache 0", 384),
        ("--ram-cache --disk-cache --file-cache 1GiB --memory 64MiB", 64),
    ] {
        let mount = site.mount_with(&flags.split(' ').collect::<Vec<_>>());
        assert_eq!(mount.status()["blocks"]["memory_budget"], mebibytes << 20, "{flags}");
    }
}

#[test]
fn a_local_store_has_views_too() {
    let store = scratch();
    let mut command = keepfs();
    command.args(["mount", "--home", "--local"]).arg(store.path());
    let mount = Mount::run(command);
    sh(&mount, "mkdir results; echo hi > results/file");
    assert_eq!(sh(&mount, "echo * */*"), "default results results/file\n");
}
