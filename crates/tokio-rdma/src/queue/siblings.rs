//! Further queue pairs for the workers that fight over a connection's own.
//!
//! When two workers post in turn, all the memory of a queue pair and of its completion queue passes
//! between their processors, which takes as long as a card's round trip. So a connection that can
//! have *siblings* notes which workers keep taking the queue pair over. Each is given a queue pair
//! and a completion queue of its own, which take its single atomics. All else stays on the *first*.
//!
//! A caller cannot tell them from one queue pair. They close together and fail together, and an
//! operation that is dropped after its post stays ahead of later ones: until it has ended, new
//! atomics take the first queue pair, which waits for it if it is a sibling's.

use std::mem;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use super::Queue;
use super::lanes::LaneState;
use super::pair::{Phase, State};
use crate::base::error::{Error, ErrorKind};

/// The most siblings of one connection. Further workers share them.
pub(crate) const MOST_SIBLINGS: usize = 16;
/// A worker gets a sibling once it has taken the queue pair over this often within [`WINDOW`].
const TAKEOVERS: u32 = 64;
const WINDOW: Duration = Duration::from_millis(20);

const UNKNOWN: u64 = u64::MAX;

/// What callers read to choose a queue pair.
#[derive(Debug, Default)]
pub(super) struct Siblings {
    /// A worker's *place* is its number modulo the length.
    queues: OnceLock<Box<[OnceLock<Arc<Queue>>; MOST_SIBLINGS]>>,
    /// How many of the queue pairs, the first included, have a dropped operation in flight.
    with_dropped: AtomicU32,
}

#[derive(Debug, Default)]
pub(super) enum Role {
    #[default]
    Only,
    First(Wishes),
    /// It lets go of the first at its teardown.
    Sibling(Arc<Queue>),
}

/// The places that want a sibling, a bit for each.
#[derive(Debug, Default)]
pub(super) struct Wishes {
    made: u16,
    heard: u16,
    listener: Option<Waker>,
}

/// How often a lane has posted single atomics right after another lane's post, and since when.
#[derive(Debug, Default)]
pub(super) struct Takeovers {
    recent: Option<(u32, Instant)>,
    /// The lane's count of single atomics at its last takeover.
    single_atomics: u64,
}

impl Takeovers {
    fn count_is_frequent(&mut self, single_atomics: u64) -> bool {
        if mem::replace(&mut self.single_atomics, single_atomics) == single_atomics {
            return false;
        }
        let (count, since) = self.recent.get_or_insert_with(|| (0, Instant::now()));
        *count += 1;
        let is_frequent = *count == TAKEOVERS && since.elapsed() < WINDOW;
        self.recent.take_if(|(count, _)| *count == TAKEOVERS);
        is_frequent
    }
}

impl Queue {
    /// The queue for a single atomic of `worker`.
    #[inline(always)]
    pub(super) fn queue_of(&self, worker: usize) -> &Self {
        let queues = self.siblings.queues.get();
        match queues.and_then(|queues| queues[worker % MOST_SIBLINGS].get()) {
            Some(sibling) if self.siblings.with_dropped.load(Relaxed) == 0 => sibling,
            _ => self,
        }
    }

    pub(crate) fn siblings(&self) -> impl Iterator<Item = &Arc<Self>> {
        let queues = self.siblings.queues.get().into_iter();
        queues.flat_map(|queues| queues.iter().filter_map(OnceLock::get))
    }

    /// Starts to note which workers want a sibling. False if none would gain from one.
    pub(crate) fn allow_siblings(&self) -> bool {
        let pays = self.lanes.callers_help && self.shard.worker_count() > 0;
        if pays {
            let state = &mut *self.lock();
            state.role = Role::First(Wishes::default());
            // Drops have not been noted until now.
            self.note_dropped_locked(state);
        }
        pays
    }

