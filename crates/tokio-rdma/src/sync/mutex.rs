//! The lock's handle, and the queue of this process's tasks in front of it.

use std::collections::HashMap;
use std::fmt;
use std::hash::Hash;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use super::MutexGuard;
use super::guard::{Standing, runtime_gone};
use super::protocol::Lease;
use super::tenure::Words;
use crate::base::error::Result;
use crate::names::Counter;

/// A lock for processes on many hosts, which survives the death of its holder.
///
/// [`Client::open_lock`](crate::names::Client::open_lock) gives one. It is first come, first served,
/// and one round trip if nobody holds it. It is not reentrant.
///
/// Each grant is a *lease*, which is renewed for as long as its guard lives. When a holder or a
/// waiter dies, the others go on once its lease has run out. Clocks need not agree, as long as their
/// rates are within 6% of each other.
///
/// A holder that is paused or cut off for longer than its lease loses the lock while its code still
/// runs. [`MutexGuard::lost`] tells it, and the [fencing token](MutexGuard::fencing_token) lets
/// storage refuse its late writes.
///
/// Clones are the same handle, and so are all that one client opens to one lock. Their tasks queue in
/// this process, and only the first of them holds a place in the owner's queue.
///
/// ```
#[doc = doc_directory!()]
/// # async fn write_ledger(_token: u64) {}
/// let ledger = client.open_lock("ledger").await?;
///
/// let guard = ledger.lock().await?;
/// tokio::select! {
///     () = write_ledger(guard.fencing_token()) => {}
///     error = guard.lost() => return Err(error),
/// }
/// guard.unlock().await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Mutex {
    shared: Arc<Shared>,
    lease: Lease,
}

struct Shared {
    words: Words,
    /// Held by the first of the callers, and then by its guard.
    front: Arc<Semaphore>,
    /// Held by the task that attends to a ticket, which may outlive its caller.
    wire: Arc<Semaphore>,
    /// Whether that task is in the owner's queue, where it can be for any length of time.
    is_queueing: AtomicBool,
}

/// A task's hold on the wire. It stops queueing even if that task is dropped with its runtime.
struct Attendance {
    shared: Arc<Shared>,
    _wire: OwnedSemaphorePermit,
}

impl Drop for Attendance {
    fn drop(&mut self) {
        self.shared.is_queueing.store(false, Ordering::Relaxed);
    }
}

/// The locks that have handles, so that opening one again joins the same queue.
pub(crate) struct OpenLocks<K>(crate::base::mutex::Mutex<HashMap<K, Weak<Shared>>>);

impl<K> Default for OpenLocks<K> {
    fn default() -> Self {
        Self(Default::default())
    }
}

