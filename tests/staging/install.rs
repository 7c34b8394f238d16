//! The packages, and an ordinary user's mounts. Both run in namespaces of their own, which leave
//! the machine's files, mounts and `/dev/fuse` as they are.

use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::time::Duration;

use crate::support::files::text;
use crate::support::tmpfs::as_root;
use crate::support::tools::KEEPFS;
use crate::support::*;
use crate::{many_files, write_tree};

const CHECKOUT: &str = env!("CARGO_MANIFEST_DIR");

/// Mounts a new local store with `keepfs` from PATH, and reads a file back from a second mount.
const ROUND_TRIP: &str = "
    keepfs mount --local store mnt; echo hello > mnt/file; keepfs unmount mnt; test ! -e mnt/file
    keepfs mount --local store mnt; cat mnt/file; keepfs unmount mnt
";

/// Runs a script as root in an empty tmpfs, with `$1` and so on. All that it starts ends with it.
#[track_caller]
fn isolated(script: &str, arguments: &[&Path]) -> String {
    let dir = scratch();
    let start =
        "mount -t tmpfs tmpfs \"$0\"; cd \"$0\"; export HOME=$0 PATH=/usr/sbin:/usr/bin:/sbin:/bin";
    as_root("unshare")
        .args([
            "--mount",
            "--pid",
            "--kill-child",
            "--mount-proc",
            "bash",
            "-euo",
            "pipefail",
            "-c",
        ])
        .arg(format!("{start}\n{script}"))
        .arg(dir.path())
        .args(arguments)
        .succeeds()
}