    /// Waits until a place wants a sibling. It gives each place only once.
    pub(crate) fn poll_wish(&self, cx: &mut Context<'_>) -> Poll<usize> {
        let Role::First(wishes) = &mut self.lock().role else {
            return Poll::Pending;
        };
        let unheard = wishes.made & !wishes.heard;
        if unheard == 0 {
            wishes.listener = Some(cx.waker().clone());
            return Poll::Pending;
        }
        let place = unheard.trailing_zeros() as usize;
        wishes.heard |= 1 << place;
        Poll::Ready(place)
    }

    /// Sends the single atomics of `place` to `sibling` from now on, unless either has begun to end.
    pub(crate) fn add_sibling(self: &Arc<Self>, place: usize, sibling: &Arc<Self>) {
        let mut state = sibling.lock();
        let role = Role::Sibling(Arc::clone(self));
        if state.pair.is_none() {
            let cause = state.cause();
            drop(state);
            return role.end(cause);
        }
        state.role = role;
        // Under this lock, so that whoever stops the first afterwards finds the sibling.
        let first = self.lock();
        if first.phase == Phase::Open {
            let queues = self.siblings.queues.get_or_init(Box::default);
            queues[place].get_or_init(|| Arc::clone(sibling));
        }
    }

    /// `lane` posts right after another lane has.
    #[inline(never)]
    pub(super) fn note_takeover(state: &mut State, lane: &mut LaneState) {
        if let (Role::First(wishes), Some(worker)) = (&mut state.role, lane.lane.id().worker())
            && lane.takeovers.count_is_frequent(lane.single_atomics)
        {
            wishes.made |= 1 << (worker % MOST_SIBLINGS);
            // This wakes a task of the library's, which is safe under the lock.
            wishes.listener.take().into_iter().for_each(Waker::wake);
        }
    }

    /// Keeps what is in flight now ahead of the connection's later operations.
    #[cold]
    pub(super) fn note_dropped(&self) {
        if self.shard.worker_count() > 0 {
            self.note_dropped_locked(&mut self.lock());
        }
    }

    fn note_dropped_locked(&self, state: &mut State) {
        if matches!(state.role, Role::Only) {
            return;
        }
        let until = self.end_of_dropped(state);
        if until == state.send.in_flight().head() || state.dropped_until.replace(until).is_some() {
            return;
        }
        let mut first = self;
        if let Role::Sibling(of) = &state.role {
            first = of;
            first.lock().send.hold_fetches();
        }
        first.siblings.with_dropped.fetch_add(1, Relaxed);
    }

    /// The sequence number before which all that has been dropped lies. It is [`UNKNOWN`] while the
    /// rest of a batch or of a transfer waits in line.
    fn end_of_dropped(&self, state: &State) -> u64 {
        let mut end = state.send.in_flight().tail();
        for lane in self.lanes.iter() {
            let lane = &mut *lane.lock();
            // A caller that polls for itself may be parked, and its request has to end without it.
            self.schedule(lane);
            if lane.lane.starts_with_abandoned() {
                end = UNKNOWN;
            }
        }
        end
    }

    /// Undoes [`note_dropped`](Self::note_dropped), if all that it has noted has ended.
    #[cold]
    pub(super) fn pass_dropped(&self, state: &mut State) {
        if state.dropped_until == Some(UNKNOWN) {
            state.dropped_until = Some(self.end_of_dropped(state));
        }
        let head = state.send.in_flight().head();
        if state
            .dropped_until
            .take_if(|until| head >= *until)
            .is_some()
        {
            let mut first = self;
            if let Role::Sibling(of) = &state.role {
                first = of;
                first.change(|state| {
                    state.send.release_fetches();
                    first.offer_room(&mut state.send);
                });
            }
            first.siblings.with_dropped.fetch_sub(1, Relaxed);
        }
    }
}

impl Role {
    /// A sibling that has not closed in order takes all others with it. It does so before its own
    /// operations fail, whose callers ask the first for the cause, and must not read back on another.
    pub(super) fn end(self, cause: Error) {
        if let Self::Sibling(first) = self
            && !(cause.kind() == ErrorKind::Closed && cause.is_orderly_end())
        {
            first.stop(cause.clone());
            first.siblings().for_each(|other| other.stop(cause.clone()));
        }
    }
}
