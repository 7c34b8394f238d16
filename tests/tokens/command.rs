//! `keepfs lock`, and the flags that it shares with a mount.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::support::process::Signal;
use crate::support::{
    Endpoint, Etcd, Flavor, Process, Run, Server, eventually, in_parallel, scratch,
};

fn lock(endpoint: &Endpoint, flags: &[&str], script: &str) -> Command {
    let mut command = endpoint.keepfs();
    command.arg("lock").args(flags).args(["name", "--", "sh", "-c", script]);
    command
}

fn status(mut command: Command) -> Option<i32> {
    command.outcome().status.code()
}

/// Returns once `script` has printed "ready".
fn hold(endpoint: &Endpoint, flags: &[&str], script: &str) -> Process {
    let holder = Process::spawn("keepfs lock", lock(endpoint, flags, script));
    eventually("it holds the token", || holder.log().contains("ready"));
    holder
}

const IDLE: &str = "echo ready; exec sleep 600";

fn is_running(pid_file: &Path) -> bool {
    let pid = fs::read_to_string(pid_file).unwrap();
    fs::read_to_string(format!("/proc/{}/stat", pid.trim())).is_ok_and(|stat| !stat.contains(") Z"))
}

#[test]
fn it_passes_on_the_status_and_signals() {
    let server = Server::start(Flavor::Ours);
    assert_eq!(lock(&server, &[], "echo out").succeeds(), "out\n");
    assert_eq!(status(lock(&server, &["--no-wait"], "exit 7")), Some(7));
    assert_eq!(status(lock(&server, &["--timeout", "0"], "kill -KILL $$")), Some(137));
    let absent = server.keepfs().args(["lock", "name", "--", "/absent"]).outcome();
    assert_eq!((absent.status.code(), absent.stderr.contains("/absent")), (Some(127), true));

    let script =
        "trap 'echo usr1' USR1; trap 'exit 3' TERM; echo ready; while :; do sleep .05; done";
    let mut holder = hold(&server, &["--no-wait"], script);
    holder.signal(Signal::USR1);
    eventually("the command has the signal", || holder.log().contains("usr1"));
    assert_eq!(holder.terminate().code(), Some(3));
    lock(&server, &["--no-wait"], "true").succeeds();
}

#[test]
fn it_waits_shares_or_gives_up() {
    let (server, dir) = (Server::start(Flavor::Ours), scratch());
    let mut reader = hold(&server, &["--shared"], IDLE);
    lock(&server, &["--shared", "--no-wait"], "true").succeeds();
    assert_eq!(status(lock(&server, &["--no-wait"], "true")), Some(75));
    assert_eq!(status(lock(&server, &["--timeout", "0.3"], "true")), Some(75));
    let is_queued = || status(lock(&server, &["--shared", "--no-wait"], "true")) == Some(75);
    let mut impatient = Process::spawn("a waiter", lock(&server, &[], "true"));
    eventually("it waits", is_queued);
    assert_eq!(impatient.terminate().code(), Some(143));
    assert!(!is_queued());

    let counter = dir.path().join("counter");
    fs::write(&counter, "0").unwrap();
    let script = format!("n=$(cat {counter:?}); sleep .02; echo $((n + 1)) > {counter:?}");
    let adders = [(); 10].map(|()| Process::spawn("an adder", lock(&server, &[], &script)));
    reader.terminate();
    assert!(adders.into_iter().all(|mut adder| adder.wait().success()));
    assert_eq!(fs::read_to_string(&counter).unwrap(), "10\n");
}

#[test]
fn a_killed_or_frozen_holder_loses_the_token() {
    let (server, etcd) = (Server::start(Flavor::Ours), Etcd::start(1));
    let flags = ["--token-lease=2", "--token-service", &etcd.urls()[0].replace("http", "etcd")];
    in_parallel(2, |index| killed_or_frozen(&server, [&flags[..1], &flags][index]));
}

fn killed_or_frozen(server: &Server, flags: &[&str]) {
    let dir = scratch();
    let pid = dir.path().join("pid");
    hold(server, flags, &format!("echo $$ > {pid:?}; {IDLE}")).kill();
    lock(server, flags, "true").succeeds();
    assert!(!is_running(&pid));

    // An orphan in a session of its own, which ignores SIGTERM, must be stopped too.
    let script = format!("trap '' TERM; (setsid sleep 600 & echo $! > {pid:?}); {IDLE}");
    let mut frozen = hold(server, flags, &script);
    frozen.signal(Signal::STOP);
    lock(server, flags, "true").succeeds();
    frozen.signal(Signal::CONT);
    assert_eq!(frozen.wait().code(), Some(76));
    assert!(frozen.log().contains("was lost") && !is_running(&pid));
}

#[test]
fn flags_that_contradict_each_other_are_refused() {
    let (stock, ours) = (Server::start(Flavor::Stock), Server::start(Flavor::Ours));
    let etcd = "--token-service etcd://127.0.0.1:2379";
    let own = format!("--token-service {}", ours.url());
    for (server, flags, expected) in [
        (&stock, String::new(), "would keep nobody out"),
        (&stock, "--token-request-mode head_only".into(), "needs a --token-service"),
        (&stock, format!("--token-service {}", stock.url()), "grants no tokens"),
        (&stock, format!("{etcd} --token-request-mode basic_consensus"), "to fall back on"),
        (&stock, own.clone(), "KEEPFS_TOKEN_SERVICE_TOKEN"),
        (&ours, format!("{etcd} --token-request-mode head_only"), "not etcd"),
        (&ours, format!("{etcd} {own}"), "basic_consensus"),
        (&ours, format!("{own} --token-service {}", stock.url()), "one authority"),
        (&ours, "--token-request-mode primary_consensus".into(), "etcd://HOST:PORT"),
        (&ours, "--token-service 127.0.0.1".into(), "starts with"),
        (&ours, "--token-service ftp://127.0.0.1".into(), "starts with"),
        (&ours, "--token-service etcd://me:hush@127.0.0.1:2379".into(), "nothing else"),
        (&ours, "--token-lease 1".into(), "2..=3600"),
    ] {
        let error = lock(server, &Vec::from_iter(flags.split_whitespace()), "true").fails();
        assert!(error.contains(expected) && !error.contains("hush"), "{flags}: {error}");
    }
}

#[test]
fn a_foreign_server_gets_its_own_credential() {
    let (cluster, foreign) = (Server::start(Flavor::Stock), Server::start(Flavor::Ours));
    let (url, uuid) = (foreign.url(), cluster.client().new_collection());
    let with = |credential: &str, script| {
        let flags = ["--token-service", &url, "--collection", &uuid, "--no-wait"];
        let mut command = lock(&cluster, &flags, script);
        command.env("KEEPFS_TOKEN_SERVICE_TOKEN", credential);
        command.env("KEEPFS_TOKEN_SERVICE_INSECURE", "1");
        command
    };
    let holder = Process::spawn("keepfs lock", with(&foreign.token, IDLE));
    eventually("it holds the token", || holder.log().contains("ready"));
    assert_eq!(status(with(&format!("{}\r\n", foreign.token), "true")), Some(75));
    let error = with("mistyped", "true").fails();
    assert!(error.contains("KEEPFS_TOKEN_SERVICE_TOKEN") && !error.contains("mistyped"), "{error}");
    let error = with(&foreign.token, "true").env_remove("KEEPFS_TOKEN_SERVICE_INSECURE").fails();
    assert!(error.contains("certificate"), "{error}");
}
