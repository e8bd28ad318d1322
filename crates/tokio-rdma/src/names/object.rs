//! What the owner keeps of its objects.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use tokio::sync::mpsc;

use super::binding::Notices;
use super::claim::Claim;
use super::limit::Reserved;
use super::validity::KnownOwner;
use super::words::Word;
use super::{Entry, Kind, MAX_OBJECTS, NAMES_SHOWN, Refusal};
use crate::api::connection::Connection;
use crate::api::shared_region::SharedRegion;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::mutex::Mutex;
use crate::memory::Descriptor;

/// Tells the connections of a directory's clients apart.
pub(crate) type ClientNumber = u64;
/// The number that stands for the owner's own handles.
pub(super) const OWNER: ClientNumber = u64::MAX;

/// An object. Its memory is not reused while the table, a client or a handle of the owner holds it.
pub(crate) struct Object {
    /// Never 0, and never used twice by one directory.
    pub(super) id: u64,
    pub(super) contents: Contents,
    pub(super) owner: Arc<KnownOwner>,
    /// For the owner's own handles.
    pub(super) notices: Arc<Notices>,
    /// The clients that have it open.
    pub(super) holders: Mutex<BTreeMap<ClientNumber, mpsc::UnboundedSender<Notice>>>,
}

/// What a kind's `publish` method makes.
pub(crate) struct Contents {
    pub(crate) kind: Kind,
    /// As the table of kinds lists them.
    pub(crate) parts: Vec<Part>,
    pub(crate) service: Option<Arc<dyn Service>>,
    /// There is one if it has a record in a store.
    pub(crate) claim: Option<Arc<Claim>>,
}

pub(crate) enum Part {
    Word(Word),
    Region(SharedRegion),
}

/// What the owner's CPU does for one object. No method may block, or lock the table of names.
pub(crate) trait Service: Send + Sync {
    /// A client asks for notices of change. The error tells it why it gets none.
    fn watch(
        self: Arc<Self>,
        object: &Arc<Object>,
        watcher: Watcher,
        arguments: &[u64],
    ) -> Result<(), &'static str>;

    /// A client no longer holds the object.
    fn client_left(self: Arc<Self>, object: &Arc<Object>, departure: Departure<'_>);

    /// The object has been withdrawn, and its name cannot be published again until this returns.
    fn withdrawn(&self, _object: &Object) {}

    /// Whether a client may rely on the object even after it has been cut off.
    fn is_in_use(&self, _object: &Object) -> bool {
        false
    }

    /// The number whose changes [`Watchers`](super::watchers::Watchers) tell of, if they serve it.
    fn number(&self, _object: &Object) -> Option<u64> {
        None
    }

    /// Answers a client's Call. The bytes of both depend on the kind.
    fn call(&self, _call: &[u8]) -> Result<Vec<u8>> {
        Err(takes_no_calls())
    }
}

/// A client that has asked for notices of change.
pub(crate) struct Watcher {
    pub(crate) client: ClientNumber,
    send: Box<dyn Fn(u64) + Send + Sync>,
}

/// What a [`Service`] is told of a client that has left.
pub(crate) struct Departure<'a> {
    pub(crate) client: ClientNumber,
    /// The arguments of its latest request for notices, or none if it has made no such request.
    pub(crate) watched: &'a [u64],
    /// How long it may take to come back on a new connection.
    pub(crate) grace: Duration,
}

/// What a client is to be told.
pub(super) enum Notice {
    /// `unheard` is dropped once the client has heard of the withdrawal, or has gone.
    Withdrawn {
        id: u64,
        unheard: mpsc::Sender<()>,
    },
    Changed {
        id: u64,
        value: u64,
    },
    Raised {
        id: u64,
        reserved: Reserved,
    },
    /// The mark of the object with this id cannot be raised, for this reason.
    StoreFailed(u64, String),
    Stopping,
}

