//! Waiting, always with a deadline.

use std::sync::{LazyLock, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use tokio::runtime::Runtime;

use super::sized;

/// How long a program may run, or a mount stay up, before it counts as hung.
pub fn hang_limit() -> Duration {
    Duration::from_secs(sized(300, 12 * 3600))
}

/// Whether `condition` came to hold in time.
pub fn holds_within(limit: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    loop {
        let last_try = start.elapsed() >= limit;
        let holds = condition();
        if holds || last_try {
            return holds;
        }
        thread::sleep(
            (start.elapsed() / 4).clamp(Duration::from_millis(2), Duration::from_millis(50)),
        );
    }
}

#[track_caller]
pub fn within(limit: Duration, what: &str, condition: impl FnMut() -> bool) {
    assert!(holds_within(limit, condition), "waited {limit:?} in vain until {what}");
}

/// Waits long enough for a busy machine.
#[track_caller]
pub fn eventually(what: &str, condition: impl FnMut() -> bool) {
    within(Duration::from_secs(60), what, condition);
}

/// Runs `job(0)` to `job(count - 1)` at once, and returns their results in that order.
pub fn in_parallel<T: Send>(count: usize, job: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let job = &job;
    thread::scope(|scope| {
        let threads: Vec<_> = (0..count).map(|index| scope.spawn(move || job(index))).collect();
        let results = threads.into_iter().map(|thread| thread.join());
        results.map(|result| result.unwrap_or_else(|p| std::panic::resume_unwind(p))).collect()
    })
}

/// Repeats `background` on another thread for as long as `main` runs.
pub fn beside<T>(mut background: impl FnMut() + Send, main: impl FnOnce() -> T) -> T {
    let (running, is_running) = mpsc::channel::<()>();
    thread::scope(|scope| {
        scope.spawn(move || {
            while is_running.try_recv() == Err(mpsc::TryRecvError::Empty) {
                background();
            }
        });
        let _running = running;
        main()
    })
}

/// The runtime behind the blocking clients and the proxy.
pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

/// Unlike `Runtime::block_on`, this also works inside an asynchronous test.
pub fn block_on<T: Send + 'static>(future: impl Future<Output = T> + Send + 'static) -> T {
    let (sender, receiver) = mpsc::channel();
    RUNTIME.spawn(async move { sender.send(future.await).ok() });
    receiver.recv().expect("the future panicked")
}
