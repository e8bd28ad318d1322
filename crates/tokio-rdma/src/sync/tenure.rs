//! One ticket's life on the wire: queueing, renewal and release.
//!
//! It runs in a task of its own, so a caller that goes away leaves no ticket unattended.

use std::pin::pin;

use futures::future::{Either, join, select};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::guard::Standing;
use super::protocol::{
    Lease, Prospect, Step, TICKET_MEMORY, TOKEN_LIMIT, Turn, Vigil, Waiter, is_within_horizon,
};
use crate::base::error::{Error, ErrorKind, Outcome, Result};
use crate::base::mutex::Mutex;
use crate::names::Counter;

/// How many grants one call may lose to slow round trips.
const LATE_GRANTS: u32 = 3;

/// The two words of a lock.
#[derive(Debug)]
pub(super) struct Words {
    pub(super) tickets: Counter,
    pub(super) turn: Counter,
    /// What `try_lock` has seen.
    pub(super) vigil: Mutex<Option<Vigil>>,
}

/// A ticket whose turn has come.
#[derive(Debug)]
pub(super) struct Tenure<'a> {
    words: &'a Words,
    lease: Lease,
    pub(super) ticket: u64,
    turn: Turn,
    /// From before the operation that began the lease, or last renewed it.
    since: Instant,
}

impl Words {
    /// Queues until the lock is granted. It gives up only where that leaves no ticket behind.
    pub(super) async fn acquire(
        &self,
        lease: Lease,
        is_wanted: impl Fn() -> bool,
    ) -> Result<Option<Tenure<'_>>> {
        let mut late_grants = 0;
        while is_wanted() {
            let since = Instant::now();
            let (ticket, turn) =
                join(self.tickets.fetch_add(lease.units()), self.turn.load()).await;
            let ticket = self.check_ticket(ticket?)?;
            let turn = match turn {
                Ok(turn) => Turn(turn),
                Err(error) => self.look_again(error).await?,
            };
            let tenure = Tenure {
                words: self,
                lease,
                ticket,
                turn,
                since,
            };
            if let Some(tenure) = tenure.wait(&mut late_grants).await? {
                return Ok(Some(tenure));
            }
        }
        Ok(None)
    }

    /// Takes a ticket only if its turn has come already.
    pub(super) async fn try_acquire(&self, lease: Lease) -> Result<Option<Tenure<'_>>> {
        let (ticket, turn) = join(self.tickets.load(), self.turn.load()).await;
        let (ticket, mut turn) = (self.check_ticket(ticket?)?, Turn(turn?));
        let prospect = Prospect::of(ticket, turn, &mut self.vigil.lock(), Instant::now());
        if let Prospect::DeadUpTo(survivor) = prospect
            && self.swap_turn(turn, Turn::of(survivor)).await?.is_ok()
        {
            turn = Turn::of(survivor);
        }
        let (since, end) = (Instant::now(), ticket + lease.units());
        if !turn.serves(ticket) || self.tickets.compare_exchange(ticket, end).await?.is_err() {
            return Ok(None);
        }
        let tenure = Tenure {
            words: self,
            lease,
            ticket,
            turn,
            since,
        };
        tenure.wait(&mut 0).await
    }

    fn check_ticket(&self, ticket: u64) -> Result<u64> {
        if ticket < TOKEN_LIMIT {
            return Ok(ticket);
        }
        let message = format!(
            "the lock {:?} has used up its fencing tokens, which end at 2^63: publish a new one",
            self.tickets.name()
        );
        Err(Error::new(ErrorKind::ResourceExhausted, message))
    }

    async fn swap_turn(&self, from: Turn, to: Turn) -> Result<Result<(), Turn>> {
        let swapped = self.turn.compare_exchange(from.0, to.0).await?;
        Ok(swapped.map(drop).map_err(Turn))
    }

    /// The turn after a lost connection, which shows what became of the operation that failed.
    async fn look_again(&self, mut error: Error) -> Result<Turn> {
        while error.outcome() == Outcome::Unknown && self.turn.reconnects() {
            match self.turn.load().await {
                Ok(turn) => return Ok(Turn(turn)),
                Err(again) => error = again,
            }
        }
        Err(error)
    }

    /// Like `swap_turn`, but a lost connection counts as a failed swap if there is a new one.
    async fn claim(&self, from: Turn, to: Turn) -> Result<Result<(), Turn>> {
        match self.swap_turn(from, to).await {
            Err(error) => self.look_again(error).await.map(Err),
            swapped => swapped,
        }
    }
}

impl Tenure<'_> {
    pub(super) fn deadline(&self) -> Instant {
        self.since + self.lease.length()
    }

    /// Waits until the turn is this ticket's, with most of a lease to go, or has passed it over.
    async fn wait(mut self, late_grants: &mut u32) -> Result<Option<Self>> {
        let mut waiter = Waiter::new(self.ticket, self.lease);
        let mut is_granted = self.turn.serves(self.ticket);
        let mut last_look = self.since;
        loop {
            let now = Instant::now();
            let is_fresh = self.lease.is_fresh(now - self.since);
            if is_granted && is_fresh {
                return Ok(Some(self));
            }
            let step = waiter.step(self.turn, now);
            *late_grants += u32::from(!is_fresh && (is_granted || step == Step::PassedOver));
            if *late_grants > LATE_GRANTS {
                let error = self.too_slow();
                return self.release().await.and(Err(error));
            }
            let Step::Claim { pause, from, to } = step else {
                return Ok(None);
            };
            if !pause.is_zero() {
                sleep(pause).await;
            }
            if last_look.elapsed() > TICKET_MEMORY
                && !is_within_horizon(self.ticket, self.words.tickets.load().await?)
            {
                return Ok(None);
            }
            self.since = Instant::now();
            last_look = self.since;
            (is_granted, self.turn) = match self.words.claim(from, to).await? {
                Ok(()) => (true, to),
                Err(turn) => (false, turn),
            };
        }
    }

    /// Renews the lease until the guard has gone, or the lease is lost.
    pub(super) async fn hold(&mut self, standing: &Standing, guard: &mut oneshot::Receiver<()>) {
        loop {
            let due = pin!(sleep_until(self.since + self.lease.renewal_interval()));
            let interrupted = pin!(self.words.turn.interrupted());
            if let Either::Left(_) = select(&mut *guard, select(due, interrupted)).await {
                return;
            }
            let renewed = timeout_at(self.deadline(), self.renew()).await;
            match renewed {
                Ok(Ok(true)) if standing.extend(self.deadline()) => {}
                Ok(Ok(false)) => break standing.lose("another client has taken the lock over"),
                // The lease can outlast the client's patience for a new connection.
                Ok(Err(error))
                    if error.kind() == ErrorKind::TimedOut && self.words.turn.reconnects() => {}
                Ok(Err(error)) => break standing.lose(error),
                Ok(Ok(true)) | Err(_) => break standing.expire(),
            }
        }
        // Its holder may still be at work, so the others had better wait for as long as they will.
        let _ = guard.await;
    }

    /// Whether the turn was still this ticket's.
    async fn renew(&mut self) -> Result<bool> {
        while self.turn.serves(self.ticket) {
            let (since, next) = (Instant::now(), self.turn.next_beat());
            match self.words.claim(self.turn, next).await? {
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
        let next = Turn::of(self.ticket + self.lease.units());
        if self.deadline().elapsed() > TICKET_MEMORY
            && !is_within_horizon(self.ticket, self.words.tickets.load().await?)
        {
            return Ok(());
        }
        // The beat is other than it is known to be if a renewal went unanswered.
        while self.turn.serves(self.ticket) {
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