impl Watcher {
    pub(crate) fn new(client: ClientNumber, send: impl Fn(u64) + Send + Sync + 'static) -> Self {
        let send = Box::new(send);
        Self { client, send }
    }

    /// Sends a notice of change. Notices queue up for a slow client, so send only a few for each
    /// of its requests.
    pub(crate) fn notify(&self, value: u64) {
        (self.send)(value);
    }
}

impl Object {
    pub(crate) fn words(&self) -> impl Iterator<Item = &Word> {
        self.contents.parts.iter().filter_map(|part| match part {
            Part::Word(word) => Some(word),
            Part::Region(_) => None,
        })
    }

    /// See [`Service::is_in_use`].
    pub(super) fn is_in_use(&self) -> bool {
        (self.contents.service.as_ref()).is_some_and(|service| service.is_in_use(self))
    }

    pub(super) fn tell_holders(&self, notice: impl Fn() -> Notice) {
        for holder in self.holders.lock().values() {
            let _ = holder.send(notice());
        }
    }

    /// Has more set aside in the store, if the values before `end` bring its limit near.
    pub(super) fn reserve(self: &Arc<Self>, end: u64) {
        if let Some(claim) = &self.contents.claim {
            claim.reserve(self, end);
        }
    }

    /// Keeps its words from ever being reused, because an operation may yet reach them.
    pub(super) fn retire_words(&self) {
        self.words().for_each(Word::retire);
    }

    /// Lets the peer of `connection` reach its parts.
    pub(super) async fn share(&self, connection: &Connection) -> Result<Vec<Descriptor>> {
        try_join_all(
            self.contents
                .parts
                .iter()
                .map(|part| part.share(connection)),
        )
        .await
    }

    pub(super) fn watch(
        self: &Arc<Self>,
        watcher: Watcher,
        arguments: &[u64],
    ) -> Result<(), &'static str> {
        let service = self.contents.service.clone();
        let service = service.ok_or("this kind of object sends no notices")?;
        service.watch(self, watcher, arguments)
    }

    pub(super) fn call(&self, call: &[u8]) -> Result<Vec<u8>> {
        let service = self.contents.service.as_ref();
        service.ok_or_else(takes_no_calls)?.call(call)
    }
}

fn takes_no_calls() -> Error {
    Error::new(ErrorKind::WrongKind, "this kind of object takes no calls")
}

impl Part {
    async fn share(&self, connection: &Connection) -> Result<Descriptor> {
        match self {
            Self::Word(word) => word.share(connection).await,
            Self::Region(region) => connection.share(region).await,
        }
    }
}

/// The names that are published.
pub(crate) struct NameTable {
    owner: Arc<KnownOwner>,
    objects: BTreeMap<String, Arc<Object>>,
    last_id: u64,
}

impl NameTable {
    pub(super) fn new(owner: &Arc<KnownOwner>) -> Self {
        Self {
            owner: Arc::clone(owner),
            objects: BTreeMap::new(),
            last_id: 0,
        }
    }

    pub(super) fn all(&self) -> BTreeMap<String, Arc<Object>> {
        self.objects.clone()
    }

    pub(super) fn len(&self) -> usize {
        self.objects.len()
    }

    pub(super) fn check_room(&self, name: &str) -> Result<()> {
        if let Some(object) = self.objects.get(name) {
            let kind = object.contents.kind;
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

    pub(crate) fn insert(&mut self, name: &str, contents: Contents) -> Result<()> {
        self.check_room(name)?;
        self.last_id += 1;
        let object = Object {
            id: self.last_id,
            contents,
            owner: Arc::clone(&self.owner),
            notices: Arc::default(),
            holders: Mutex::default(),
        };
        if let Some(claim) = &object.contents.claim {
            object.notices.limit.raise(claim.stored().reserved);
        }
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
            Some(object) if object.contents.kind == kind => Ok(Arc::clone(object)),
            Some(object) => Err(Refusal::WrongKind(object.contents.kind)),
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
        kind: object.contents.kind,
    }
}
