//! The operations of one ticket: waiting, renewal and release. They run in the task of the
//! [local queue](super::queue), and so on the handle's own runtime.

use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, Either, join, select};
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::guard::LeaseState;
use super::protocol::{
    Availability, Lease, StallTimer, TICKET_MEMORY, TOKEN_LIMIT, Turn, is_within_horizon,
};
use super::waiter::{NextSwap, NoticeState, Pauses, Waiter};
use crate::base::error::{Error, ErrorKind, Outcome, Result};
use crate::names::binding::{Binding, Urgency};
use crate::names::handle::Handle;
use crate::names::{Client, CloseDelay, Counter, WordAddress};

/// How many grants one call may lose to slow round trips.
const LATE_GRANTS: u32 = 3;
/// The pause after a renewal that failed for want of a connection.
const RENEWAL_RETRY: Duration = Duration::from_millis(20);

/// The two words of a lock.
pub(super) struct LockWords {
    tickets: Counter,
    turn: Counter,
}

/// A ticket that has been taken.
pub(super) struct Ticket<'a> {
    words: &'a LockWords,
    lease: Lease,
    pub(super) number: u64,
    /// The latest value of the turn that it knows.
    turn: Turn,
    /// From before the operation that began the lease, or last renewed it.
    since: Instant,
    /// Held whenever closing the connection would leave the others waiting for this ticket's lease,
    /// except while a guard has the lock.
    close_delay: Option<CloseDelay>,
}

impl LockWords {
    pub(super) fn new(handle: &Arc<Handle>) -> Result<Self> {
        // A renewal must not wait behind the holder's own transfers.
        let word = |part| {
            Counter::new(
                handle,
                WordAddress {
                    part,
                    offset: 0,
                    is_urgent: true,
                },
            )
        };
        Ok(Self {
            tickets: word(0)?,
            turn: word(1)?,
        })
    }

    pub(super) fn handle(&self) -> &Arc<Handle> {
        self.turn.handle()
    }

    fn delay_close(&self) -> Option<CloseDelay> {
        self.handle().client().map(Client::delay_close)
    }

    /// Queues until the lock is granted. If it is no longer wanted, this takes no further ticket,
    /// but still waits for the turn of the one that it has.
    pub(super) async fn acquire(
        &self,
        lease: Lease,
        is_wanted: impl Fn() -> bool,
    ) -> Result<Option<Ticket<'_>>> {
        let mut late_grants = 0;
        while is_wanted() {
            let (since, close_delay) = (Instant::now(), self.delay_close());
            let (number, turn) =
                join(self.tickets.fetch_add(lease.units()), self.turn.load()).await;
            let number = self.check_ticket(number?)?;
            let turn = match turn {
                Ok(turn) => Turn(turn),
                Err(error) => self.look_again(error).await?,
            };
            let ticket = Ticket {
                words: self,
                lease,
                number,
                turn,
                since,
                close_delay,
            };
            if let Some(ticket) = ticket.wait(&mut late_grants).await? {
                return Ok(Some(ticket));
            }
        }
        Ok(None)
    }

    /// Takes a ticket only if its turn has come already. `stall` is what earlier tries have seen.
    pub(super) async fn try_acquire(
        &self,
        lease: Lease,
        stall: &mut Option<StallTimer>,
    ) -> Result<Option<Ticket<'_>>> {
        let close_delay = self.delay_close();
        let (number, turn) = join(self.tickets.load(), self.turn.load()).await;
        let (number, mut turn) = (self.check_ticket(number?)?, Turn(turn?));
        let availability = Availability::of(number, turn, stall, Instant::now());
        if let Availability::DeadUpTo(survivor) = availability
            && self.swap_turn(turn, Turn::of(survivor)).await?.is_ok()
        {
            turn = Turn::of(survivor);
        }
        let (since, end) = (Instant::now(), number + lease.units());
        if !turn.serves(number) || self.tickets.compare_exchange(number, end).await?.is_err() {
            return Ok(None);
        }
        let ticket = Ticket {
            words: self,
            lease,
            number,
            turn,
            since,
            close_delay,
        };
        ticket.wait(&mut 0).await
    }

    fn check_ticket(&self, ticket: u64) -> Result<u64> {
        if ticket < TOKEN_LIMIT {
            return Ok(ticket);
        }
        let message = format!(
            "the lock {:?} has used up its fencing tokens, which end at 2^63: publish a new one",
            self.tickets.name()
        );
        Err(Error::new(ErrorKind::ResourceExhausted, message).into_final())
    }

    /// A compare-and-swap of the turn. One that does not match gives the value that it found.
    async fn swap_turn(&self, from: Turn, to: Turn) -> Result<Result<(), Turn>> {
        let swapped = self.turn.compare_exchange(from.0, to.0).await?;
        Ok(swapped.map(drop).map_err(Turn))
    }

    /// The turn after a lost connection, which shows what became of the operation that failed.
    async fn look_again(&self, mut error: Error) -> Result<Turn> {
        while error.outcome() == Outcome::Unknown && self.handle().reconnects() {
            match self.turn.load().await {
                Ok(turn) => return Ok(Turn(turn)),
                Err(again) => error = again,
            }
        }
        Err(error)
    }

    /// Like `swap_turn`, but a lost connection counts as a mismatch if there is a new one.
    async fn swap_or_look(&self, from: Turn, to: Turn) -> Result<Result<(), Turn>> {
        match self.swap_turn(from, to).await {
            Err(error) => self.look_again(error).await.map(Err),
            swapped => swapped,
        }
    }
}

