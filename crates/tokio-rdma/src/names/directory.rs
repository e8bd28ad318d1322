//! The owner's side.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use std::{fmt, mem};

use futures::future::try_join_all;
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::handle::{Binding, Fate, Handle, Hold, OpenLocks};
use super::object::{Body, Notice, Object, Table};
use super::wire::Incarnation;
use super::words::{Word, Words};
use super::{Counter, Entry, Kind, check_name, what_there_is};
use crate::api::endpoint::Endpoint;
use crate::api::shared_region::SharedRegion;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::mutex::Mutex;
use crate::memory::Domain;
use crate::sync::{self, TOKEN_LIMIT};

/// How long a withdrawal waits for clients to hear of it.
const NOTICE_PERIOD: Duration = Duration::from_secs(2);

/// The tokens left to clients of a withdrawn lock that have not heard yet: 40 million default leases.
const STRAGGLERS_TOKENS: u64 = 1 << 32;

/// The objects that this process owns and publishes by name. See the [module](super).
///
/// Objects can be published and withdrawn at any time, with clients connected or not. Clones are the
/// same directory. To clients, each new directory is a new life of its owner.
///
/// Its connections are in a [`Domain`] of their own, so clients reach nothing else that the endpoint
/// shares.
///
/// # Cancel safety
///
/// Dropping the future of a `publish` or an `open` method changes nothing.
#[derive(Clone)]
pub struct Directory(pub(super) Arc<Inner>);

pub(super) struct Inner {
    pub(super) endpoint: Endpoint,
    pub(super) domain: Domain,
    pub(super) incarnation: Incarnation,
    pub(super) table: Mutex<Table>,
    pub(super) clients_seen: AtomicU64,
    words: Arc<Words>,
    open_locks: OpenLocks,
    /// Above every token of the locks that have been withdrawn.
    first_token: AtomicU64,
}

impl Directory {
    /// An empty directory, for the listeners of `endpoint`.
    pub fn new(endpoint: &Endpoint) -> Result<Self> {
        let mut incarnation = Incarnation::default();
        getrandom::fill(&mut incarnation).map_err(|error| {
            let message =
                format!("cannot make a directory: the system gave no random bytes ({error})");
            Error::new(ErrorKind::Other, message)
        })?;
        Ok(Self(Arc::new(Inner {
            endpoint: endpoint.clone(),
            domain: Domain::new(),
            incarnation,
            table: Mutex::default(),
            clients_seen: AtomicU64::new(0),
            words: Words::new(endpoint),
            open_locks: OpenLocks::default(),
            first_token: AtomicU64::new(1),
        })))
    }

    /// Publishes a counter that starts at `initial`. See [cancel safety](Self#cancel-safety).
    pub async fn publish_counter(&self, name: &str, initial: u64) -> Result<()> {
        self.check_room(name)?;
        let body = Body::Counter(self.0.words.take(initial).await?);
        self.0.table.lock().insert(name, body)
    }

    /// Publishes a lock that nobody holds. See [cancel safety](Self#cancel-safety).
    ///
    /// Its fencing tokens start above those of every lock that this directory has withdrawn, unless
    /// that lock had used up all 2⁶³.
    ///
    /// A lock that is published again, or after a restart, is another lock. A holder of the old one
    /// may not have heard yet, so let the longest lease pass first.
    pub async fn publish_lock(&self, name: &str) -> Result<()> {
        self.publish_lock_from(name, 0).await
    }

