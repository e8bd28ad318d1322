//! A word in another host's memory.

use std::fmt;

use tokio_rdma_device::{Opcode, Remote};

use super::backoff::Backoff;
use crate::connection::Failure;
use crate::queue::Operation;
use crate::{Connection, Outcome, Result};

/// A `u64` in a peer's memory, with the methods of [`AtomicU64`](std::sync::atomic::AtomicU64).
///
/// The peer's device runs each operation, and its CPU takes no part. Values are in host byte order
/// and wrap around. Operations on one word are linearisable, so there is no `Ordering` to choose.
///
/// [`fetch_add`](Self::fetch_add), [`fetch_sub`](Self::fetch_sub), [`load`](Self::load) and
/// [`compare_exchange`](Self::compare_exchange) take one round trip. The others are
/// compare-and-swap loops, which take two, and more with random pauses while others win the race.
/// None uses a WRITE or a READ, which are not atomic with atomics.
///
/// If one fails, [`Error::outcome`](crate::Error::outcome) says whether it may have been applied.
///
/// ```
#[doc = doc_connected!()]
/// let word = client.offered_region()?.atomic_u64(0)?;
/// assert_eq!(word.fetch_add(5).await?, 0);
/// assert_eq!(word.compare_exchange(4, 9).await?, Err(5));
/// assert_eq!(word.fetch_max(7).await?, 5);
/// assert_eq!(word.load().await?, 7);
/// # Ok(()) }
/// ```
///
/// # Cancel safety
///
/// Dropping the future of any method is safe and costs no slot. An operation that has not been
/// posted yet is withdrawn; one that has is applied, and its result is lost.
#[derive(Clone)]
pub struct RemoteAtomicU64 {
    pub(super) connection: Connection,
    pub(super) remote: Remote,
}

impl RemoteAtomicU64 {
    /// The connection that it works through.
    pub fn connection(&self) -> &Connection {
        &self.connection
    }

    /// Adds `value`, and returns the value from *before* the add.
    ///
    /// Adds to one word that wait together on a connection leave as one request, unless
    /// [`Options::combine`](crate::Options::combine) is off.
    ///
    /// See [cancel safety](Self#cancel-safety).
    #[inline]
    pub async fn fetch_add(&self, value: u64) -> Result<u64> {
        self.run("fetch_add", self.add(value)).await
    }

    /// Subtracts `value`, and returns the prior value. See [cancel safety](Self#cancel-safety).
    #[inline]
    pub async fn fetch_sub(&self, value: u64) -> Result<u64> {
        self.run("fetch_sub", self.add(value.wrapping_neg())).await
    }

    /// The value, as an add of 0 finds it. Dropping the future changes nothing.
    #[inline]
    pub async fn load(&self) -> Result<u64> {
        self.run("load", self.add(0)).await
    }

    /// Stores `new` if the value is `current`. Returns the prior value: as `Ok` if it was
    /// `current`, and else as `Err`. See [cancel safety](Self#cancel-safety).
    #[inline]
    pub async fn compare_exchange(&self, current: u64, new: u64) -> Result<Result<u64, u64>> {
        let prior = self
            .run("compare_exchange", self.exchange(current, new))
            .await?;
        Ok(exchanged(prior, current))
    }

    /// Replaces the value with what `update` makes of it, which it may be asked more than once.
    /// Returns the prior value: as `Ok`, or as `Err` if `update` gave `None`.
    /// See [cancel safety](Self#cancel-safety).
    pub async fn fetch_update(
        &self,
        update: impl FnMut(u64) -> Option<u64>,
    ) -> Result<Result<u64, u64>> {
        self.update("fetch_update", update).await
    }

    /// Stores `value`, and returns the prior value. See [cancel safety](Self#cancel-safety).
    pub async fn swap(&self, value: u64) -> Result<u64> {
        self.apply("swap", |_| value).await
    }

    /// Stores `value`. See [cancel safety](Self#cancel-safety).
    pub async fn store(&self, value: u64) -> Result<()> {
        self.apply("store", |_| value).await.map(drop)
    }

