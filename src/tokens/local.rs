//! Tokens that hold within this process.

use std::collections::HashMap;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::service::{Caller, Declaration, Fault, Request, Service, Turn, Verdict};
use super::{Holder, Key, Status, Table};

/// Holders and waiters stop and die together here, so a lease has nothing to do.
const CENTURY: Duration = Duration::from_secs(100 * 365 * 86_400);

#[derive(Default)]
pub(super) struct Local {
    tables: Mutex<HashMap<(Option<String>, String), Table>>,
    granted: Notify,
}

impl Local {
    fn with_table<T>(&self, key: &Key, act: impl FnOnce(&mut Table) -> T) -> T {
        let name = (key.collection.clone(), key.name.clone());
        let mut tables = self.tables.lock();
        let mut table = tables.remove(&name).unwrap_or_default();
        let result = act(&mut table);
        if !table.claims().is_empty() {
            tables.insert(name, table);
        }
        result
    }

    fn advance(&self, table: &mut Table) {
        if !table.advance().is_empty() {
            self.granted.notify_waiters();
        }
    }
}

#[async_trait]
impl Service for Local {
    async fn open(&self, _: Duration) -> Result<(String, Duration), Fault> {
        Ok((rand::random::<u128>().to_string(), CENTURY))
    }

    async fn renew(&self, _: &str) -> Result<(), Fault> {
        Ok(())
    }

    async fn close(&self, ended: &str) -> Result<(), Fault> {
        self.tables.lock().retain(|_, table| {
            table.expire(|session| session == ended);
            self.advance(table);
            !table.claims().is_empty()
        });
        Ok(())
    }

    async fn declare(&self, caller: Caller<'_>, claims: &Declaration) -> Result<Verdict, Fault> {
        self.with_table(caller.key, |table| {
            let statuses = table.declare(&caller.id(), &claims.locks(), claims.may_queue());
            self.advance(table);
            Verdict::of(claims, &statuses)
        })
    }

    async fn wait(&self, caller: Caller<'_>, request: &Request) -> Result<Turn, Fault> {
        loop {
            let granted = self.granted.notified();
            match self.with_table(caller.key, |table| table.status(&caller.id(), &request.lock)) {
                Some(Status::Granted) => return Ok(Turn::Granted),
                Some(_) => granted.await,
                None => return Ok(Turn::TryAgain),
            }
        }
    }

    async fn blocker(&self, caller: Caller<'_>, lock: &Holder) -> Result<Option<Holder>, Fault> {
        Ok(self.with_table(caller.key, |table| table.blocker(&caller.id(), lock)))
    }
}