impl<K: Eq + Hash> OpenLocks<K> {
    /// A handle to the working queue of the lock `identity`, or else `new`, whose queue that becomes.
    pub(crate) fn join(&self, identity: K, new: Mutex) -> Mutex {
        let mut open = self.0.lock();
        if let Some(shared) = open.get(&identity).and_then(Weak::upgrade)
            && !shared.words.turn.is_stranded()
        {
            return Mutex { shared, ..new };
        }
        if open.len() == open.capacity() {
            open.retain(|_, shared| shared.strong_count() > 0);
        }
        open.insert(identity, Arc::downgrade(&new.shared));
        new
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Patience {
    Queue,
    Try,
}

type Grant = Result<Option<(u64, Arc<Standing>)>>;

impl Mutex {
    pub(crate) fn new(tickets: Counter, turn: Counter) -> Self {
        let shared = Shared {
            words: Words {
                tickets,
                turn,
                vigil: Default::default(),
            },
            front: Arc::new(Semaphore::new(1)),
            wire: Arc::new(Semaphore::new(1)),
            is_queueing: AtomicBool::new(false),
        };
        Self {
            shared: Arc::new(shared),
            lease: Lease::DEFAULT,
        }
    }

    /// The same handle, with leases of another length, from 100 ms to 1 hour. The default is 10 s.
    ///
    /// A holder rides out a pause of two thirds of its lease, and its death holds the others up for
    /// about one lease. Clients of one lock may choose different lengths.
    pub fn with_lease(self, lease: Duration) -> Result<Self> {
        let lease = Lease::new(lease)?;
        Ok(Self { lease, ..self })
    }

    /// The length of its leases.
    pub fn lease(&self) -> Duration {
        self.lease.length()
    }

    /// The name that it was opened by.
    pub fn name(&self) -> &str {
        self.shared.words.turn.name()
    }

    /// Waits for the lock, behind all who asked earlier.
    ///
    /// After a failure the lock is not held, and it is safe to call this again. A client that
    /// [reconnects](crate::names::ClientBuilder::reconnect) keeps its place in the queue.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future gives up the place. When its turn comes, that is passed on at once.
    pub async fn lock(&self) -> Result<MutexGuard> {
        let front = enter(&self.shared.front).await;
        let guard = self.contend(front, Patience::Queue).await?;
        Ok(guard.expect("the task queues for as long as its caller waits"))
    }

    /// Takes the lock if nobody holds it or waits for it, in two round trips.
    ///
    /// One look cannot tell a dead holder from a live one. So the lock of a dead holder is taken
    /// only if an earlier call on this handle, at least a lease ago, found it in the same state.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped and the lock is granted, it is released at once.
    pub async fn try_lock(&self) -> Result<Option<MutexGuard>> {
        match Arc::clone(&self.shared.front).try_acquire_owned() {
            Ok(front) if !self.shared.is_queueing.load(Ordering::Relaxed) => {
                self.contend(front, Patience::Try).await
            }
            _ => self.shared.words.turn.check().map(|()| None),
        }
    }

    async fn contend(
        &self,
        front: OwnedSemaphorePermit,
        patience: Patience,
    ) -> Result<Option<MutexGuard>> {
        let attendance = Attendance {
            _wire: enter(&self.shared.wire).await,
            shared: Arc::clone(&self.shared),
        };
        let is_queueing = patience == Patience::Queue;
        self.shared
            .is_queueing
            .store(is_queueing, Ordering::Relaxed);
        let (caller, grant) = oneshot::channel();
        let (alive, guard) = oneshot::channel();
        let task = tokio::spawn(self.clone().attend(patience, caller, guard, attendance));
        let grant = grant.await.unwrap_or_else(|_| Err(runtime_gone()))?;
        Ok(grant.map(|(token, standing)| MutexGuard {
            token,
            standing,
            alive,
            task,
            _front: front,
        }))
    }

    /// Sees one ticket through, and gives the result of its release.
    async fn attend(
        self,
        patience: Patience,
        caller: oneshot::Sender<Grant>,
        mut guard: oneshot::Receiver<()>,
        _attendance: Attendance,
    ) -> Result<()> {
        let words = &self.shared.words;
        let acquired = match patience {
            Patience::Queue => words.acquire(self.lease, || !caller.is_closed()).await,
            Patience::Try => words.try_acquire(self.lease).await,
        };
        self.shared.is_queueing.store(false, Ordering::Relaxed);
        let Ok(Some(mut tenure)) = acquired else {
            let _ = caller.send(acquired.map(|_| None));
            return Ok(());
        };
        let standing = Arc::new(Standing::new(words.turn.clone(), tenure.deadline()));
        let _ = caller.send(Ok(Some((tenure.ticket, Arc::clone(&standing)))));
        tenure.hold(&standing, &mut guard).await;
        tenure.release().await
    }
}

async fn enter(gate: &Arc<Semaphore>) -> OwnedSemaphorePermit {
    let permit = Arc::clone(gate).acquire_owned().await;
    permit.expect("the semaphore is never closed")
}

impl fmt::Debug for Mutex {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Mutex")
            .field("name", &self.name())
            .field("lease", &self.lease())
            .finish()
    }
}