impl Ticket<'_> {
    fn deadline(&self) -> Instant {
        self.since + self.lease.length()
    }

    /// Waits until the turn is this ticket's, with most of a lease to go, or has passed it over.
    async fn wait(mut self, late_grants: &mut u32) -> Result<Option<Self>> {
        let mut waiter = Waiter::new(self.number, self.lease);
        let mut subscription = None;
        let mut is_granted = self.turn.serves(self.number);
        loop {
            let now = Instant::now();
            let is_fresh = self.lease.is_fresh(now - self.since);
            if is_granted && is_fresh {
                return Ok(Some(self));
            }
            let next = waiter.next_swap(self.turn, now);
            *late_grants += u32::from(!is_fresh && (is_granted || next.is_none()));
            if *late_grants > LATE_GRANTS {
                let error = self.too_slow();
                return self.release().await.and(Err(error));
            }
            let Some(NextSwap { pauses, from, to }) = next else {
                return Ok(None);
            };
            if let Some(pauses) = pauses
                && self.pause(pauses, now, &mut subscription).await?
            {
                waiter.notified(Instant::now());
            }
            if self.since.elapsed() > TICKET_MEMORY && !self.is_within_horizon().await? {
                return Ok(None);
            }
            self.since = Instant::now();
            (is_granted, self.turn) = match self.words.swap_or_look(from, to).await? {
                Ok(()) => (true, to),
                Err(turn) => (false, turn),
            };
        }
    }

    /// Waits until it is time for the next look, and says whether a notice has ended the wait.
    ///
    /// This is where the owner is told of the ticket. That allows it to pass the ticket over, which
    /// is safe because a ticket that has to pause can only be granted by a swap of the turn.
    async fn pause(
        &mut self,
        pauses: Pauses,
        last_look: Instant,
        subscription: &mut Option<Subscription>,
    ) -> Result<bool> {
        let binding = self.words.handle().bound()?;
        subscription.take_if(|old| !Arc::ptr_eq(&old.binding, &binding));
        let subscription = subscription.get_or_insert_with(|| Subscription::new(binding, self));
        let is_notified = loop {
            let pause = pauses.given(subscription.state);
            if pause.is_zero() {
                return Ok(false);
            }
            if subscription.state != NoticeState::Requested {
                self.close_delay = None;
            }
            match timeout_at(last_look + pause, subscription.next_event()).await {
                Ok(WaitEvent::Answered) => {}
                Ok(WaitEvent::Notified) => break true,
                Ok(WaitEvent::Interrupted) | Err(_) => break false,
            }
        };
        self.close_delay = self.words.delay_close();
        Ok(is_notified)
    }

    async fn is_within_horizon(&self) -> Result<bool> {
        let next = self.words.tickets.load().await?;
        Ok(is_within_horizon(self.number, next))
    }

    /// Waits until the owner vouches for the token of this grant. If it does not, the turn is passed on.
    pub(super) async fn vouched(self) -> Result<Self> {
        let handle = self.words.handle();
        if !handle.is_stored() {
            return Ok(self);
        }
        let vouched = async {
            let binding = handle.connected_binding().await?;
            (handle.vouch(&binding, self.number + 1, handle.patience())).await
        };
        match vouched.await {
            Ok(()) => Ok(self),
            Err(error) => {
                let _ = self.release().await;
                Err(error)
            }
        }
    }

    /// The lease that has just been granted, for the caller to accept.
    pub(super) fn offer(&mut self) -> Arc<LeaseState> {
        let handle = Arc::clone(self.words.handle());
        Arc::new(LeaseState::new(
            handle,
            self.deadline(),
            self.close_delay.take(),
        ))
    }

    /// Renews the lease until the lock is to be released. That is when the caller or its guard has
    /// gone, or when the caller has not accepted it in time.
    pub(super) async fn hold(&mut self, lease: &LeaseState, gone: &mut oneshot::Receiver<()>) {
        let (handle, interval) = (self.words.handle(), self.lease.renewal_interval());
        let offer_ends = Instant::now() + interval;
        let mut is_gone;
        loop {
            let due = pin!(sleep_until(self.since + interval));
            let interrupted = pin!(async {
                if let Ok(binding) = handle.bound() {
                    binding.interrupted().await;
                }
            });
            is_gone = matches!(
                select(&mut *gone, select(due, interrupted)).await,
                Either::Left(_)
            );
            if is_gone || (Instant::now() >= offer_ends && lease.withdraw_offer()) {
                break;
            }
            // A beat after the lease has run out would only make the others wait for another.
            if lease.deadline().is_err() {
                break;
            }
            match timeout_at(self.deadline(), self.renew()).await {
                Ok(Ok(true)) if lease.extend(self.deadline()) => {}
                Ok(Ok(false)) => break lease.lose("another client has taken the lock over"),
                // The lease can outlast the wait for a new connection.
                Ok(Err(_)) if handle.reconnects() && lease.deadline().is_ok() => {
                    sleep(RENEWAL_RETRY).await;
                }
                Ok(Err(error)) => break lease.lose(error),
                Ok(Ok(true)) | Err(_) => break lease.expire(),
            }
        }
        let close_delay = self.words.delay_close();
        if !lease.withdraw_offer() && !is_gone {
            // The lease is lost, but its holder may still be at work. Releasing the lock now would
            // let the others in sooner than they would take it over.
            drop(close_delay);
            let _ = gone.await;
        } else {
            self.close_delay = close_delay;
        }
    }

    /// Counts the beat up, and says whether the turn was still this ticket's.
    async fn renew(&mut self) -> Result<bool> {
        while self.turn.serves(self.number) {
            let (since, next) = (Instant::now(), self.turn.next_beat());
            match self.words.swap_or_look(self.turn, next).await? {
                Ok(()) => {
                    (self.since, self.turn) = (since, next);
                    return Ok(true);
                }
                Err(turn) => self.turn = turn,
            }
        }
        Ok(false)
    }

    /// Passes the turn on, if it is still this ticket's.
    pub(super) async fn release(mut self) -> Result<()> {
        let next = Turn::of(self.number + self.lease.units());
        if self.deadline().elapsed() > TICKET_MEMORY && !self.is_within_horizon().await? {
            return Ok(());
        }
        // The first swap misses if a renewal whose reply was lost has changed the beat.
        while self.turn.serves(self.number) {
            match self.words.swap_turn(self.turn, next).await? {
                Ok(()) => break,
                Err(turn) => self.turn = turn,
            }
        }
        Ok(())
    }

    fn too_slow(&self) -> Error {
        let message = format!(
            "cannot take the lock {:?}: a round trip to its owner keeps taking more than half of the \
             lease of {:?}: choose a longer one with `Mutex::with_lease`",
            self.words.turn.name(),
            self.lease.length()
        );
        Error::new(ErrorKind::TimedOut, message)
    }
}

