//! The signals that end a command, or that it passes on to a child.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::{io, mem, ptr};

use futures::stream::{self, Stream, StreamExt};
use rustix::process::Signal;
use tokio::signal::unix::{SignalKind, signal};

/// Caught signals, as they arrive.
pub trait Signals: Stream<Item = Signal> + Unpin {}

impl<T: Stream<Item = Signal> + Unpin> Signals for T {}

/// The status that a shell gives a command that this signal ended.
pub fn killed_by(signal: i32) -> u8 {
    128 + signal as u8
}

/// Catches these signals from now on. One that is ignored, as under `nohup`, stays so, for child
/// processes too.
pub fn catch(signals: &[Signal]) -> io::Result<impl Signals + use<>> {
    let mut streams = Vec::new();
    for &caught in signals.iter().filter(|signal| !is_ignored(**signal)) {
        let mut arrivals = signal(SignalKind::from_raw(caught.as_raw()))?;
        streams.push(stream::poll_fn(move |task| arrivals.poll_recv(task)).map(move |()| caught));
    }
    Ok(stream::select_all(streams))
}

fn is_ignored(signal: Signal) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only reads.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal.as_raw(), ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

/// A terminal signals the whole job, and a second interrupt makes many programs skip their clean-up.
pub fn is_from_terminal(signal: Signal) -> bool {
    let is_foreground = |terminal: File| {
        // SAFETY: the descriptor is open, and the call only reads.
        unsafe { libc::tcgetpgrp(terminal.as_raw_fd()) == libc::getpgrp() }
    };
    [Signal::INT, Signal::QUIT].contains(&signal) && File::open("/dev/tty").is_ok_and(is_foreground)
}
