//! Running a call: on the kernel's thread if it needs no waiting, else in a task.

use std::collections::HashMap;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use fuser::{Errno, Request, RequestId};
use futures::FutureExt;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use super::errno::errno;
use super::linger::Linger;
use super::reply::{Loan, Reply};
use crate::fs::{Error, Fs, INTERRUPTIBLE_AFTER};

#[derive(Clone)]
pub(super) struct Dispatcher {
    pub fs: Arc<Fs>,
    runtime: Handle,
    pub linger: Arc<Linger>,
    /// The calls that are waiting, each with what tells it of a signal to its caller.
    waiting: Arc<Mutex<HashMap<RequestId, CancellationToken>>>,
}

type Caught<T> = std::thread::Result<Result<T, Error>>;

impl Dispatcher {
    pub fn new(fs: Arc<Fs>) -> Self {
        Self { fs, runtime: Handle::current(), linger: Arc::default(), waiting: Arc::default() }
    }

    pub fn run<R: Reply, F>(
        &self,
        name: &'static str,
        request: &Request,
        reply: R,
        call: impl FnOnce(Arc<Fs>) -> F,
    ) where
        F: Future<Output = Result<R::Value, Error>> + Send + 'static,
    {
        self.start(name, request, reply, None, call(self.fs.clone()));
    }

    /// For a call that itself gives way to any signal.
    pub fn run_until_signal<R: Reply, F>(
        &self,
        name: &'static str,
        request: &Request,
        reply: R,
        call: impl FnOnce(Arc<Fs>, CancellationToken) -> F,
    ) where
        F: Future<Output = Result<R::Value, Error>> + Send + 'static,
    {
        let signalled = CancellationToken::new();
        self.start(name, request, reply, Some(signalled.clone()), call(self.fs.clone(), signalled));
    }

    /// For a call that never waits. It hands the reply back if it finds that it has to.
    pub fn try_now<R: Reply>(
        &self,
        name: &'static str,
        reply: R,
        call: impl FnOnce(&Fs) -> Result<Option<R::Value>, Error>,
    ) -> Option<R> {
        let (started, _in_runtime) = (Instant::now(), self.runtime.enter());
        match std::panic::catch_unwind(AssertUnwindSafe(|| call(&self.fs).transpose())).transpose()
        {
            Some(result) => self.answer(name, started, reply, result),
            None => return Some(reply),
        }
        self.linger.after_call(started);
        None
    }

    fn start<R: Reply>(
        &self,
        name: &'static str,
        request: &Request,
        reply: R,
        signalled: Option<CancellationToken>,
        call: impl Future<Output = Result<R::Value, Error>> + Send + 'static,
    ) {
        let (started, _in_runtime) = (Instant::now(), self.runtime.enter());
        let mut call = Box::pin(AssertUnwindSafe(call).catch_unwind());
        if let Poll::Ready(result) = call.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            self.answer(name, started, reply, result);
            return self.linger.after_call(started);
        }
        let (this, id, pid, signalled) =
            (self.clone(), request.request_id(), request.pid(), signalled.unwrap_or_default());
        self.waiting.lock().insert(id, signalled.clone());
        self.runtime.spawn(async move {
            let result = tokio::select! {
                biased;
                result = &mut call => Some(result),
                () = caller_gives_up(&signalled, pid) => None,
            };
            this.waiting.lock().remove(&id);
            match result {
                Some(result) => this.answer(name, started, reply, result),
                None => {
                    // The work goes on: an update that was sent is never cancelled.
                    reply.fail(Errno::EINTR);
                    match call.await {
                        Ok(Ok(value)) => this.take_back(R::loan(&value)).await,
                        Ok(Err(error)) => {
                            tracing::warn!("{name} failed after it was interrupted: {error}")
                        }
                        Err(_panic) => {}
                    }
                }
            }
        });
    }

    fn answer<R: Reply>(
        &self,
        name: &'static str,
        started: Instant,
        reply: R,
        result: Caught<R::Value>,
    ) {
        self.fs.count_call(name, started.elapsed());
        match result {
            Ok(Ok(value)) => reply.succeed(value),
            Ok(Err(error)) => reply.fail(errno(&self.fs, name, &error)),
            Err(_panic) => {
                self.fs.collections().note_error(format!(
                    "Unhandled exception during FUSE operation: {name} panicked"
                ));
                reply.fail(Errno::EIO);
            }
        }
    }

    async fn take_back(&self, Loan { lookups, handle }: Loan) {
        if let Some((ino, handle)) = handle {
            self.fs.release(ino, handle).await;
        }
        self.fs.forget(lookups.into_iter().map(|ino| (ino, 1)));
    }

    /// False if that call is not waiting, or not yet.
    pub fn interrupt(&self, id: RequestId) -> bool {
        self.waiting.lock().get(&id).map(CancellationToken::cancel).is_some()
    }
}

/// Programs do not expect EINTR from file calls, and runtimes such as Go's signal themselves all the
/// time. So a call gives way only to a signal that asks its caller to stop, and only if it is slow.
async fn caller_gives_up(signalled: &CancellationToken, pid: u32) {
    signalled.cancelled().await;
    loop {
        tokio::time::sleep(INTERRUPTIBLE_AFTER).await;
        if is_asked_to_stop(pid) {
            return;
        }
    }
}

/// A caller in another pid namespace cannot be looked at, and is given the benefit of the doubt.
fn is_asked_to_stop(pid: u32) -> bool {
    const STOPPING: [i32; 6] =
        [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGKILL, libc::SIGALRM, libc::SIGTERM];
    let Ok(status) = std::fs::read_to_string(format!("/proc/{pid}/status")) else { return true };
    let masks = status
        .lines()
        .filter_map(|line| line.strip_prefix("SigPnd:").or(line.strip_prefix("ShdPnd:")));
    let pending = masks
        .filter_map(|mask| u64::from_str_radix(mask.trim(), 16).ok())
        .fold(0, |all, mask| all | mask);
    STOPPING.iter().any(|signal| pending & 1 << (signal - 1) != 0)
}
