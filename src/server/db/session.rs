//! Running statements, alone or in a transaction.
//!
//! Each trip to SQLite costs a thread hand-off, so statements whose results nobody needs are
//! deferred, and travel with the next one that is awaited.

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use sqlx::pool::PoolConnection;
use sqlx::{Either, Executor, PgPool, Postgres, Sqlite, SqlitePool, Transaction};
use tokio::sync::OwnedSemaphorePermit;

use super::bus::{Bus, Notice};
use super::writer::Turn;
use super::{Arg, Row, Sql, sql};
use crate::server::{Error, Result};

/// The most rows or keys in one statement.
pub const CHUNK: usize = 256;

/// Longer statements travel alone, so that the prepared ones stay few and small.
const MAX_BATCH_ARGUMENTS: usize = 200;

pub(super) enum Link {
    Sqlite(SqlitePool),
    SqliteSnapshot(Transaction<'static, Sqlite>),
    SqliteWriter(Turn),
    Postgres(PgPool),
    PostgresConnection(PoolConnection<Postgres>),
    PostgresTransaction(Transaction<'static, Postgres>),
    /// A statement failed, which ends a transaction.
    Failed,
}

/// See [`Db`](super::Db) for the three kinds. A transaction that is dropped is rolled back.
pub struct Session {
    link: Link,
    bus: Bus,
    deferred: Vec<Sql>,
    notices: Vec<Notice>,
    _permit: Option<OwnedSemaphorePermit>,
}

#[derive(Default)]
struct Answer {
    rows: Vec<Row>,
    affected: u64,
}

impl Session {
    pub(super) fn new(link: Link, bus: &Bus, first: Option<Sql>) -> Self {
        Self {
            link,
            bus: bus.clone(),
            deferred: Vec::from_iter(first),
            notices: Vec::new(),
            _permit: None,
        }
    }

    pub(super) fn holding(self, permit: Option<OwnedSemaphorePermit>) -> Self {
        Self { _permit: permit, ..self }
    }

    pub fn is_postgres(&self) -> bool {
        matches!(self.link, Link::Postgres(_) | Link::PostgresTransaction(_))
    }

    /// Runs `sql` before the next statement, or with the commit.
    pub fn defer(&mut self, sql: Sql) {
        self.deferred.push(sql);
    }

    /// Defers `statement((?, ?), (?, ?), ...)` for all rows, and runs what would pile up.
    pub async fn defer_rows<const N: usize>(
        &mut self,
        rows: impl IntoIterator<Item = [Arg; N], IntoIter: Send>,
        statement: impl Fn(Sql) -> Sql,
    ) -> Result<()> {
        let mut rows = rows.into_iter().peekable();
        while rows.peek().is_some() {
            self.defer(statement(Sql::join(rows.by_ref().take(CHUNK).map(Sql::tuple), ", ")));
            if rows.peek().is_some() {
                self.run(Vec::new()).await?;
            }
        }
        Ok(())
    }

    /// Keeps every other write transaction that locks `name` waiting until this one ends. On
    /// SQLite they all wait anyway.
    pub fn lock(&mut self, name: &str) {
        if self.is_postgres() {
            self.defer(sql!(
                "INSERT INTO uuid_locks (uuid) VALUES (?)
                 ON CONFLICT (uuid) DO UPDATE SET n = uuid_locks.n + 1",
                name
            ));
        }
    }

    /// Tells the subscribers of every process, this one included, once the transaction commits.
    pub fn notify(&mut self, notice: Notice) {
        self.notices.push(notice);
    }

    pub async fn fetch(&mut self, sql: Sql) -> Result<Vec<Row>> {
        Ok(self.run(vec![sql]).await?.pop().unwrap_or_default().rows)
    }

    pub async fn fetch_optional(&mut self, sql: Sql) -> Result<Option<Row>> {
        Ok(self.fetch(sql).await?.into_iter().next())
    }

    pub async fn fetch_one(&mut self, sql: Sql) -> Result<Row> {
        Ok(self.fetch_optional(sql).await?.ok_or(sqlx::Error::RowNotFound)?)
    }

    /// The rows of each statement.
    pub async fn fetch_each(&mut self, statements: Vec<Sql>) -> Result<Vec<Vec<Row>>> {
        Ok(self.run(statements).await?.into_iter().map(|answer| answer.rows).collect())
    }

    /// Returns how many rows were changed.
    pub async fn execute(&mut self, sql: Sql) -> Result<u64> {
        Ok(self.run(vec![sql]).await?.pop().unwrap_or_default().affected)
    }

    /// For more rows than should be in memory at once.
    pub async fn stream(&mut self, sql: Sql) -> Result<BoxStream<'_, Result<Row>>> {
        self.run(Vec::new()).await?;
        Ok(self.link.start(sql).try_filter_map(async |step| Ok(step.right())).boxed())
    }

    /// Returns once the transaction is on disk. It goes on to the end even if the future is dropped.
    pub async fn commit(mut self) -> Result<()> {
        tokio::spawn(async move {
            let notices = std::mem::take(&mut self.notices);
            let postgres = self.is_postgres();
            let mut last: Vec<_> =
                notices.iter().map(|notice| self.bus.insert(notice, postgres)).collect();
            let mut shares = false;
            if let Link::SqliteWriter(turn) = &self.link {
                shares = turn.others_wait();
                last.push(if shares { sql!("SAVEPOINT turn") } else { sql!("COMMIT") });
            }
            let answers = self.run(last).await?;
            match self.link {
                Link::SqliteWriter(turn) if shares => turn.share_commit().await?,
                Link::SqliteWriter(turn) => turn.committed(),
                Link::PostgresTransaction(transaction) => transaction.commit().await?,
                Link::Failed => return Err(Error::Interrupted),
                _ => {}
            }
            for (notice, row) in notices.into_iter().zip(answers.iter().flat_map(|a| &a.rows)) {
                self.bus.deliver(Notice { id: row.get(0)?, ..notice });
            }
            Ok(())
        })
        .await?
    }

    /// Runs what was deferred and then `statements`, whose answers it returns.
    async fn run(&mut self, statements: Vec<Sql>) -> Result<Vec<Answer>> {
        let unwanted = self.deferred.len();
        let mut waiting =
            std::mem::take(&mut self.deferred).into_iter().chain(statements).peekable();
        let batches = !self.is_postgres();
        // If this is cancelled or fails part-way, nothing may be committed afterwards.
        let mut link = std::mem::replace(&mut self.link, Link::Failed);
        // The pool would ping the connection after each statement.
        let mut borrowed = match &link {
            Link::Postgres(pool) => Some(Link::PostgresConnection(pool.acquire().await?)),
            _ => None,
        };
        let mut answers = Vec::new();
        while let Some(mut batch) = waiting.next() {
            while let Some(next) = waiting.next_if(|next| {
                batches && batch.args.len() + next.args.len() <= MAX_BATCH_ARGUMENTS
            }) {
                batch = batch.push(";").append(next);
            }
            let mut steps = borrowed.as_mut().unwrap_or(&mut link).start(batch);
            let mut rows = Vec::new();
            while let Some(step) = steps.try_next().await? {
                match step {
                    Either::Left(affected) => {
                        answers.push(Answer { rows: std::mem::take(&mut rows), affected });
                    }
                    Either::Right(row) => rows.push(row),
                }
            }
        }
        self.link = link;
        Ok(answers.into_iter().skip(unwanted).collect())
    }
}

type Steps<'a> = BoxStream<'a, Result<Either<u64, Row>>>;

impl Link {
    /// Yields each statement's rows, and then how many it changed.
    fn start(&mut self, sql: Sql) -> Steps<'_> {
        match self {
            Self::Sqlite(pool) => on_sqlite(&*pool, sql),
            Self::SqliteSnapshot(transaction) => on_sqlite(&mut **transaction, sql),
            Self::SqliteWriter(turn) => on_sqlite(turn.connection(), sql),
            Self::Postgres(pool) => on_postgres(&*pool, sql),
            Self::PostgresConnection(connection) => on_postgres(&mut **connection, sql),
            Self::PostgresTransaction(transaction) => on_postgres(&mut **transaction, sql),
            Self::Failed => futures::stream::iter([Err(Error::Interrupted)]).boxed(),
        }
    }
}

fn on_sqlite<'a>(executor: impl Executor<'a, Database = Sqlite>, sql: Sql) -> Steps<'a> {
    let steps = executor.fetch_many(sql.for_sqlite());
    steps.map(|step| Ok(step?.map_either(|done| done.rows_affected(), Row::Sqlite))).boxed()
}

fn on_postgres<'a>(executor: impl Executor<'a, Database = Postgres>, sql: Sql) -> Steps<'a> {
    let steps = executor.fetch_many(sql.for_postgres());
    steps.map(|step| Ok(step?.map_either(|done| done.rows_affected(), Row::Postgres))).boxed()
}
