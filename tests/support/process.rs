//! A child process that runs beside a test.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::net::TcpListener;
use std::process::{Child, Command, ExitStatus};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process};
use tempfile::NamedTempFile;

use super::eventually;
use super::tools::spawn;
use super::wait::holds_within;

/// A free port on loopback. It lies below those that the kernel gives to outgoing connections, so it
/// is still free when a server restarts.
pub fn free_port() -> u16 {
    static GIVEN: Mutex<BTreeSet<u16>> = Mutex::new(BTreeSet::new());
    std::iter::repeat_with(|| rand::random_range(10_000..32_000))
        .find(|port| GIVEN.lock().insert(*port) && TcpListener::bind(("127.0.0.1", *port)).is_ok())
        .unwrap()
}

/// Dropping it kills the process. A panic in its log fails the test.
pub struct Process {
    name: String,
    command: Command,
    child: Child,
    log: NamedTempFile,
}

impl Process {
    /// Both of its output streams go to the log.
    #[track_caller]
    pub fn spawn(name: &str, mut command: Command) -> Self {
        let log = NamedTempFile::with_prefix("keepfs-test-log-").unwrap();
        let open = || File::options().append(true).open(&log).unwrap();
        let child = spawn(command.stdout(open()).stderr(open()));
        Self { name: name.to_owned(), command, child, log }
    }

    /// Kills it if it still runs, and runs the same command again. The log goes on.
    pub fn respawn(&mut self) {
        self.kill();
        self.child = spawn(&mut self.command);
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap()).into_owned()
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Does nothing once the process has ended, as its id may then be another's.
    pub fn signal(&mut self, signal: Signal) {
        if self.is_running() {
            kill_process(Pid::from_child(&self.child), signal).unwrap();
        }
    }

    /// Waits for it to end by itself.
    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        eventually(&format!("{} ends", self.name), || !self.is_running());
        self.child.wait().unwrap()
    }

    #[track_caller]
    pub fn terminate(&mut self) -> ExitStatus {
        self.signal(Signal::TERM);
        self.wait()
    }

    pub fn kill(&mut self) {
        self.signal(Signal::KILL);
        // A process that is stuck in a hung mount cannot die yet.
        holds_within(Duration::from_secs(20), || !self.is_running());
    }

    /// Fails at once if the process ends first.
    #[track_caller]
    pub fn wait_until_ready(&mut self, mut is_ready: impl FnMut() -> bool) {
        eventually(&format!("{} is ready", self.name), || {
            assert!(self.is_running(), "{} ended before it was ready", self.name);
            is_ready()
        });
    }

    /// A figure of `/proc/PID/status` that is given in kB, such as `VmRSS` or `VmHWM`, in bytes.
    pub fn memory(&self, field: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let line = status.lines().find(|line| line.split(':').next() == Some(field)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() << 10
    }

    pub fn open_descriptors(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.pid())).unwrap().count()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        let log = self.log();
        if thread::panicking() {
            let lines: Vec<_> = log.lines().collect();
            let tail = lines[lines.len().saturating_sub(40)..].join("\n");
            eprintln!("--- end of the log of {} ({} lines)\n{tail}", self.name, lines.len());
        } else if let Some(at) = log.find(" panicked at ") {
            panic!("{}{}", self.name, log[at..].lines().take(5).collect::<Vec<_>>().join("\n"));
        }
    }
}