    /// Like [`publish_lock`](Self::publish_lock), with no fencing token below `first_token`, which
    /// must be below 2⁶³. See [cancel safety](Self#cancel-safety).
    ///
    /// An owner that has restarted uses it to start above the tokens of its last life.
    pub async fn publish_lock_from(&self, name: &str, first_token: u64) -> Result<()> {
        self.check_room(name)?;
        if first_token >= TOKEN_LIMIT {
            let message = format!(
                "cannot publish {name:?}: its first token, {first_token}, must be below 2^63"
            );
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let (words, floor) = (&self.0.words, &self.0.first_token);
        loop {
            let first_token = first_token.max(floor.load(Ordering::Relaxed));
            let [tickets, turn] = sync::free_lock(first_token);
            let body = Body::Lock([words.take(tickets).await?, words.take(turn).await?]);
            // A withdrawal raises the floor under this lock, and may have come in between.
            let mut table = self.0.table.lock();
            if first_token >= floor.load(Ordering::Relaxed) {
                return table.insert(name, body);
            }
        }
    }

    /// Publishes `region`, with the rights that it has. See [cancel safety](Self#cancel-safety).
    ///
    /// Take it back with [`withdraw`](Self::withdraw). [`SharedRegion::revoke`] is for when no client
    /// may touch it whatever the cost: one that tries then loses its connection.
    pub async fn publish_region(&self, name: &str, region: &SharedRegion) -> Result<()> {
        check_name(name)?;
        let body = Body::Region(region.clone());
        self.0.table.lock().insert(name, body)
    }

    fn check_room(&self, name: &str) -> Result<()> {
        check_name(name)?;
        self.0.table.lock().check_room(name)
    }

    /// Takes `name` away, and makes the handles to its object fail as
    /// [`Withdrawn`](ErrorKind::Withdrawn).
    ///
    /// It waits up to 2 s for the clients that have the object open to hear of it. One that is slower
    /// goes on using the old memory until it does hear, and disturbs nothing: that memory is used
    /// again only when the last handle has been dropped, or its connection has ended.
    ///
    /// # Cancel safety
    ///
    /// Once the future has been polled, the name is withdrawn, and dropping it only ends the wait.
    pub async fn withdraw(&self, name: &str) -> Result<()> {
        check_name(name)?;
        let object = {
            let mut table = self.0.table.lock();
            let Some(object) = table.remove(name) else {
                let why = what_there_is(table.len() as u32, &table.near(name));
                let message = format!("cannot withdraw {name:?}: {why}");
                return Err(Error::new(ErrorKind::NotFound, message));
            };
            self.pass_tokens_of(&object);
            object
        };
        let _ = object.fate.set(Fate::Withdrawn);
        let (unheard, mut all_heard) = mpsc::channel(1);
        for holder in mem::take(&mut *object.holders.lock()).into_values() {
            let _ = holder.send(Notice {
                id: object.id,
                _unheard: unheard.clone(),
            });
        }
        drop(unheard);
        if timeout(NOTICE_PERIOD, all_heard.recv()).await.is_err() {
            tracing::debug!(name, "a client has not yet heard of a withdrawal");
        }
        Ok(())
    }

    fn pass_tokens_of(&self, object: &Object) {
        if let Body::Lock([tickets, _]) = &object.body
            && let Ok(next @ ..TOKEN_LIMIT) = tickets.peek()
        {
            let floor = next + STRAGGLERS_TOKENS.min((TOKEN_LIMIT - next) / 2);
            self.0.first_token.fetch_max(floor, Ordering::Relaxed);
        }
    }

    /// What is published, in the order of the names' bytes.
    pub fn list(&self) -> Vec<Entry> {
        self.0.table.lock().after("").collect()
    }

    /// The owner's own handle to a counter. See [cancel safety](Self#cancel-safety).
    ///
    /// It works through the device, as [`SharedRegion::atomic_u64`] does, and so is atomic with
    /// what clients do. On a host with several devices, listen first: that picks the device.
    pub async fn open_counter(&self, name: &str) -> Result<Counter> {
        Ok(Counter::new(self.open(name, Kind::Counter).await?, 0, 0))
    }

    /// The owner's own handle to a lock, for which it queues like any client. It works as that of
    /// [`open_counter`](Self::open_counter) does. See [cancel safety](Self#cancel-safety).
    pub async fn open_lock(&self, name: &str) -> Result<sync::Mutex> {
        let handle = self.open(name, Kind::Lock).await?;
        handle.into_mutex(&self.0.open_locks)
    }

    async fn open(&self, name: &str, kind: Kind) -> Result<Arc<Handle>> {
        check_name(name)?;
        let found = self.0.table.lock().find(name, kind, None);
        let object = found.map_err(|refusal| refusal.into_error(name, kind))?;
        let binding = Binding {
            id: object.id,
            parts: try_join_all(object.body.words().iter().map(Word::own_view)).await?,
            fate: Arc::clone(&object.fate),
            _hold: Hold::Owner { _object: object },
        };
        Ok(Handle::new(name, kind, binding, None))
    }
}

impl fmt::Debug for Directory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = self.0.table.lock().len();
        f.debug_struct("Directory").field("names", &names).finish()
    }
}