#[test]
fn the_packages_install_and_mount() {
    let out = scratch();
    let built =
        tool(Path::new(CHECKOUT).join("packaging/build")).arg(out.path()).arg(KEEPFS).succeeds();
    let packages: Vec<_> = built.lines().map(Path::new).collect();
    let script = format!(
        r#"
        for dir in usr var etc; do
            mkdir $dir $dir.work
            mount -t overlay overlay -o lowerdir=/$dir,upperdir=$dir,workdir=$dir.work /$dir
        done
        dpkg --install --no-triggers --path-include='*' "$1" >&2
        {ROUND_TRIP}
        echo "$PWD/store $PWD/mnt keepfs ro,refresh_time=5,nofail,x-systemd.automount 0 0" > /etc/fstab
        mount -a; mount -a; findmnt -no FSTYPE mnt; cat mnt/file
        if touch mnt/other; then exit 1; fi
        if mount -o remount,rw "$PWD/mnt"; then exit 1; fi
        kill -KILL "$(keepfs status mnt | awk '/^Process/ {{ print $2 + 0 }}')"
        while stat -f mnt >&2; do sleep 0.02; done
        mount "$PWD/mnt"; test -s mnt/file
        umount mnt
        test -e /usr/share/doc/keepfs/docs/performance.svg
        PATH=/usr/lib/keepfs/bin:$PATH arv-mount --local store mnt --exec cat mnt/file
        test ! -e /usr/bin/arv-mount
        zgrep -q 'write\\-back' /usr/share/man/man1/keepfs-mount.1.gz
        (source /usr/share/bash-completion/completions/keepfs
         COMP_WORDS=(keepfs run --gra) COMP_CWORD=2; _keepfs keepfs --gra run; echo "${{COMPREPLY[@]}}")
        dpkg --purge --no-triggers keepfs >&2; hash -r

        tar -xf "$2" -C /usr/local --strip-components=1
        PATH=/usr/local/bin:$PATH; rm -r store
        {ROUND_TRIP}
        grep -h ^ExecStart= /usr/local/lib/systemd/*/keepfs-* | cut -d' ' -f1
        "#
    );
    let started = "ExecStart=/usr/local/bin/keepfs";
    assert_eq!(
        isolated(&script, &packages).lines().collect::<Vec<_>>(),
        ["hello", "fuse.keepfs", "hello", "hello", "--grace", "hello", started, started]
    );
}

/// `cargo install` makes a release build, which takes minutes, so only a soak installs that way.
#[test]
fn the_binary_works_alone_outside_the_checkout() {
    let root = scratch();
    if sized(false, true) {
        let mut install = std::process::Command::new(env!("CARGO"));
        install.args(["install", "--locked", "--git", &format!("file://{CHECKOUT}"), "--root"]);
        install.arg(root.path()).current_dir(&root).succeeds();
    } else {
        sh(&root, &format!("install -D {KEEPFS:?} bin/keepfs"));
    }
    let script = format!("mount -t tmpfs tmpfs \"$2\"; PATH=$1/bin:$PATH; {ROUND_TRIP}");
    assert_eq!(isolated(&script, &[root.path(), Path::new(CHECKOUT)]), "hello\n");
}

#[test]
fn an_ordinary_user_mounts_with_few_descriptors() {
    let (site, source) = (Site::new(Flavor::Ours), scratch());
    // More blocks than descriptors, for the disk cache.
    let blocks = (0..300).map(|n| site.client.put_block(&random_bytes(n, 100)));
    let stream = |(n, block)| format!("./d{n} {block} 0:100:f\n");
    let manifest: String = blocks.enumerate().map(stream).collect();
    let input = site.client.create("collection", serde_json::json!({ "manifest_text": manifest }));
    let files = many_files(600, 2000);
    write_tree(source.path(), &files);
    let settings = site.endpoint.env().map(|(name, value)| format!("{name}={value}\n")).concat();
    let settings_dir = scratch();
    std::fs::write(settings_dir.path().join("settings.conf"), settings).unwrap();

    let output = &site.uuid;
    let script = format!(
        r#"
        mknod -m 666 fuse c 10 229; mount --bind fuse /dev/fuse
        mkdir -p user/.config bin; cp "$1" bin; cp -r "$2" user/src; cp -r "$3" user/.config/arvados
        chown -R 65534:65534 user; cd user; ulimit -n 256
        HOME=$PWD PATH=$0/bin:$PATH setpriv --reuid 65534 --regid 65534 --clear-groups bash -eu <<'USER'
        id -u
        {ROUND_TRIP}
        keepfs run --in in={input} --out out={output} -- \
            sh -ec 'find in -type f | xargs -P 16 -n 10 cat | wc -c; cp -r src/. out' | head -n 1
        keepfs cp keep:{output} copy; diff -r src copy
        keepfs cp keep:{input} scattered; keepfs cp scattered new:again > /dev/null
        grep -c "$PWD" /proc/self/mountinfo || true
USER"#
    );
    let printed = isolated(&script, &[Path::new(KEEPFS), source.path(), settings_dir.path()]);
    assert_eq!(printed, "65534\nhello\n30000\n0\n");
    assert_same_tree(&site.tree(), &files);
}

/// Runs each unit's command as systemd would.
#[test]
fn the_units_are_told_when_their_service_is_ready() {
    let (state, point) = (scratch(), mount::MountPoint::default());
    let socket = UnixDatagram::bind(state.path().join("notify")).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    let start = |unit: &str, flags: &str| {
        let unit = text(Path::new(CHECKOUT).join("packaging/systemd").join(unit));
        assert!(unit.contains("\nType=notify\n"));
        let line = unit.lines().find_map(|line| line.strip_prefix("ExecStart=/usr/bin/keepfs "));
        let line = (line.unwrap().replace("$KEEPFS_FLAGS", flags))
            .replace("%S", state.path().to_str().unwrap())
            .replace("%f", point.path().to_str().unwrap());
        let mut command = keepfs();
        command.args(line.split_whitespace()).env("NOTIFY_SOCKET", state.path().join("notify"));
        command
            .env("HOME", state.path())
            .env("CONFIGURATION_DIRECTORY", state.path().join("keepfs"));
        let (process, mut message) = (Process::spawn(&line, command), [0; 256]);
        let len = socket.recv(&mut message).unwrap();
        assert!(String::from_utf8_lossy(&message[..len]).contains("READY=1"));
        process
    };
    std::fs::create_dir(state.path().join("keepfs")).unwrap();
    let mut server = start("system/keepfs-server.service", "--listen 127.0.0.1:0");
    let mut mount = start("user/keepfs-mount@.service", "");
    assert!(point.path().join("home").is_dir());
    assert!(mount.terminate().success() && !point.is_mounted());
    assert!(server.terminate().success());
}
