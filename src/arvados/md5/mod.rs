//! MD5 for many blocks at once.
//!
//! One stream of MD5 runs below 1 GiB/s, but a core can run several at that speed. A [`Hasher`]
//! therefore only queues its input, and a few threads hash all streams that have some, side by side.
//! They wait for the slower streams as long as that holds nobody up, since each lane saves CPU time.

#[cfg(target_arch = "x86_64")]
mod avx;
mod kernel;

use std::collections::VecDeque;
use std::sync::{Arc, LazyLock};
use std::thread;

use bytes::{Buf, Bytes};
use parking_lot::{Condvar, Mutex};
use smallvec::SmallVec;
use tokio::sync::Notify;

use self::kernel::{BLOCK, INITIAL, MAX_LANES, State};
use crate::manifest::Digest;

/// A stream no longer than this is hashed by its caller, in less time than a hand-off takes.
const INLINE: u64 = 64 << 10;
/// How much of each stream is hashed before looking for streams that have joined.
const TURN: usize = 128 << 10;
/// A stream with this much input waits no longer for others. It is less than [`BACKLOG`], so that
/// its owner seldom has to stop.
const OVERDUE: usize = 3 << 20;
/// The most input that is queued after [`Hasher::catch_up`].
pub const BACKLOG: usize = 4 << 20;
/// One thread hashes as fast as about this many cores can move data.
const CORES_PER_THREAD: usize = 4;
const MAX_THREADS: usize = 8;

/// The MD5 of the concatenation of `chunks`.
pub async fn digest(chunks: impl IntoIterator<Item = Bytes>) -> Digest {
    let mut hasher = Hasher::default();
    chunks.into_iter().for_each(|chunk| hasher.update(chunk));
    hasher.finish().await
}

/// One MD5 computation, which proceeds in the background as it is given input.
#[derive(Default)]
pub struct Hasher {
    stream: Arc<Stream>,
    len: u64,
    /// Input short of a whole MD5 block.
    partial: Vec<u8>,
    /// Whether it counts among the service's open streams.
    is_open: bool,
}

#[derive(Default)]
struct Stream {
    progress: Mutex<Progress>,
    advanced: Notify,
}

struct Progress {
    state: State,
    /// Pieces of whole MD5 blocks. While there are any, the service has the stream, once.
    input: VecDeque<Bytes>,
    backlog: usize,
    /// The backlog that the owner is waiting for.
    awaited: Option<usize>,
    is_abandoned: bool,
}

impl Default for Progress {
    fn default() -> Self {
        Self {
            state: INITIAL,
            input: VecDeque::new(),
            backlog: 0,
            awaited: None,
            is_abandoned: false,
        }
    }
}

impl Hasher {
    /// Queues `bytes` and returns at once. Pieces of 64 KiB and more hash fastest.
    pub fn update(&mut self, mut bytes: Bytes) {
        self.len += bytes.len() as u64;
        if !self.partial.is_empty() {
            let wanted = (BLOCK - self.partial.len()).min(bytes.len());
            self.partial.extend_from_slice(&bytes.split_to(wanted));
            if self.partial.len() < BLOCK {
                return;
            }
            let block = std::mem::take(&mut self.partial);
            self.enqueue(block.into());
        }
        self.partial.extend_from_slice(&bytes[bytes.len() / BLOCK * BLOCK..]);
        bytes.truncate(bytes.len() / BLOCK * BLOCK);
        self.enqueue(bytes);
    }

    /// Waits until at most [`BACKLOG`] bytes are still to be hashed, to bound what the queue holds.
    pub async fn catch_up(&mut self) {
        self.wait_for(BACKLOG).await;
    }

    async fn wait_for(&mut self, backlog: usize) {
        loop {
            {
                let mut progress = self.stream.progress.lock();
                progress.awaited = (progress.backlog > backlog).then_some(backlog);
                if progress.awaited.is_none() {
                    return;
                }
            }
            SERVICE.change(|_| {});
            self.stream.advanced.notified().await;
        }
    }

