//! A throwaway PostgreSQL server.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::Command;

use tempfile::TempDir;

use super::process::Signal;
use super::{Process, Run, free_port, scratch, tool};

/// PostgreSQL refuses to run as root.
const NOBODY: u32 = 65534;

pub struct Postgres {
    process: Process,
    port: u16,
    _dir: TempDir,
}

impl Postgres {
    /// It sorts text for people, as most installations do, which is not in byte order.
    pub fn start() -> Self {
        let (dir, port) = (scratch(), free_port());
        if rustix::process::geteuid().is_root() {
            std::os::unix::fs::chown(&dir, Some(NOBODY), Some(NOBODY)).unwrap();
        }
        program("initdb")
            .args(["--no-sync", "--auth=trust", "--username=keepfs", "--encoding=UTF8"])
            .args(["--locale-provider=icu", "--icu-locale=en-US"])
            .arg(dir.path())
            .succeeds();
        let mut command = program("postgres");
        command.args(["-h", "127.0.0.1", "-k", "", "-N", "300", "-p", &port.to_string(), "-D"]);
        command.arg(dir.path());
        let mut postgres = Self { process: Process::spawn("PostgreSQL", command), port, _dir: dir };
        postgres.wait_until_ready();
        postgres
    }

    /// Makes an empty database, and returns its URL.
    pub fn new_database(&self) -> String {
        let name = format!("test{}", rand::random::<u32>());
        self.query(&self.url("postgres"), &format!("CREATE DATABASE {name}"));
        self.url(&name)
    }

    /// The rows, one to a line, with `|` between columns.
    pub fn query(&self, url: &str, sql: &str) -> String {
        program("psql").args(["-XAtq", "-c", sql, url]).succeeds()
    }

    /// Stops it with no checkpoint, so that the next start recovers as from a crash.
    pub fn crash(&mut self) {
        self.process.signal(Signal::QUIT);
        self.process.wait();
    }

    /// Crashes it if it still runs, and starts it again on the same port.
    pub fn restart(&mut self) {
        self.crash();
        self.process.respawn();
        self.wait_until_ready();
    }

    fn url(&self, database: &str) -> String {
        format!("postgres://keepfs@127.0.0.1:{}/{database}", self.port)
    }

    fn wait_until_ready(&mut self) {
        let mut probe = program("pg_isready");
        probe.args(["-d", &self.url("postgres")]);
        self.process.wait_until_ready(|| probe.outcome().status.success());
    }
}

impl Drop for Postgres {
    /// SIGKILL would leave its children and its shared memory behind.
    fn drop(&mut self) {
        self.crash();
    }
}

fn program(name: &str) -> Command {
    let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let bins = versions.map(|version| version.path().join("bin"));
    let bin = bins.filter(|bin| bin.join("postgres").exists()).max();
    let mut command = tool(bin.expect("scripts/test installs PostgreSQL").join(name));
    if rustix::process::geteuid().is_root() {
        command.uid(NOBODY).gid(NOBODY).current_dir("/");
    }
    command
}
