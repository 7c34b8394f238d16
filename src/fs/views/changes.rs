//! When what a view shows last changed, as far as events and the mount's own calls tell.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::broadcast::Receiver;
use tokio::sync::broadcast::error::RecvError;

use crate::arvados::{Event, Events, kind};

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Topic {
    /// This record, or one that it owns, was made, renamed, moved or trashed.
    Place(String),
    /// This record, or one that it owns, changed in any way.
    Contents(String),
    /// Any record of this kind.
    Kind(&'static str),
    /// Events may have been missed.
    Gap,
}

type Stamp = Mutex<Option<Instant>>;

#[derive(Default)]
pub(super) struct Changes(Mutex<HashMap<Topic, Weak<Stamp>>>);

/// Hears of changes to some topics for as long as it lives.
pub(super) struct Watch {
    changes: Arc<Changes>,
    stamps: Vec<(Topic, Arc<Stamp>)>,
}

impl Changes {
    pub fn follow(events: Option<&Events>) -> Arc<Self> {
        let changes = Arc::<Self>::default();
        if let Some(events) = events {
            tokio::spawn(changes.clone().listen(events.subscribe()));
        }
        changes
    }

    async fn listen(self: Arc<Self>, mut events: Receiver<Event>) {
        loop {
            match events.recv().await {
                Ok(Event::Changed { uuid, owners, moved, .. }) => self.note(&uuid, &owners, moved),
                Ok(Event::Gap) | Err(RecvError::Lagged(_)) => self.touch(&Topic::Gap),
                Err(RecvError::Closed) => return,
            }
        }
    }

    /// Most changes are commits, which leave a collection where it was and its project's listing valid.
    pub fn note(&self, uuid: &str, owners: &[String], moved: bool) {
        let listed = [kind::COLLECTION, kind::GROUP, kind::LINK];
        let Some(kind) = listed.into_iter().find(|it| kind::of(uuid) == Some(it)) else { return };
        self.touch(&Topic::Kind(kind));
        if kind == kind::LINK {
            return;
        }
        for subject in owners.iter().map(String::as_str).chain([uuid]) {
            self.touch(&Topic::Contents(subject.to_owned()));
            if moved || kind == kind::GROUP {
                self.touch(&Topic::Place(subject.to_owned()));
            }
        }
    }

    fn touch(&self, topic: &Topic) {
        if let Some(stamp) = self.0.lock().get(topic).and_then(Weak::upgrade) {
            *stamp.lock() = Some(Instant::now());
        }
    }

    pub fn watch(self: &Arc<Self>, topics: impl IntoIterator<Item = Topic>) -> Watch {
        let mut watched = self.0.lock();
        let stamps = topics.into_iter().map(|topic| {
            let known = watched.entry(topic.clone()).or_default();
            let stamp = known.upgrade().unwrap_or_default();
            *known = Arc::downgrade(&stamp);
            (topic, stamp)
        });
        Watch { stamps: stamps.collect(), changes: self.clone() }
    }
}

impl Watch {
    pub fn last_change(&self) -> Option<Instant> {
        self.stamps.iter().filter_map(|(_, stamp)| *stamp.lock()).max()
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let mut watched = self.changes.0.lock();
        for (topic, stamp) in self.stamps.drain(..) {
            if Arc::into_inner(stamp).is_some() {
                watched.remove(&topic);
            }
        }
    }
}