    pub async fn finish(mut self) -> Digest {
        self.wait_for(0).await;
        let mut last = std::mem::take(&mut self.partial);
        last.push(0x80);
        last.resize((last.len() + 8).next_multiple_of(BLOCK) - 8, 0);
        last.extend_from_slice(&self.len.wrapping_mul(8).to_le_bytes());
        let mut state = [self.stream.progress.lock().state];
        kernel::compress(&mut state, &[&last]);
        Digest(std::array::from_fn(|index| state[0][index / 4].to_le_bytes()[index % 4]))
    }

    fn enqueue(&mut self, blocks: Bytes) {
        if blocks.is_empty() {
            return;
        }
        let mut progress = self.stream.progress.lock();
        if self.len <= INLINE {
            return kernel::compress(std::slice::from_mut(&mut progress.state), &[&blocks]);
        }
        progress.backlog += blocks.len();
        progress.input.push_back(blocks);
        let was_idle = progress.input.len() == 1;
        drop(progress);
        let is_new = !std::mem::replace(&mut self.is_open, true);
        SERVICE.change(|queue| {
            queue.open += usize::from(is_new);
            queue.waiting.extend(was_idle.then(|| self.stream.clone()));
        });
    }
}

impl Drop for Hasher {
    fn drop(&mut self) {
        if self.is_open {
            self.stream.progress.lock().is_abandoned = true;
            SERVICE.change(|queue| queue.open -= 1);
        }
    }
}

impl Stream {
    fn is_urgent(&self) -> bool {
        let progress = self.progress.lock();
        progress.backlog >= OVERDUE || progress.awaited.is_some() || progress.is_abandoned
    }

    /// Records that `len` bytes were hashed, and tells whether there are more.
    fn advance(&self, state: State, len: usize) -> bool {
        let mut progress = self.progress.lock();
        progress.state = state;
        progress.backlog -= len;
        progress.input[0].advance(len);
        progress.input.pop_front_if(|piece| piece.is_empty());
        if progress.awaited >= Some(progress.backlog) {
            self.advanced.notify_one();
        }
        !progress.input.is_empty() && !progress.is_abandoned
    }
}

#[derive(Default)]
struct Queue {
    /// The streams that have input, but for those that a thread is hashing.
    waiting: VecDeque<Arc<Stream>>,
    /// How many streams there are, with or without input.
    open: usize,
}

impl Queue {
    fn is_due(&self) -> bool {
        self.waiting.len() >= self.open.clamp(1, MAX_LANES)
            || self.waiting.iter().any(|stream| stream.is_urgent())
    }
}

struct Service {
    queue: Mutex<Queue>,
    work: Condvar,
    threads: usize,
}

static SERVICE: LazyLock<Service> = LazyLock::new(|| {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let threads = cores.div_ceil(CORES_PER_THREAD).min(MAX_THREADS);
    for _ in 0..threads {
        let thread = thread::Builder::new().name("md5".into());
        thread.spawn(|| SERVICE.serve()).expect("the system has room for one more thread");
    }
    Service { queue: Mutex::default(), work: Condvar::new(), threads }
});

impl Service {
    fn change(&self, change: impl FnOnce(&mut Queue)) {
        let mut queue = self.queue.lock();
        change(&mut queue);
        if queue.is_due() {
            self.work.notify_one();
        }
    }

    fn serve(&self) -> ! {
        let mut streams = Vec::new();
        loop {
            let mut queue = self.queue.lock();
            queue.waiting.extend(streams.drain(..));
            self.work.wait_while(&mut queue, |queue| !queue.is_due());
            let waiting = &mut queue.waiting;
            // Two streams hash as fast as one; beyond that it pays to share with other threads.
            let share = waiting.len().div_ceil(self.threads).clamp(2, MAX_LANES).min(waiting.len());
            streams.extend(waiting.drain(..share));
            if !waiting.is_empty() {
                self.work.notify_one();
            }
            drop(queue);
            take_turn(&mut streams);
        }
    }
}