    /// Bitwise "and" with `value`. Returns the prior value. See [cancel safety](Self#cancel-safety).
    pub async fn fetch_and(&self, value: u64) -> Result<u64> {
        self.apply("fetch_and", |old| old & value).await
    }

    /// Bitwise "or" with `value`. Returns the prior value. See [cancel safety](Self#cancel-safety).
    pub async fn fetch_or(&self, value: u64) -> Result<u64> {
        self.apply("fetch_or", |old| old | value).await
    }

    /// Bitwise "xor" with `value`. Returns the prior value. See [cancel safety](Self#cancel-safety).
    pub async fn fetch_xor(&self, value: u64) -> Result<u64> {
        self.apply("fetch_xor", |old| old ^ value).await
    }

    /// Raises it to at least `value`. Returns the prior value. See [cancel safety](Self#cancel-safety).
    pub async fn fetch_max(&self, value: u64) -> Result<u64> {
        self.apply("fetch_max", |old| old.max(value)).await
    }

    /// Lowers it to at most `value`. Returns the prior value. See [cancel safety](Self#cancel-safety).
    pub async fn fetch_min(&self, value: u64) -> Result<u64> {
        self.apply("fetch_min", |old| old.min(value)).await
    }

    #[inline]
    pub(super) fn add(&self, addend: u64) -> Opcode {
        Opcode::FetchAdd {
            remote: self.remote,
            addend,
        }
    }

    #[inline]
    pub(super) fn exchange(&self, expected: u64, new: u64) -> Opcode {
        Opcode::CompareSwap {
            remote: self.remote,
            expected,
            new,
        }
    }

    #[inline]
    async fn attempt(&self, opcode: Opcode) -> Result<u64, Failure> {
        let connection = &*self.connection.0;
        if let Some(refusal) = &connection.atomic_refusal {
            return Err(Failure::Refused(refusal.clone()));
        }
        connection
            .queue
            .execute(Operation::bare(opcode))
            .await
            .result
            .map_err(Failure::Ended)
    }

    #[inline]
    async fn run(&self, name: &'static str, opcode: Opcode) -> Result<u64> {
        match self.attempt(opcode).await {
            Ok(prior) => Ok(prior),
            Err(failure) => Err(self.connection.fail(name, failure).await),
        }
    }

    async fn apply(&self, name: &'static str, change: impl Fn(u64) -> u64) -> Result<u64> {
        let (Ok(prior) | Err(prior)) = self.update(name, |old| Some(change(old))).await?;
        Ok(prior)
    }

    async fn update(
        &self,
        name: &'static str,
        mut update: impl FnMut(u64) -> Option<u64>,
    ) -> Result<Result<u64, u64>> {
        let mut known = match self.attempt(self.add(0)).await {
            Ok(value) => value,
            // Whatever became of the load, the update itself was never posted.
            Err(Failure::Ended(_)) => {
                return Err(self
                    .connection
                    .fail(name, Failure::Ended(Outcome::NotApplied))
                    .await);
            }
            Err(refused) => return Err(self.connection.fail(name, refused).await),
        };
        let mut backoff = Backoff::new();
        // `known` came from an atomic, so an update that changes nothing took effect right there.
        while let Some(new) = update(known) {
            if new == known {
                return Ok(Ok(known));
            }
            match exchanged(self.run(name, self.exchange(known, new)).await?, known) {
                Ok(prior) => return Ok(Ok(prior)),
                Err(actual) => known = actual,
            }
            if let Some(pause) = backoff.after_loss(|| self.connection.jitter()) {
                tokio::time::sleep(pause).await;
            }
        }
        Ok(Err(known))
    }
}

/// A compare-and-swap's prior value, as `std` gives it.
pub(super) fn exchanged(prior: u64, expected: u64) -> Result<u64, u64> {
    if prior == expected {
        Ok(prior)
    } else {
        Err(prior)
    }
}

impl fmt::Debug for RemoteAtomicU64 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "RemoteAtomicU64({:#x} at {})",
            self.remote.addr,
            self.connection.peer_addr()
        )
    }
}
