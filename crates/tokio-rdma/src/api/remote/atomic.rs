//! A word in another host's memory.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::{fmt, mem};

use tokio::task::coop;
use tokio_rdma_device::{Opcode, Remote};

use super::{Keeper, Request, request};
use crate::api::connection::{Connection, Failure};
use crate::api::relay::Path;
use crate::base::error::{Error, Outcome, Result};
use crate::queue::{Atomic, Queue, Update};

/// A `u64` in a peer's memory, with the methods of [`AtomicU64`](std::sync::atomic::AtomicU64).
///
/// The peer's device runs each operation, and its CPU takes no part, unless a card without atomics
/// makes them [go by message](Self::goes_by_message). Values are in host byte order
/// and wrap around. Operations on one word are linearisable, so there is no `Ordering` to choose.
///
/// [`fetch_add`](Self::fetch_add), [`fetch_sub`](Self::fetch_sub), [`load`](Self::load) and
/// [`compare_exchange`](Self::compare_exchange) take one round trip. The others are
/// compare-and-swap loops, which take two. None uses a WRITE or a READ, which are not atomic with
/// atomics.
///
/// Loops that run on one word at the same time, through one connection, share their requests and
/// take turns fairly. But **other connections can starve a loop**: it fails its swap whenever they
/// change the word within a round trip, and then pauses and tries again, for as long as that lasts.
/// So can this connection's own batches and pipelines.
/// So to report on a busy counter, let it rise and subtract the last reading.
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
    pub(super) path: Path,
    pub(super) is_urgent: bool,
}

impl RemoteAtomicU64 {
    /// The connection that it works through.
    pub fn connection(&self) -> &Connection {
        &self.connection
    }

    /// Whether its operations go to the owner's program
    /// [as messages](crate::manual::atomics#cards-without-atomics), because a card has no atomics.
    pub fn goes_by_message(&self) -> bool {
        matches!(self.path, Path::Messages)
    }

    /// Adds `value`, and returns the value from *before* the add.
    ///
    /// Adds to one word that wait together on a connection leave as one request, unless
    /// [`Options::combine`](crate::Options::combine) is off.
    ///
    /// See [cancel safety](Self#cancel-safety).
    #[inline]
    pub fn fetch_add(&self, value: u64) -> impl Future<Output = Result<u64>> + Send {
        self.run(request::fetch_add(value))
    }

    /// Subtracts `value`, and returns the prior value. See [cancel safety](Self#cancel-safety).
    #[inline]
    pub fn fetch_sub(&self, value: u64) -> impl Future<Output = Result<u64>> + Send {
        self.run(request::fetch_sub(value))
    }

    /// The value, as an add of 0 finds it. Dropping the future changes nothing.
    #[inline]
    pub fn load(&self) -> impl Future<Output = Result<u64>> + Send {
        self.run(request::load())
    }

    /// Stores `new` if the value is `current`. Returns the prior value: as `Ok` if it was
    /// `current`, and else as `Err`. See [cancel safety](Self#cancel-safety).
    #[inline]
    pub async fn compare_exchange(&self, current: u64, new: u64) -> Result<Result<u64, u64>> {
        let prior = self.run(request::compare_exchange(current, new)).await?;
        Ok(exchanged(prior, current))
    }

    /// Replaces the value with what `update` makes of it. Returns the prior value: as `Ok`, or as
    /// `Err` if `update` gave `None`.
    ///
    /// `update` may be called more than once, and only the last call counts. An earlier one may be
    /// given a value that is out of date, or that another task's update proposed and never stored.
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

    /// The same handle, whose single atomics pass the operations that wait on its connection.
    pub(crate) fn urgent(self) -> Self {
        Self {
            is_urgent: true,
            ..self
        }
    }

    #[inline(always)]
    pub(crate) fn run(&self, request: impl Request) -> impl Future<Output = Result<u64>> + Send {
        AtomicFuture {
            word: self,
            atomic: Atomic::new(&self.connection.0.link.queue),
            has_waited: false,
            request,
        }
    }

