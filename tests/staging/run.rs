//! `keepfs run`: its exit status, its signals, and what it leaves behind.

use std::process::Command;

use serde_json::{Value, json};

use crate::support::data::tree;
use crate::support::files::text;
use crate::support::process::Signal;
use crate::support::proxy::Request;
use crate::support::*;
use crate::{Node, count_named, is_mounted, keep, on_both_servers};

on_both_servers!(
    thirty_two_jobs_fill_one_collection,
    with_the_server_down_the_output_can_be_sent_later
);

/// Runs `script` with the site's collection on `out`.
fn job(node: &Node, site: &Site, flags: &[&str], script: &str) -> Command {
    let mut command = node.keepfs(&["run", "--out", &format!("out={}", site.uuid)]);
    command.args(flags).args(["--", "bash", "-ec", script]);
    command
}

/// Returns once the script has made the file `started`.
fn start(node: &Node, job: Command) -> Process {
    let mut process = Process::spawn("the job", job);
    process.wait_until_ready(|| node.join("started").exists());
    process
}

fn thirty_two_jobs_fill_one_collection(flavor: Flavor) {
    let site = Site::new(flavor);
    let node = Node::at(&site.endpoint);
    in_parallel(32, |job| {
        let script = format!(
            "mkdir -p out{job}/all; for n in {{0..99}}; do echo {job} $n > out{job}/all/{job}-$n; done"
        );
        let out = format!("out{job}={}", site.uuid);
        node.keepfs(&["run", "--out", &out, "--", "bash", "-ec", &script]).succeeds();
    });
    let file =
        |n| (format!("all/{}-{}", n / 100, n % 100), format!("{} {}\n", n / 100, n % 100).into());
    let expected = (0..3200).map(file).chain(tree([("all/", "")])).collect();
    assert_same_tree(&site.settled([]), &expected);
    assert!(!is_mounted(node.dir.path()));
}

fn with_the_server_down_the_output_can_be_sent_later(flavor: Flavor) {
    let mut site = Site::on(Server::start(flavor), &Tree::new());
    let node = Node::at(&site.endpoint);
    let script =
        "touch started; until [ -e go ]; do sleep 0.01; done; mkdir out/d; echo result > out/d/f";
    let mut process = start(&node, job(&node, &site, &["--retries=0"], script));
    site.server().process.kill();
    node.sh("touch go");
    assert_eq!(process.wait().code(), Some(74));
    let message = process.log().lines().last().unwrap().to_owned();
    assert!(
        message.contains(node.join("home/.local/state/keepfs/journal").to_str().unwrap()),
        "{message}"
    );
    assert!(message.contains(&format!("keepfs sync keep:{}", site.uuid)), "{message}");
    assert!(!is_mounted(node.dir.path()));

    assert!(job(&node, &site, &[], "touch ran").fails().contains("cannot reach"));
    assert!(!node.join("ran").exists());
    site.server().restart();
    node.keepfs(&["sync", &keep(&site, "")]).succeeds();
    assert_same_tree(&site.settled([]), &tree([("d/", ""), ("d/f", "result\n")]));
}

#[test]
fn inputs_are_read_only_and_outputs_are_reported() {
    let site = Site::holding(Flavor::Ours, &tree([("input", "data")]));
    let node = Node::at(&site.endpoint);
    let by_hash = format!("fixed={}", site.client.portable_data_hash(&site.uuid));
    let flags =
        ["--in", &format!("in={}", site.uuid), "--in", &by_hash, "--out", "a=b=new:x=1", "--json"];
    let script =
        "cat in/input fixed/input > a=b/twice; echo more > out/more; sync out/more; cat in/more
        if touch in/no || touch fixed/no; then exit 1; fi; exit 7";
    let outcome = job(&node, &site, &flags, script).outcome();
    assert_eq!(outcome.status.code(), Some(7), "{outcome:?}");
    let report: Value =
        serde_json::from_str(outcome.stdout.strip_prefix("more\n").unwrap()).unwrap();
    let made = report["outputs"][1]["uuid"].as_str().unwrap();
    let output = |dir, uuid| {
        let hash = site.client.portable_data_hash(uuid);
        json!({ "dir": node.join(dir), "uuid": uuid, "portable_data_hash": hash })
    };
    assert_eq!(
        report,
        json!({ "status": 7, "outputs": [output("out", &site.uuid), output("a=b", made)] })
    );
    assert_eq!(site.client.get(&format!("collections/{made}"))["name"], "x=1");
    assert_same_tree(&site.client.tree(made), &tree([("twice", "datadata")]));
    assert_same_tree(&site.tree(), &tree([("input", "data"), ("more", "more\n")]));

    let printed = job(&node, &site, &[], "true").succeeds();
    let hash = site.client.portable_data_hash(&site.uuid);
    assert_eq!(printed, format!("{} {hash} {}\n", site.uuid, node.join("out").display()));
}

