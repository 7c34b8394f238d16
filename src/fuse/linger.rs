//! Staying awake for a moment after an answer, while a program makes one call after another.
//!
//! Waking a sleeping thread costs several times what a small call does, and each call takes two
//! wake-ups. This saves one of them.

use std::cell::Cell;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

const LONGEST: Duration = Duration::from_micros(50);

thread_local! {
    static ANSWERED_AT: Cell<Option<Instant>> = const { Cell::new(None) };
}

#[derive(Default)]
pub(super) struct Linger {
    /// The connection to the kernel. Unset where there is no second core for the program to run on.
    pub device: OnceLock<OwnedFd>,
}

impl Linger {
    /// Returns once the kernel has another call, or at once if this one did not follow closely on
    /// the last.
    pub fn after_call(&self, started: Instant) {
        let now = Instant::now();
        let is_in_a_run =
            ANSWERED_AT.replace(Some(now)).is_some_and(|last| started - last < LONGEST * 2);
        let Some(device) = self.device.get().filter(|_| is_in_a_run) else { return };
        let mut calls = libc::pollfd { fd: device.as_raw_fd(), events: libc::POLLIN, revents: 0 };
        // SAFETY: it is given one `pollfd`, whose descriptor is open.
        while unsafe { libc::poll(&mut calls, 1, 0) } == 0 && now.elapsed() < LONGEST {
            std::thread::yield_now();
        }
    }
}
