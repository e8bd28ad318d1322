//! The holder's view of its lease.

use std::fmt;
use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, SetOnce, oneshot};
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout_at};

use crate::base::error::{Error, ErrorKind, Result};
use crate::base::mutex::Mutex;
use crate::names::Counter;

/// A grant of a [`Mutex`](super::Mutex), whose lease is renewed in the background while this lives.
///
/// Dropping it releases the lock in the background. Before the process or its runtime ends, call
/// [`unlock`](Self::unlock) instead, or the others may have to wait for the lease to run out.
#[must_use = "the lock is released as soon as the guard is dropped"]
pub struct MutexGuard {
    pub(super) token: u64,
    pub(super) standing: Arc<Standing>,
    /// Dropping it has the task release the lock.
    pub(super) alive: oneshot::Sender<()>,
    pub(super) task: JoinHandle<Result<()>>,
    pub(super) _front: OwnedSemaphorePermit,
}

impl MutexGuard {
    /// A number that is higher than that of every earlier grant of this lock, and below 2⁶³. Tokens
    /// are not consecutive.
    ///
    /// A process can be paused just after it has checked its lease. So send the token with each
    /// write, and have the storage refuse one that is lower than the highest it has seen.
    pub fn fencing_token(&self) -> u64 {
        self.token
    }

    /// Whether the lease still runs, by this host's clock. While it does, no other guard of the lock
    /// says so. Once false, it stays false.
    pub fn is_held(&self) -> bool {
        self.standing.deadline().is_ok()
    }

    /// Waits until the lease is lost, and says why, with the kind [`LeaseLost`](ErrorKind::LeaseLost).
    ///
    /// That is when it has run out without a renewal, or as soon as it is clear that none can succeed.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future changes nothing, so it can be a branch of `select!`.
    pub async fn lost(&self) -> Error {
        loop {
            match self.standing.deadline() {
                Ok(deadline) => drop(timeout_at(deadline, self.standing.loss.wait()).await),
                Err(loss) => return loss,
            }
        }
    }

    /// Releases the lock, and waits until the owner's device has done so.
    ///
    /// It fails as [`LeaseLost`](ErrorKind::LeaseLost) if the lease had ended before the call, so that
    /// another holder may have been at work too. After any other failure the lease held to the end,
    /// and the others go on once it has run out.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future is like dropping the guard.
    pub async fn unlock(self) -> Result<()> {
        self.standing.deadline()?;
        drop(self.alive);
        self.task.await.unwrap_or_else(|_| Err(runtime_gone()))
    }
}

impl fmt::Debug for MutexGuard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MutexGuard")
            .field("name", &self.standing.lock.name())
            .field("fencing_token", &self.token)
            .field("is_held", &self.is_held())
            .finish()
    }
}

/// How long a grant is good for. A lease that has been seen to end is never revived.
#[derive(Debug)]
pub(super) struct Standing {
    lock: Counter,
    deadline: Mutex<Instant>,
    loss: SetOnce<Error>,
}

impl Standing {
    pub(super) fn new(lock: Counter, deadline: Instant) -> Self {
        Self {
            lock,
            deadline: Mutex::new(deadline),
            loss: SetOnce::new(),
        }
    }

    /// When the lease will end, or why it has.
    fn deadline(&self) -> Result<Instant> {
        let deadline = self.deadline.lock();
        if let Err(gone) = self.lock.check() {
            self.lose(gone);
        } else if Instant::now() >= *deadline {
            self.expire();
        }
        self.loss.get().cloned().map_or(Ok(*deadline), Err)
    }

    /// Whether the renewal came in time.
    pub(super) fn extend(&self, new: Instant) -> bool {
        let mut deadline = self.deadline.lock();
        let in_time = Instant::now() < *deadline && !self.loss.initialized();
        if in_time {
            *deadline = new;
        }
        in_time
    }

    pub(super) fn expire(&self) {
        self.lose(
            "it ran out before it could be renewed, because the owner did not answer or this \
             process was paused: a longer one (`Mutex::with_lease`) rides out more",
        );
    }

    pub(super) fn lose(&self, why: impl fmt::Display) {
        let name = self.lock.name();
        let message = format!("the lease on the lock {name:?} is lost: {why}");
        let _ = self.loss.set(Error::new(ErrorKind::LeaseLost, message));
    }
}

pub(super) fn runtime_gone() -> Error {
    Error::new(ErrorKind::Closed, "the Tokio runtime has shut down")
}