#[test]
fn sigterm_saves_what_was_written() {
    let site = Site::new(Flavor::Ours);
    let writes = "echo 1 > out/closed; exec 3> out/open; echo 2 >&3; touch started";
    let waits = "while :; do sleep 0.02; done";
    for (script, grace, status, open) in [
        (format!("{writes}; sleep 60; true"), "20", 143, "2\n"),
        (format!("trap 'echo 3 >&3; exit 5' TERM; {writes}; {waits}"), "20", 5, "2\n3\n"),
        (format!("trap '' TERM; {writes}; {waits}"), "0.2", 137, "2\n"),
    ] {
        let node = Node::at(&site.endpoint);
        let mut process = start(&node, job(&node, &site, &["--grace", grace], &script));
        assert_eq!(process.terminate().code(), Some(status), "{script}");
        assert_same_tree(&site.tree(), &tree([("closed", "1\n"), ("open", open)]));
        assert!(!is_mounted(node.dir.path()));
        ["closed", "open"].into_iter().for_each(|path| site.client.remove(&site.uuid, path));
    }
}

#[test]
fn other_signals_reach_the_command() {
    let site = Site::new(Flavor::Ours);
    let node = Node::at(&site.endpoint);
    let script = "trap 'echo saved > out/checkpoint; exit' USR1; touch started; while :; do sleep 0.02; done";
    let mut process = start(&node, job(&node, &site, &[], script));
    process.signal(Signal::USR1);
    assert!(process.wait().success());
    assert_same_tree(&site.tree(), &tree([("checkpoint", "saved\n")]));
}

#[test]
fn a_writer_that_outlives_the_command_is_waited_for() {
    let site = Site::new(Flavor::Ours);
    let node = Node::at(&site.endpoint);
    job(&node, &site, &[], "(sleep 0.3; echo whole > out/late) &").succeeds();
    job(&node, &site, &["--grace=1.2"], "sleep 60 &").succeeds();
    let script = "exec 3> out/cut; echo part >&3; (while [ -e out/cut ]; do sleep 0.05; done) &";
    let outcome = job(&node, &site, &["--grace=0.1"], script).outcome();
    assert_eq!(outcome.status.code(), Some(74));
    assert!(outcome.stderr.contains("still writing"), "{outcome:?}");
    assert_same_tree(&site.tree(), &tree([("cut", "part\n"), ("late", "whole\n")]));
}

#[test]
fn a_failed_close_fails_the_job_even_if_the_command_ignores_it() {
    let (site, disk) = (Site::new(Flavor::Ours), Tmpfs::new(1));
    let proxy = Proxy::start(&site.endpoint);
    proxy.always(Request::is_block_write, Fault::Status(507));
    let node = Node::at(&proxy);
    let mut command = job(&node, &site, &[], "head -c 2000000 /dev/urandom > out/f || true");
    let outcome = command.env("XDG_STATE_HOME", disk.path()).outcome();

    assert_eq!(outcome.status.code(), Some(74), "{outcome:?}");
}

#[test]
fn a_job_that_cannot_work_does_not_start() {
    let site = Site::new(Flavor::Ours);
    let proxy = Proxy::start(&site.endpoint);
    let node = Node::at(&proxy);
    node.sh("mkdir used; touch used/log");
    let bind = |dir: &str| format!("{dir}={}", site.uuid);
    let missing = format!("in={}-4zz18-000000000000000", &site.uuid[..5]);
    for (flags, cause) in [
        (&["--out", "new=new:name", "--in", &missing][..], "does not exist"),
        (&["--in", &bind("out/in")], "cannot mount on both"),
        (&["--in", &bind(".")], "working directory"),
        (&["--in", &bind("home")], "would hide"),
        (&["--out", &bind("used")], "holds local files"),
        (&["--in", "in"], "expected a directory"),
        (&["--out", "x=d41d8cd98f00b204e9800998ecf8427e+0"], "cannot change"),
    ] {
        let error = job(&node, &site, flags, "touch ran").fails();
        assert!(error.contains(cause), "{flags:?}: {error}");
    }
    proxy.always(Request::is_update, Fault::Status(403));
    assert!(job(&node, &site, &[], "touch ran").fails().contains("403"));
    proxy.heal();
    let unknown = node.keepfs(&["run", "--in", &bind("in"), "--", "no-such-program"]).outcome();
    assert_eq!(unknown.status.code(), Some(127));
    assert!(!node.join("ran").exists() && !is_mounted(node.dir.path()));
    assert_eq!(count_named(&site, "name"), 0);
}

#[test]
fn the_next_job_takes_over_from_one_that_was_killed() {
    let site = Site::new(Flavor::Ours);
    let node = Node::at(&site.endpoint);
    let mut first =
        start(&node, job(&node, &site, &[], "echo 1 > out/f; touch started; exec sleep 60"));
    let refused = job(&node, &site, &[], "true").fails();
    first.kill();
    job(&node, &site, &[], "cp out/f seen").succeeds();
    assert!(refused.contains("a directory of its own"), "{refused}");
    assert_eq!(text(node.join("seen")), "1\n");
    assert!(!is_mounted(node.dir.path()));
}
