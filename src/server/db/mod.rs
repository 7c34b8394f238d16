//! The database, SQLite or PostgreSQL, behind one interface. The schemas are in `migrations/`.

mod bus;
mod session;
mod sql;
mod writer;

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use sqlx::migrate::MigrateError;
use sqlx::postgres::{PgConnectOptions, PgPoolOptions};
use sqlx::sqlite::{SqliteConnectOptions, SqlitePoolOptions, SqliteSynchronous};
use sqlx::{ConnectOptions, Connection, Executor, PgPool, SqlitePool};
use tokio::sync::{Semaphore, broadcast};

use self::bus::Bus;
pub use self::bus::{Message, Notice};
use self::session::Link;
pub use self::session::{CHUNK, Session};
pub(crate) use self::sql::sql;
pub use self::sql::{Arg, Row, Sql};
use self::writer::Writer;
use super::{Error, Result};

const MAX_CONNECTIONS: u32 = 12;
/// A snapshot can last as long as a slow client reads, so they leave connections for the rest.
pub const MAX_SNAPSHOTS: usize = 6;
/// Those who wait for a lock in PostgreSQL hold a connection, so most wait in a lane before it.
const LANES: usize = 64;
const LANE_WIDTH: usize = 2;
/// How long a request waits for a PostgreSQL that is away.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(8);
/// A connection that was idle for less cannot have sat through a restart of PostgreSQL.
const PINGED_AFTER: Duration = Duration::from_millis(50);
const PREPARED_STATEMENTS: usize = 256;

/// One second, in the unit of [`now`].
pub const SECOND: i64 = 1_000_000;

/// The present as the database holds times: in microseconds since the Unix epoch.
pub fn now() -> i64 {
    crate::manifest::now_nanos() / 1000
}

#[derive(Clone)]
pub struct Db {
    backend: Backend,
    bus: Bus,
    snapshots: Arc<Semaphore>,
}

#[derive(Clone)]
enum Backend {
    Sqlite { readers: SqlitePool, writer: Arc<Writer> },
    Postgres { pool: PgPool, lanes: Arc<[Arc<Semaphore>; LANES]> },
}

impl Db {
    fn new(backend: Backend) -> Self {
        Self { backend, bus: Bus::new(), snapshots: Arc::new(Semaphore::new(MAX_SNAPSHOTS)) }
    }

    /// Opens or makes the database at `path`. Any number of processes may do so at once.
    pub async fn sqlite(path: &Path) -> Result<Self> {
        let lock_path = path.with_extension("lock");
        let (database, lock) = (path.to_owned(), lock_path.clone());
        let lock = tokio::task::spawn_blocking(move || {
            let mut options = File::options();
            options.append(true).create(true).mode(0o600);
            let file = options.open(&lock).map_err(Error::at(&lock))?;
            file.lock().map_err(Error::at(&lock))?;
            // SQLite would make it readable by all. Closing one that it has open drops its locks.
            if !database.exists() {
                options.open(&database).map_err(Error::at(&database))?;
            }
            Ok::<_, Error>(file)
        })
        .await??;
        let options = SqliteConnectOptions::new()
            .filename(path)
            .synchronous(SqliteSynchronous::Full)
            .busy_timeout(Duration::from_secs(60))
            .statement_cache_capacity(PREPARED_STATEMENTS)
            .row_buffer_size(1024)
            .pragma("case_sensitive_like", "ON")
            .pragma("temp_store", "MEMORY")
            .disable_statement_logging();
        let mut connection = options.connect().await?;
        let settings = "PRAGMA journal_mode = WAL; PRAGMA journal_size_limit = 16777216; PRAGMA cache_size = -16384";
        connection.execute(settings).await?;
        let migrator = sqlx::migrate!("migrations/sqlite");
        if let Err(error) = migrator.run_direct(None, &mut connection, false).await {
            connection.close().await?;
            return Err(migration_error(error));
        }
        lock.unlock().map_err(Error::at(&lock_path))?;
        let readers = SqlitePoolOptions::new()
            .max_connections(MAX_CONNECTIONS)
            .test_before_acquire(false)
            .connect_lazy_with(options.pragma("query_only", "ON"));
        let writer = Arc::new(Writer::new(connection, lock, &lock_path));
        Ok(Self::new(Backend::Sqlite { readers, writer }))
    }

