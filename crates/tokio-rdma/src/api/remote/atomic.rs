//! A word in another host's memory.

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::task::coop;
use tokio_rdma_device::{Opcode, Remote};

use super::Keeper;
use super::backoff::Backoff;
use crate::api::connection::{Connection, Failure};
use crate::base::error::{Outcome, Result};
use crate::queue::Ticket;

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
    pub(super) keeper: Option<Keeper>,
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
    pub fn fetch_add(&self, value: u64) -> impl Future<Output = Result<u64>> + Send {
        self.run("fetch_add", move |word| word.add(value))
    }

    /// Subtracts `value`, and returns the prior value. See [cancel safety](Self#cancel-safety).
    #[inline]
    pub fn fetch_sub(&self, value: u64) -> impl Future<Output = Result<u64>> + Send {
        self.run("fetch_sub", move |word| word.add(value.wrapping_neg()))
    }

    /// The value, as an add of 0 finds it. Dropping the future changes nothing.
    #[inline]
    pub fn load(&self) -> impl Future<Output = Result<u64>> + Send {
        self.run("load", |word| word.add(0))
    }

    /// Stores `new` if the value is `current`. Returns the prior value: as `Ok` if it was
    /// `current`, and else as `Err`. See [cancel safety](Self#cancel-safety).
    #[inline]
    pub async fn compare_exchange(&self, current: u64, new: u64) -> Result<Result<u64, u64>> {
        let prior = self
            .run("compare_exchange", |word| word.exchange(current, new))
            .await?;
        Ok(exchanged(prior, current))
    }

    /// Replaces the value with what `update` makes of it, which it may be asked more than once.
    /// Returns the prior value: as `Ok`, or as `Err` if `update` gave `None`.
    /// See [cancel safety](Self#cancel-safety).
    pub async fn try_update(
        &self,
        update: impl FnMut(u64) -> Option<u64>,
    ) -> Result<Result<u64, u64>> {
        self.update("try_update", update).await
    }

    /// [`try_update`](Self::try_update) by its older name in `std`. See [cancel safety](Self#cancel-safety).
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

    #[inline(always)]
    fn run<F: Fn(&Self) -> Opcode>(&self, name: &'static str, opcode: F) -> Atomic<'_, F> {
        Atomic {
            word: self,
            ticket: self.connection.0.link.queue.ticket(),
            name,
            opcode,
        }
    }

    #[inline(always)]
    fn poll(
        &self,
        ticket: &mut Ticket<'_>,
        opcode: impl Fn(&Self) -> Opcode,
        cx: &mut Context<'_>,
    ) -> Poll<Result<u64, Failure>> {
        if !ticket.is_unused() {
            return ticket.poll_atomic(cx).map_err(Failure::Ended);
        }
        if self.connection.0.link.atomic_refusal.is_none() && ticket.submit_atomic(opcode(self), cx)
        {
            return Poll::Pending;
        }
        self.poll_refusal(cx).map(Err)
    }

    /// May yield, so that a loop which ignores errors cannot hold up its worker.
    #[cold]
    fn poll_refusal(&self, cx: &mut Context<'_>) -> Poll<Failure> {
        ready!(coop::poll_proceed(cx)).made_progress();
        let refusal = self.connection.0.link.atomic_refusal.clone();
        Poll::Ready(refusal.map_or(Failure::Ended(Outcome::NotApplied), Failure::Refused))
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
        let mut ticket = self.connection.0.link.queue.ticket();
        let loaded = poll_fn(|cx| self.poll(&mut ticket, |word| word.add(0), cx)).await;
        let mut known = loaded.map_err(|failure| match failure {
            // Whatever became of the load, the update itself was never posted.
            Failure::Ended(_) => self
                .connection
                .failed(name, Failure::Ended(Outcome::NotApplied)),
            refused => self.connection.failed(name, refused),
        })?;
        let mut backoff = Backoff::new();
        // `known` came from an atomic, so an update that changes nothing took effect right there.
        while let Some(new) = update(known) {
            if new == known {
                return Ok(Ok(known));
            }
            match exchanged(
                self.run(name, |word| word.exchange(known, new)).await?,
                known,
            ) {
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

/// One atomic. It is written by hand, since each layer of `async fn` costs tens of instructions.
struct Atomic<'a, F> {
    word: &'a RemoteAtomicU64,
    ticket: Ticket<'a>,
    name: &'static str,
    opcode: F,
}

impl<F: Fn(&RemoteAtomicU64) -> Opcode + Unpin> Future for Atomic<'_, F> {
    type Output = Result<u64>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<u64>> {
        let Self {
            word,
            ticket,
            name,
            opcode,
        } = self.get_mut();
        word.poll(ticket, &*opcode, cx)
            .map_err(|failure| word.connection.failed(name, failure))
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
