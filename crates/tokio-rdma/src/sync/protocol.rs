//! The lock's decisions, without I/O. `docs/objects.md` argues why they are safe.
//!
//! A lock is two words. *Tickets* is a line that clients cut pieces from with fetch-and-add: a
//! ticket starts where the last one ended, and is as long as its lease. *Turn* holds the start of
//! the ticket that is being served, and a beat that its holder counts up. So the distance from the
//! turn to a ticket is the sum of the leases ahead of it, whatever lengths others have chosen, and a
//! turn that stands still for that long has nobody alive behind it.

#[cfg(test)]
mod tests;

use std::time::Duration;

use tokio::time::Instant;

use crate::base::error::{Error, ErrorKind, Result};

/// Tickets are fencing tokens, and so must never wrap. None is valid from here on.
pub(crate) const TOKEN_LIMIT: u64 = 1 << 63;

/// The lease that one step along the line of tickets stands for, which is also the shortest.
const UNIT: Duration = Duration::from_millis(100);
const LONGEST_LEASE: Duration = Duration::from_secs(3600);

const BEAT_BITS: u32 = 20;
const BEAT_MASK: u64 = (1 << BEAT_BITS) - 1;
/// The turn holds only the low bits of a ticket, so they wrap. Two compare rightly within this distance.
const HORIZON: u64 = 1 << (63 - BEAT_BITS);
/// Less than it takes tickets to travel the horizon, at 2 million of the longest leases a second.
pub(super) const TICKET_MEMORY: Duration = Duration::from_secs(60);
/// Less than it takes the beat to wrap, with the shortest lease.
const BEAT_MEMORY: Duration = Duration::from_secs(8 * 3600);

/// How often a waiter looks at one holder's turn before it has to pause between looks.
const PROMPT_LOOKS: u32 = 64;
/// The step of Tokio's timer.
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
/// Well under any lease, so that a waiter which is alive never looks dead.
const LONGEST_PAUSE: Duration = Duration::from_millis(16);

/// The tickets and the turn of a lock that nobody holds.
pub(crate) fn free_lock(first_token: u64) -> [u64; 2] {
    [first_token, Turn::of(first_token).0]
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Lease(Duration);

impl Lease {
    pub(super) const DEFAULT: Self = Self(Duration::from_secs(10));

    pub(super) fn new(length: Duration) -> Result<Self> {
        if (UNIT..=LONGEST_LEASE).contains(&length) {
            return Ok(Self(length));
        }
        let message = format!("the lease is {length:?}, and must be from 100 ms to 1 hour");
        Err(Error::new(ErrorKind::InvalidInput, message))
    }

    pub(super) fn length(self) -> Duration {
        self.0
    }

    /// The length of its ticket.
    pub(super) fn units(self) -> u64 {
        self.0.as_nanos().div_ceil(UNIT.as_nanos()) as u64
    }

    pub(super) fn renewal_interval(self) -> Duration {
        self.0 / 3
    }

    /// Whether enough is left of a lease that began `age` ago to hand it to the caller.
    pub(super) fn is_fresh(self, age: Duration) -> bool {
        age <= self.0 / 2
    }
}

/// A value of the turn word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Turn(pub(super) u64);

impl Turn {
    /// The turn of `ticket` before its first beat.
    pub(super) fn of(ticket: u64) -> Self {
        Self(ticket << BEAT_BITS)
    }

    pub(super) fn next_beat(self) -> Self {
        Self((self.0 & !BEAT_MASK) | (self.0.wrapping_add(1) & BEAT_MASK))
    }

    pub(super) fn serves(self, ticket: u64) -> bool {
        self.distance_to(ticket) == Some(0)
    }

    /// The units of lease ahead of `ticket`, or `None` if the turn has passed it.
    fn distance_to(self, ticket: u64) -> Option<u64> {
        let distance = Self::of(ticket).0.wrapping_sub(self.0 & !BEAT_MASK) >> BEAT_BITS;
        (distance < HORIZON).then_some(distance)
    }
}

/// Whether `ticket` can still be compared with the turn, now that `next` is the next to be taken.
pub(super) fn is_within_horizon(ticket: u64, next: u64) -> bool {
    next.wrapping_sub(ticket) < HORIZON
}

/// How long the turn has been seen to stand still, ahead of a ticket.
#[derive(Clone, Copy, Debug)]
pub(super) struct Vigil {
    turn: Turn,
    /// All tickets before this one had been taken when the vigil began.
    ticket: u64,
    since: Instant,
    last_look: Instant,
}

impl Vigil {
    /// Notes that `turn` was seen, by `now`, ahead of `ticket`.
    pub(super) fn keep(earlier: Option<Self>, turn: Turn, ticket: u64, now: Instant) -> Self {
        let goes_on = |vigil: &Self| vigil.turn == turn && now - vigil.last_look < BEAT_MEMORY;
        let (ticket, since) = earlier
            .filter(goes_on)
            .map_or((ticket, now), |vigil| (vigil.ticket, vigil.since));
        Self {
            turn,
            ticket,
            since,
            last_look: now,
        }
    }

    /// The ticket that the turn may be moved on to, once all leases ahead of it have run out.
    ///
    /// A sixteenth more allows for clocks that run at different rates.
    pub(super) fn expired(&self) -> Option<u64> {
        let units = self.turn.distance_to(self.ticket)?;
        let leases = u128::from(units) * UNIT.as_nanos();
        let stood_still = (self.last_look - self.since).as_nanos();
        (stood_still >= leases + leases / 16).then_some(self.ticket)
    }
}

/// What a waiter does next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// Swaps the turn from `from` to `to`, after a pause. Success is the grant, and failure a look.
    Claim {
        pause: Duration,
        from: Turn,
        to: Turn,
    },
    /// The others took it for dead, so it needs a new ticket.
    PassedOver,
}

