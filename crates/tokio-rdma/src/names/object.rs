//! What the owner keeps of its objects.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::sync::Arc;

use futures::future::try_join_all;
use tokio::sync::{SetOnce, mpsc};

use super::handle::Fate;
use super::words::Word;
use super::{Entry, Kind, MAX_OBJECTS, NAMES_SHOWN, Refusal};
use crate::api::connection::Connection;
use crate::api::shared_region::SharedRegion;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::mutex::Mutex;
use crate::memory::Descriptor;

/// Its memory stays out of use for as long as the table, a client or a handle of the owner holds it.
#[derive(Debug)]
pub(super) struct Object {
    /// Never 0, and never used twice by one directory.
    pub(super) id: u64,
    pub(super) body: Body,
    /// For the owner's own handles.
    pub(super) fate: Arc<SetOnce<Fate>>,
    /// Whom to tell of its withdrawal, by the number of the client.
    pub(super) holders: Mutex<BTreeMap<u64, mpsc::UnboundedSender<Notice>>>,
}

#[derive(Debug)]
pub(super) enum Body {
    Counter(Word),
    /// The tickets, and the turn.
    Lock([Word; 2]),
    Region(SharedRegion),
}

/// An object has been withdrawn. This is dropped once the client has heard, or has gone.
#[derive(Debug)]
pub(super) struct Notice {
    pub(super) id: u64,
    pub(super) _unheard: mpsc::Sender<()>,
}

impl Body {
    pub(super) fn kind(&self) -> Kind {
        match self {
            Self::Counter(_) => Kind::Counter,
            Self::Lock(_) => Kind::Lock,
            Self::Region(_) => Kind::Region,
        }
    }

    pub(super) fn words(&self) -> &[Word] {
        match self {
            Self::Counter(word) => std::slice::from_ref(word),
            Self::Lock(words) => words,
            Self::Region(_) => &[],
        }
    }

    /// Lets the peer of `connection` reach its parts.
    pub(super) async fn share(&self, connection: &Connection) -> Result<Vec<Descriptor>> {
        match self {
            Self::Region(region) => Ok(vec![connection.share(region).await?]),
            _ => try_join_all(self.words().iter().map(|word| word.share(connection))).await,
        }
    }
}

/// The names that are published.
#[derive(Debug, Default)]
pub(super) struct Table {
    objects: BTreeMap<String, Arc<Object>>,
    last_id: u64,
}

impl Table {
    pub(super) fn len(&self) -> usize {
        self.objects.len()
    }

    pub(super) fn check_room(&self, name: &str) -> Result<()> {
        if let Some(object) = self.objects.get(name) {
            let kind = object.body.kind();
            let message =
                format!("cannot publish {name:?}: a {kind} has that name: withdraw it first");
            return Err(Error::new(ErrorKind::AlreadyExists, message));
        }
        if self.len() >= MAX_OBJECTS {
            let message =
                format!("cannot publish {name:?}: a directory holds at most {MAX_OBJECTS} names");
            return Err(Error::new(ErrorKind::ResourceExhausted, message));
        }
        Ok(())
    }

    pub(super) fn insert(&mut self, name: &str, body: Body) -> Result<()> {
        self.check_room(name)?;
        self.last_id += 1;
        let object = Object {
            id: self.last_id,
            body,
            fate: Arc::default(),
            holders: Mutex::default(),
        };
        self.objects.insert(name.into(), Arc::new(object));
        Ok(())
    }

    pub(super) fn remove(&mut self, name: &str) -> Option<Arc<Object>> {
        self.objects.remove(name)
    }

    pub(super) fn find(
        &self,
        name: &str,
        kind: Kind,
        id: Option<u64>,
    ) -> Result<Arc<Object>, Refusal> {
        let found = self.objects.get(name);
        if id.is_some() && id != found.map(|object| object.id) {
            return Err(Refusal::Withdrawn);
        }
        match found {
            Some(object) if object.body.kind() == kind => Ok(Arc::clone(object)),
            Some(object) => Err(Refusal::WrongKind(object.body.kind())),
            None => Err(Refusal::NotFound {
                total: self.len() as u32,
                nearby: self.near(name),
            }),
        }
    }

    /// The entries that sort after `name`.
    pub(super) fn after(&self, name: &str) -> impl Iterator<Item = Entry> {
        let rest = self.objects.range::<str, _>((Excluded(name), Unbounded));
        rest.map(entry)
    }

    /// A few entries from either side of `name`, where a misspelt name's original tends to be.
    pub(super) fn near(&self, name: &str) -> Vec<Entry> {
        let after = self.after(name).take(NAMES_SHOWN / 2).count();
        let before = self.objects.range::<str, _>((Unbounded, Included(name)));
        let mut near: Vec<_> = before.rev().take(NAMES_SHOWN - after).map(entry).collect();
        near.reverse();
        near.extend(self.after(name).take(NAMES_SHOWN - near.len()));
        near
    }
}

fn entry((name, object): (&String, &Arc<Object>)) -> Entry {
    Entry {
        name: name.clone(),
        kind: object.body.kind(),
    }
}