    pub async fn postgres(url: &str) -> Result<Self> {
        if !url.starts_with("postgres://") && !url.starts_with("postgresql://") {
            return Err(Error::Setup("the database URL must start with postgres://".into()));
        }
        let options = url
            .parse::<PgConnectOptions>()?
            .statement_cache_capacity(PREPARED_STATEMENTS)
            .options([
                ("synchronous_commit", "on"),
                // A frozen process must not keep its locks.
                ("idle_in_transaction_session_timeout", "120s"),
                // A prepared plan outlives the small table for which a scan was the best.
                ("enable_seqscan", "off"),
                ("jit", "off"),
                ("client_min_messages", "warning"),
            ])
            .disable_statement_logging();
        // A pool would retry until it times out, and then hide the cause.
        let mut connection = options.connect().await?;
        let migrator = sqlx::migrate!("migrations/postgres");
        migrator.run_direct(None, &mut connection, false).await.map_err(migration_error)?;
        connection.close().await?;
        let pool = PgPoolOptions::new()
            .max_connections(MAX_CONNECTIONS)
            .acquire_timeout(CONNECT_TIMEOUT)
            .test_before_acquire(false)
            .before_acquire(|connection, metadata| {
                Box::pin(async move {
                    if metadata.idle_for > PINGED_AFTER {
                        connection.ping().await?;
                    }
                    Ok(true)
                })
            })
            .connect_lazy_with(options);
        let lanes = Arc::new(std::array::from_fn(|_| Arc::new(Semaphore::new(LANE_WIDTH))));
        Ok(Self::new(Backend::Postgres { pool, lanes }))
    }

    /// For reading, with each statement on its own.
    pub fn query(&self) -> Session {
        let link = match &self.backend {
            Backend::Sqlite { readers, .. } => Link::Sqlite(readers.clone()),
            Backend::Postgres { pool, .. } => Link::Postgres(pool.clone()),
        };
        Session::new(link, &self.bus, None)
    }

    /// For reading, with all statements on one snapshot.
    pub async fn snapshot(&self) -> Result<Session> {
        let permit = self.snapshots.clone().acquire_owned().await.ok();
        let link = match &self.backend {
            Backend::Sqlite { readers, .. } => Link::SqliteSnapshot(readers.begin().await?),
            Backend::Postgres { pool, .. } => Link::PostgresTransaction(
                pool.begin_with("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY").await?,
            ),
        };
        Ok(Session::new(link, &self.bus, None).holding(permit))
    }

    /// A transaction for writing. [`Session::lock`] what it reads and then changes, and start no
    /// other session while it is open.
    pub async fn write(&self) -> Result<Session> {
        let (link, first) = match &self.backend {
            Backend::Sqlite { writer, .. } => {
                let (turn, first) = writer.turn().await?;
                (Link::SqliteWriter(turn), first)
            }
            Backend::Postgres { pool, .. } => {
                let transaction = pool.begin_with("BEGIN ISOLATION LEVEL READ COMMITTED").await?;
                (Link::PostgresTransaction(transaction), None)
            }
        };
        Ok(Session::new(link, &self.bus, first))
    }

    /// As [`Db::write`], with a lock on `name`, for which many may be waiting.
    pub async fn write_locking(&self, name: &str) -> Result<Session> {
        let mut permit = None;
        if let Backend::Postgres { lanes, .. } = &self.backend {
            let lane = &lanes[crc32fast::hash(name.as_bytes()) as usize % LANES];
            permit = lane.clone().acquire_owned().await.ok();
        }
        let mut transaction = self.write().await?.holding(permit);
        transaction.lock(name);
        Ok(transaction)
    }

    /// Commits one statement, and returns how many rows it changed.
    pub async fn execute(&self, sql: Sql) -> Result<u64> {
        let mut transaction = self.write().await?;
        let changed = transaction.execute(sql).await?;
        transaction.commit().await?;
        Ok(changed)
    }

    /// The notices of every process, from now on.
    pub fn subscribe(&self) -> broadcast::Receiver<Message> {
        self.bus.subscribe()
    }

    /// The endless task that brings in other processes' notices from now on.
    pub(super) async fn relay(&self) -> Result<BoxFuture<'static, ()>> {
        let (db, bus) = (self.clone(), self.bus.clone());
        Ok(match &self.backend {
            Backend::Sqlite { .. } => Box::pin(bus.poll(db, bus::newest(self).await?)),
            Backend::Postgres { pool, .. } => {
                Box::pin(bus.listen(db, pool.clone(), bus::new_listener(pool).await?))
            }
        })
    }

    pub(super) async fn close(&self) {
        match &self.backend {
            Backend::Sqlite { readers, writer } => {
                readers.close().await;
                writer.checkpoint().await;
            }
            Backend::Postgres { pool, .. } => pool.close().await,
        }
    }
}

fn migration_error(error: MigrateError) -> Error {
    Error::Setup(match error {
        MigrateError::VersionMissing(version) => format!(
            "the store has format version {version}, which is newer than this keepfs can read"
        ),
        error => format!("cannot bring the store's format up to date: {error}"),
    })
}
