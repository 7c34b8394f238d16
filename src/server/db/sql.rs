//! Statements and rows that mean the same to SQLite and PostgreSQL.

use std::fmt::Write;

use sqlx::postgres::PgRow;
use sqlx::query::Query;
use sqlx::sqlite::SqliteRow;
use sqlx::{AssertSqlSafe, Database, Decode, Encode, Postgres, Row as _, Sqlite, Type};

use crate::manifest::Digest;
use crate::server::{Error, Result};

/// A statement with a `?` for each argument. Its text can only come from the program.
#[derive(Clone, Default)]
pub struct Sql {
    pub(super) text: String,
    pub(super) args: Vec<Arg>,
}

/// `sql!("SELECT name FROM users WHERE uuid = ?", uuid)`
macro_rules! sql {
    ($text:expr $(, $arg:expr)* $(,)?) => {
        $crate::server::db::Sql::new($text, vec![$($arg.into()),*])
    };
}
pub(crate) use sql;

/// PostgreSQL needs the type even of a null.
#[derive(Clone)]
pub enum Arg {
    Int(Option<i64>),
    Text(Option<String>),
    Bytes(Option<Vec<u8>>),
}

macro_rules! arguments {
    ($($type:ty: $value:ident => $arg:expr;)*) => {$(
        impl From<$type> for Arg {
            fn from($value: $type) -> Self {
                $arg
            }
        }
    )*};
}

arguments! {
    i64: value => Arg::Int(Some(value));
    Option<i64>: value => Arg::Int(value);
    bool: value => Arg::Int(Some(value.into()));
    String: value => Arg::Text(Some(value));
    &str: value => Arg::Text(Some(value.into()));
    &String: value => Arg::Text(Some(value.into()));
    Option<String>: value => Arg::Text(value);
    Option<&str>: value => Arg::Text(value.map(Into::into));
    Vec<u8>: value => Arg::Bytes(Some(value));
    &[u8]: value => Arg::Bytes(Some(value.into()));
    Option<&[u8]>: value => Arg::Bytes(value.map(Into::into));
    Digest: value => Arg::Bytes(Some(value.0.into()));
}

impl Arg {
    pub fn size(&self) -> usize {
        match self {
            Self::Int(_) => size_of::<i64>(),
            Self::Text(text) => text.as_ref().map_or(0, String::len),
            Self::Bytes(bytes) => bytes.as_ref().map_or(0, Vec::len),
        }
    }
}

impl Sql {
    pub fn new(text: &'static str, args: Vec<Arg>) -> Self {
        Self { text: text.into(), args }
    }

    pub fn push(mut self, text: &'static str) -> Self {
        self.text.push_str(text);
        self
    }

    pub fn append(mut self, more: Sql) -> Self {
        self.text.push_str(&more.text);
        self.args.extend(more.args);
        self
    }

    pub fn join(parts: impl IntoIterator<Item = Sql>, separator: &'static str) -> Self {
        parts.into_iter().reduce(|all, part| all.push(separator).append(part)).unwrap_or_default()
    }

    /// `(?, ?, ...)`, of at least one argument.
    pub fn tuple(args: impl IntoIterator<Item = impl Into<Arg>>) -> Self {
        let args: Vec<Arg> = args.into_iter().map(Into::into).collect();
        Self { text: format!("(?{})", ", ?".repeat(args.len().saturating_sub(1))), args }
    }

    pub(super) fn for_sqlite(self) -> Query<'static, Sqlite, <Sqlite as Database>::Arguments> {
        bind(self.text, self.args)
    }

    pub(super) fn for_postgres(
        self,
    ) -> Query<'static, Postgres, <Postgres as Database>::Arguments> {
        let mut parts = self.text.split('?');
        let mut text = parts.next().unwrap_or_default().to_owned();
        for (index, part) in parts.enumerate() {
            let _ = write!(text, "${}{part}", index + 1);
        }
        bind(text, self.args)
    }
}

fn bind<DB: Database>(text: String, args: Vec<Arg>) -> Query<'static, DB, DB::Arguments>
where
    Option<i64>: Type<DB> + Encode<'static, DB>,
    Option<String>: Type<DB> + Encode<'static, DB>,
    Option<Vec<u8>>: Type<DB> + Encode<'static, DB>,
{
    args.into_iter().fold(sqlx::query(AssertSqlSafe(text)), |query, arg| match arg {
        Arg::Int(value) => query.bind(value),
        Arg::Text(value) => query.bind(value),
        Arg::Bytes(value) => query.bind(value),
    })
}

pub enum Row {
    Sqlite(SqliteRow),
    Postgres(PgRow),
}

impl Row {
    pub fn digest(&self, column: usize) -> Result<Digest> {
        let md5 = self.get::<&[u8]>(column)?.try_into();
        md5.map(Digest).map_err(|_| Error::Damaged("an MD5 sum has the wrong length".into()))
    }

    /// Integers are `i64`: cast a literal with `CAST(1 AS BIGINT)`.
    pub fn get<'r, T>(&'r self, column: usize) -> Result<T>
    where
        T: Decode<'r, Sqlite> + Decode<'r, Postgres> + Type<Postgres>,
    {
        Ok(match self {
            Self::Sqlite(row) => row.try_get_unchecked(column)?,
            Self::Postgres(row) => row.try_get(column)?,
        })
    }
}
