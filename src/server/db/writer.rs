//! SQLite's one writer. Transactions take turns on one connection, and those that queue up behind
//! each other share a commit, and so an fsync.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sqlx::{Executor, SqliteConnection};
use tokio::sync::{Mutex, OwnedMutexGuard, oneshot};

use super::{Sql, sql};
use crate::server::{Error, Result};

type Verdict = Result<(), Arc<sqlx::Error>>;

pub struct Writer {
    state: Arc<Mutex<State>>,
    /// Cloned by each task that waits for a turn, so its count is the length of the queue.
    queue: Arc<()>,
    lock_path: PathBuf,
}

struct State {
    connection: SqliteConnection,
    /// Other processes wait on this in the kernel. SQLite's own lock would have them sleep and poll.
    lock: File,
    /// The finished transactions that await the commit. Each has left a savepoint after its work.
    group: Vec<oneshot::Sender<Verdict>>,
}

impl State {
    fn settle(&mut self, verdict: Verdict) {
        let _ = self.lock.unlock();
        for member in self.group.drain(..) {
            let _ = member.send(verdict.clone());
        }
    }

    async fn abandon(&mut self, error: sqlx::Error) {
        // This fails only if SQLite has rolled back by itself.
        let _ = self.connection.execute("ROLLBACK").await;
        self.settle(Err(Arc::new(error)));
    }

    async fn undo_turn(&mut self) {
        if self.group.is_empty() {
            self.abandon(sqlx::Error::BeginFailed).await;
        } else if let Err(error) = self.connection.execute("ROLLBACK TO turn").await {
            self.abandon(error).await;
        }
    }
}

impl Writer {
    pub fn new(connection: SqliteConnection, lock: File, lock_path: &Path) -> Self {
        let state = Arc::new(Mutex::new(State { connection, lock, group: Vec::new() }));
        Self { state, queue: Arc::default(), lock_path: lock_path.to_owned() }
    }

    /// A turn, and the statement that must come first in it, if any.
    pub async fn turn(self: &Arc<Self>) -> Result<(Turn, Option<Sql>)> {
        let queued = self.queue.clone();
        let state = self.state.clone().lock_owned().await;
        drop(queued);
        let leads = state.group.is_empty();
        let mut turn = Turn { writer: self.clone(), state: Some(state) };
        if leads {
            let mut locked = turn.state().lock.try_lock();
            if let Err(TryLockError::WouldBlock) = locked {
                (locked, turn) = tokio::task::spawn_blocking(move || {
                    (turn.state().lock.lock().map_err(TryLockError::Error), turn)
                })
                .await?;
            }
            locked.map_err(Into::into).map_err(Error::at(&self.lock_path))?;
        }
        Ok((turn, leads.then(|| sql!("BEGIN IMMEDIATE"))))
    }

    /// Moves the log into the database file, as far as no reader still needs it.
    pub async fn checkpoint(&self) {
        let _ = self.state.lock().await.connection.execute("PRAGMA wal_checkpoint").await;
    }
}

/// The right to write. Dropping it undoes its work.
pub struct Turn {
    writer: Arc<Writer>,
    state: Option<OwnedMutexGuard<State>>,
}

impl Turn {
    fn state(&mut self) -> &mut State {
        self.state.as_mut().expect("a turn has its state until it ends")
    }

    pub fn connection(&mut self) -> &mut SqliteConnection {
        &mut self.state().connection
    }

    pub fn others_wait(&self) -> bool {
        Arc::strong_count(&self.writer.queue) > 1
    }

    /// Ends a turn whose last statement was `COMMIT`.
    pub fn committed(mut self) {
        self.state().settle(Ok(()));
        self.state = None;
    }

    /// Ends a turn whose last statement was `SAVEPOINT turn`: lets the queue go first, and then
    /// commits for all unless one of them has.
    pub async fn share_commit(mut self) -> Result<()> {
        let (sender, mut verdict) = oneshot::channel();
        self.state().group.push(sender);
        self.state = None;
        let verdict = tokio::select! {
            biased;
            verdict = &mut verdict => verdict,
            mut state = self.writer.state.lock() => {
                if verdict.is_empty() {
                    match state.connection.execute("COMMIT").await {
                        Ok(_) => state.settle(Ok(())),
                        Err(error) => state.abandon(error).await,
                    }
                }
                verdict.await
            }
        };
        verdict.map_err(|_| Error::Interrupted)?.map_err(Error::Database)
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        if let (Some(mut state), Ok(runtime)) =
            (self.state.take(), tokio::runtime::Handle::try_current())
        {
            runtime.spawn(async move { state.undo_turn().await });
        }
    }
}