    /// The queue that takes its atomics, unless they may have to wait for a relay or for an update.
    #[inline(always)]
    pub(crate) fn direct_queue(&self) -> Option<&Queue> {
        let queue = &*self.connection.0.link.queue;
        (matches!(self.path, Path::Card) && !queue.has_closed_gates()).then_some(queue)
    }

    #[inline(always)]
    pub(crate) fn opcode(&self, request: impl Request) -> Opcode {
        request(self.remote).1
    }

    /// `opcode`, unless this word's atomics are refused.
    pub(super) fn admit(&self, opcode: Opcode) -> Result<Opcode> {
        match &self.path {
            Path::Refused(cause) => Err(cause.clone()),
            Path::Card | Path::Messages => Ok(opcode),
        }
    }

    /// The queue that its atomics take, if there is any. A failure may yield, so that a loop which
    /// ignores errors cannot hold up its worker.
    #[inline(never)]
    fn poll_queue(&self, name: &str, cx: &mut Context<'_>) -> Poll<Result<&Arc<Queue>>> {
        let cause = match &self.path {
            Path::Card => return Poll::Ready(Ok(&self.connection.0.link.queue)),
            Path::Messages => match ready!(self.connection.poll_relay(cx)) {
                Ok(queue) => return Poll::Ready(Ok(queue)),
                Err(cause) => cause,
            },
            Path::Refused(cause) => cause.clone(),
        };
        ready!(coop::poll_proceed(cx)).made_progress();
        Poll::Ready(Err(self.connection.failed(name, Failure::Refused(cause))))
    }

    #[cold]
    pub(crate) fn failed(&self, request: impl Request, outcome: Outcome) -> Error {
        self.ended(request(self.remote).0, outcome)
    }

    #[cold]
    fn ended(&self, name: &str, outcome: Outcome) -> Error {
        let failure = match self.path {
            Path::Messages => Failure::RelayEnded(outcome),
            _ => Failure::Ended(outcome),
        };
        self.connection.failed(name, failure)
    }

    async fn apply(&self, name: &'static str, change: impl Fn(u64) -> u64) -> Result<u64> {
        let (Ok(prior) | Err(prior)) = self.update(name, |old| Some(change(old))).await?;
        Ok(prior)
    }

    pub(crate) async fn update(
        &self,
        name: &'static str,
        mut closure: impl FnMut(u64) -> Option<u64>,
    ) -> Result<Result<u64, u64>> {
        let queue = match self.path {
            Path::Card => &self.connection.0.link.queue,
            _ => poll_fn(|cx| self.poll_queue(name, cx)).await?,
        };
        let mut update = Update::new(queue, self.remote, self.connection.0.seed);
        let updated = poll_fn(|cx| update.poll(&mut closure, cx)).await;
        updated.map_err(|outcome| self.ended(name, outcome))
    }
}

/// One atomic. It is written by hand, since each layer of `async fn` costs tens of instructions.
struct AtomicFuture<'a, F> {
    word: &'a RemoteAtomicU64,
    atomic: Atomic<'a>,
    /// It has let an update of its word go first, which it does only once.
    has_waited: bool,
    request: F,
}

impl<F: Request> Future for AtomicFuture<'_, F> {
    type Output = Result<u64>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<u64>> {
        let this = self.get_mut();
        let word = this.word;
        let (name, _) = (this.request)(word.remote);
        let polled = if this.atomic.is_submitted() {
            this.atomic.poll_result(cx)
        } else {
            if !matches!(word.path, Path::Card) {
                this.atomic.redirect(ready!(word.poll_queue(name, cx))?);
            }
            let (queue, opcode) = (this.atomic.queue(), || word.opcode(this.request));
            if queue.has_closed_gates()
                && matches!(opcode(), Opcode::FetchAdd { addend: 1.., .. })
                && !mem::replace(&mut this.has_waited, true)
                && queue.waits_at_gate(word.remote, cx.waker())
            {
                return Poll::Pending;
            }
            this.atomic.poll_submit(opcode, word.is_urgent, cx)
        };
        polled.map_err(|outcome| word.ended(name, outcome))
    }
}

/// A compare-and-swap's prior value, as `std` gives it.
#[inline]
pub(crate) fn exchanged(prior: u64, expected: u64) -> Result<u64, u64> {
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