/// Hashes some of each stream, and keeps those that have more.
fn take_turn(streams: &mut Vec<Arc<Stream>>) {
    type PerLane<T> = SmallVec<[T; MAX_LANES]>;
    let (mut states, pieces): (PerLane<State>, PerLane<Bytes>) = (streams.iter())
        .map(|stream| {
            let progress = stream.progress.lock();
            (progress.state, progress.input[0].clone())
        })
        .unzip();
    let len = pieces.iter().map(Bytes::len).fold(TURN, usize::min);
    let inputs: PerLane<&[u8]> = pieces.iter().map(|piece| &piece[..len]).collect();
    kernel::compress(&mut states, &inputs);
    drop(inputs);
    // Whoever is woken below may count on having the buffers back.
    drop(pieces);
    let mut states = states.into_iter();
    streams.retain(|stream| states.next().is_some_and(|state| stream.advance(state, len)));
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{Rng, RngExt, SeedableRng};

    use super::*;

    fn random(rng: &mut StdRng, len: usize) -> Bytes {
        let mut bytes = vec![0; len];
        rng.fill_bytes(&mut bytes);
        bytes.into()
    }

    #[test]
    fn every_number_of_lanes_agrees_with_one() {
        let mut rng = StdRng::seed_from_u64(1);
        // An odd start shows that no load assumes alignment.
        let messages = [(); MAX_LANES].map(|()| random(&mut rng, 5 * BLOCK + 1).slice(1..));
        let inputs = messages.each_ref().map(|message| &message[..]);
        let starts: [State; MAX_LANES] = rng.random();
        let mut alone = starts;
        for (state, input) in alone.chunks_mut(1).zip(inputs.chunks(1)) {
            kernel::compress(state, input);
        }
        for lanes in 2..=MAX_LANES {
            let mut together = starts;
            kernel::compress(&mut together[..lanes], &inputs[..lanes]);
            assert_eq!(together[..lanes], alone[..lanes], "{lanes} lanes");
        }
    }

    #[tokio::test]
    async fn every_padding_agrees_with_the_library() {
        let message = random(&mut StdRng::seed_from_u64(2), 3 * BLOCK);
        for len in 0..=message.len() {
            assert_eq!(digest([message.slice(..len)]).await, Digest::of(&message[..len]), "{len}");
        }
    }

    #[tokio::test]
    async fn a_stream_that_stalls_holds_up_no_other() {
        let message = random(&mut StdRng::seed_from_u64(3), 2 * BACKLOG);
        let (mut stalled, mut hasher) = (Hasher::default(), Hasher::default());
        stalled.update(message.slice(..TURN));
        for piece in message.chunks(TURN) {
            hasher.update(message.slice_ref(piece));
            hasher.catch_up().await;
        }
        assert_eq!(hasher.finish().await, Digest::of(&message));
        assert_eq!(stalled.finish().await, Digest::of(&message[..TURN]));
    }

    #[tokio::test]
    async fn concurrent_streams_in_ragged_pieces_agree_with_the_library() {
        let streams = (0..40).map(async |seed| {
            let mut rng = StdRng::seed_from_u64(seed);
            let len = rng.random_range(0..2 << 20);
            let message = random(&mut rng, len);
            let (mut hasher, mut rest) = (Hasher::default(), message.clone());
            while !rest.is_empty() {
                let longest = 1 << rng.random_range(0..19);
                hasher.update(rest.split_to(rng.random_range(0..=longest).min(rest.len())));
                hasher.wait_for(300_000).await;
            }
            // Some are abandoned with input queued, which must not disturb the others.
            if seed % 5 != 0 {
                assert_eq!(hasher.finish().await, Digest::of(&message), "seed {seed}");
            }
        });
        futures::future::join_all(streams).await;
    }
}