/// A waiter's request for notices, which lasts as long as one connection.
struct Subscription {
    binding: Arc<Binding>,
    ticket: u64,
    state: NoticeState,
    /// The owner's answer, until it has come.
    answer: Option<BoxFuture<'static, bool>>,
    notices: watch::Receiver<u64>,
}

enum WaitEvent {
    /// The owner has agreed or refused to send notices.
    Answered,
    Notified,
    /// The lock has been withdrawn, or the connection has ended.
    Interrupted,
}

impl Subscription {
    fn new(binding: Arc<Binding>, ticket: &Ticket<'_>) -> Self {
        let notices = binding.notices.changed.subscribe();
        // Until the owner has this, a waiter that leaves costs the others its lease.
        let answer = binding.watch(&[ticket.number, ticket.lease.units()], Urgency::Ahead);
        Self {
            binding,
            ticket: ticket.number,
            state: (answer.as_ref()).map_or(NoticeState::Unavailable, |_| NoticeState::Requested),
            answer,
            notices,
        }
    }

    async fn next_event(&mut self) -> WaitEvent {
        let answered = pin!(async {
            let Some(answer) = &mut self.answer else {
                return pending().await;
            };
            self.state = match answer.await {
                true => NoticeState::Promised,
                false => NoticeState::Unavailable,
            };
            self.answer = None;
            WaitEvent::Answered
        });
        let notified = pin!(async {
            // A notice for an earlier ticket can come late.
            while self.notices.changed().await.is_ok() && *self.notices.borrow() != self.ticket {}
            WaitEvent::Notified
        });
        let interrupted = pin!(self.binding.interrupted().map(|()| WaitEvent::Interrupted));
        let woken = select(notified, interrupted).map(|first| first.factor_first().0);
        select(answered, woken).await.factor_first().0
    }
}