/// A ticket that waits for its turn.
#[derive(Debug)]
pub(super) struct Waiter {
    ticket: u64,
    lease: Lease,
    vigil: Option<Vigil>,
    /// The distance at its first look, and the time.
    arrival: Option<(u64, Instant)>,
    /// The latest distance, when it was first seen, and how often.
    stall: Option<(u64, Instant, u32)>,
}

impl Waiter {
    pub(super) fn new(ticket: u64, lease: Lease) -> Self {
        Self {
            ticket,
            lease,
            vigil: None,
            arrival: None,
            stall: None,
        }
    }

    /// Decides on the strength of `turn`, which an operation that completed by `now` has found.
    pub(super) fn step(&mut self, turn: Turn, now: Instant) -> Step {
        let Some(distance) = turn.distance_to(self.ticket) else {
            return Step::PassedOver;
        };
        let vigil = Vigil::keep(self.vigil, turn, self.ticket, now);
        self.vigil = Some(vigil);
        let mine = Turn::of(self.ticket);
        let (pause, from, to) = match (distance, vigil.expired()) {
            (0, _) => (Duration::ZERO, turn, turn.next_beat()),
            (_, Some(_)) => (Duration::ZERO, turn, mine.next_beat()),
            (_, None) => (self.pause(distance, now), mine, mine.next_beat()),
        };
        Step::Claim { pause, from, to }
    }

    /// Half of the time that those between the holder and this ticket are likely to take, or a
    /// quarter of what the holder has taken so far. Only the head of a moving queue looks promptly.
    fn pause(&mut self, distance: u64, now: Instant) -> Duration {
        let (first_distance, arrived) = *self.arrival.get_or_insert((distance, now));
        let (stalled_since, looks) = match self.stall {
            Some((known, since, looks)) if known == distance => (since, looks.saturating_add(1)),
            _ => (now, 0),
        };
        self.stall = Some((distance, stalled_since, looks));

        // Taking the others' leases to be like its own.
        let places = |units: u64| u32::try_from(units / self.lease.units()).unwrap_or(u32::MAX);
        let served = places(first_distance.saturating_sub(distance));
        let pace = (now - arrived) / served.saturating_add(1);
        let likely = pace.saturating_mul(places(distance).saturating_sub(1));
        let pause = (likely / 2).max((now - stalled_since) / 4);
        match pause < SHORTEST_PAUSE && looks < PROMPT_LOOKS {
            true => Duration::ZERO,
            false => pause.clamp(SHORTEST_PAUSE, LONGEST_PAUSE),
        }
    }
}

/// What `try_lock` makes of the two words, which it reads in either order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Prospect {
    Free,
    Taken,
    /// All who were ahead of this ticket are dead.
    DeadUpTo(u64),
}

impl Prospect {
    /// `vigil` is what earlier calls have seen.
    pub(super) fn of(
        next_ticket: u64,
        turn: Turn,
        vigil: &mut Option<Vigil>,
        now: Instant,
    ) -> Self {
        let distance = turn.distance_to(next_ticket);
        // A lease can begin at any time while the lock is free, so that time does not count.
        *vigil = (distance > Some(0)).then(|| Vigil::keep(*vigil, turn, next_ticket, now));
        match (distance, vigil.and_then(|vigil| vigil.expired())) {
            (Some(0), _) => Self::Free,
            (_, Some(ticket)) => Self::DeadUpTo(ticket),
            (_, None) => Self::Taken,
        }
    }
}
