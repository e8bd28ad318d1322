//! A caller that is alone on its thread polls for its own result, inside its future.
//!
//! A card answers in less time than Tokio needs to switch tasks twice, let alone threads. But callers
//! that poll for themselves run one after the other, so they do it only while the thread's recent
//! operations have not overlapped. They yield regularly, so that other tasks can submit and
//! reveal that the caller is not alone.

use std::cell::Cell;
use std::hint;
use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use tokio::task::{self, coop, yield_now};

use super::budget::Budget;
use super::cq::shard::Poller;
use super::lanes::{LaneCell, LaneGuard};
use super::send::SlotId;
use super::usher::{Backoff, Usher};
use super::{Deferred, Queue};
#[cfg(not(all(test, tokio_rdma_loom)))]
use crate::base::process::Uptime;

/// How long a caller polls before it leaves that to the driver: two round trips through a switch.
const PATIENCE: Duration = Duration::from_micros(10);
/// How long callers keep a thread before one yields. With [`PATIENCE`], both stay under 50 us.
const SLICE: Duration = Duration::from_micros(20);
/// The slice where there are other workers. They can take over the tasks that wait, and Tokio makes
/// a system call to rouse one of them at each yield.
const PARALLEL_SLICE: Duration = Duration::from_micros(38);
/// How many polls come between two looks at the clock.
const POLLS: u32 = if cfg!(tokio_rdma_loom) { 1 } else { 32 };
/// How many operations in a row must have been alone before callers poll for themselves again.
const LONE_STREAK: u8 = 4;

/// What the queues remember of a thread.
pub(super) struct Thread {
    /// How many operations it has submitted, to any queue.
    submitted: Cell<u32>,
    /// How many more operations have to be alone.
    pub(super) streak_to_go: Cell<u8>,
    /// When a caller last came back from a yield.
    slice_began: Cell<Option<Uptime>>,
    /// When one last went to the usher.
    ushered_at: Cell<Option<Uptime>>,
    usher_backoff: Cell<Backoff>,
    pub(super) number: Cell<Option<usize>>,
}

impl Thread {
    pub(super) const fn new() -> Self {
        Self {
            submitted: Cell::new(0),
            streak_to_go: Cell::new(0),
            slice_began: Cell::new(None),
            ushered_at: Cell::new(None),
            usher_backoff: Cell::new(Backoff::NONE),
            number: Cell::new(None),
        }
    }

    /// Whether its usher will have the task of `waker` run again. A refusal counts as a slow yield.
    fn goes_to_usher(&self, queue: &Queue, waker: &Waker) -> bool {
        let backoff = self.usher_backoff.get();
        let Some(usher) = backoff.is_over().then(|| queue.usher()).flatten() else {
            return false;
        };
        let is_taken = usher.requeue(waker);
        if !is_taken {
            self.usher_backoff
                .set(backoff.after_ushered_yield(Duration::MAX));
        }
        is_taken
    }
}

#[cfg(not(all(test, tokio_rdma_loom)))]
thread_local!(static THREAD: Thread = const { Thread::new() });
#[cfg(all(test, tokio_rdma_loom))]
use super::model::{THREAD, Uptime};

/// A number that tells this thread from others, and picks its lanes.
#[inline(always)]
pub(super) fn thread_number() -> usize {
    #[cold]
    fn assign() -> usize {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        let number = NEXT.fetch_add(1, Ordering::Relaxed);
        THREAD.with(|thread| thread.number.set(Some(number)));
        number
    }
    THREAD
        .with(|thread| thread.number.get())
        .unwrap_or_else(assign)
}

/// How one call waits for its results.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Caller {
    /// Its place among the operations of the thread that submitted it.
    serial: u32,
    pub(super) polls_for_itself: bool,
    /// It keeps the CPU busy between its waits, and so has no time to spare for the usher.
    is_pipeline: bool,
    yielded: Option<Yield>,
    budget: Budget,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Yield {
    Plain,
    Ushered,
}

impl Caller {
    /// Counts a call. It polls for itself if it `may_poll` and [is alone](Self::is_alone).
    #[inline(always)]
    pub(super) fn begin(may_poll: bool) -> Self {
        let serial = THREAD.with(|thread| {
            thread.submitted.update(|count| count.wrapping_add(1));
            thread.submitted.get()
        });
        Self {
            serial,
            polls_for_itself: may_poll && Self::is_alone(),
            ..Self::default()
        }
    }

    /// Whether the thread's recent operations have not overlapped.
    #[inline(always)]
    pub(super) fn is_alone() -> bool {
        THREAD.with(|thread| thread.streak_to_go.get() == 0)
    }

    /// For a task that yields between its operations anyway.
    pub(super) fn without_yields(self) -> Self {
        Self {
            yielded: Some(Yield::Plain),
            ..self
        }
    }

    /// For a pipeline, which never goes to the usher.
    pub(super) fn of_pipeline(self) -> Self {
        Self {
            is_pipeline: true,
            ..self
        }
    }

    /// Notes whether the thread has submitted anything else while this call was under way.
    #[inline(always)]
    pub(super) fn end(&self) {
        // Unlike `with`, this is always inlined.
        let _ = THREAD.try_with(|thread| {
            thread
                .streak_to_go
                .set(match thread.submitted.get() == self.serial {
                    true => thread.streak_to_go.get().saturating_sub(1),
                    false => LONE_STREAK,
                });
        });
    }

    /// Gives the time, unless it yields first: through the usher, or once callers have had the thread
    /// for a slice.
    fn poll_slice(&mut self, queue: &Queue, cx: &mut Context<'_>) -> Poll<Uptime> {
        let now = Uptime::now();
        let slice = match queue.shard.is_parallel() {
            true => PARALLEL_SLICE,
            false => SLICE,
        };
        THREAD.with(|thread| {
            let since = |time: &Cell<Option<_>>| time.get().map_or(Duration::MAX, |it| now - it);
            let backoff = thread.usher_backoff.get();
            if let Some(yielded) = self.yielded.take() {
                self.polls_for_itself = thread.submitted.get() == self.serial;
                thread.slice_began.set(Some(now));
                thread.usher_backoff.set(match yielded {
                    Yield::Plain => backoff.after_plain_yield(),
                    Yield::Ushered => backoff.after_ushered_yield(since(&thread.ushered_at)),
                });
            } else if !self.is_pipeline && thread.goes_to_usher(queue, cx.waker()) {
                self.yielded = Some(Yield::Ushered);
                thread.ushered_at.set(Some(now));
                return Poll::Pending;
            } else if since(&thread.slice_began) > slice {
                self.yielded = Some(Yield::Plain);
                if backoff.has_found_neighbour()
                    && queue.usher().is_some_and(|it| it.send_away(cx.waker()))
                {
                    return Poll::Pending;
                }
                // Its first poll has Tokio wake this task once the others have had their turn.
                return pin!(yield_now()).poll(cx).map(|()| now);
            }
            // A combinator can poll again without yielding, and then only Tokio's budget ends a slice.
            coop::poll_proceed(cx).map(|budget| {
                budget.made_progress();
                now
            })
        })
    }
}

impl Queue {
    /// Waits until the operation in `slot` has ended, and gives its lane.
    pub(super) fn poll_finished<'a>(
        &self,
        cell: &'a LaneCell,
        slot: SlotId,
        caller: &mut Caller,
        cx: &mut Context<'_>,
    ) -> Poll<LaneGuard<'a>> {
        if caller.polls_for_itself {
            // The request has been posted, so a yield costs nothing while it is on its way.
            let began = ready!(caller.poll_slice(self, cx));
            if caller.polls_for_itself
                && let Some(lane) = self.self_poll(cell, slot, began)
            {
                return Poll::Ready(lane);
            }
            caller.polls_for_itself = false;
        }
        let mut lane = cell.lock();
        if lane.lane.is_finished(slot) {
            if !(self.lanes.need_budget && caller.budget.demands_yield()) {
                return Poll::Ready(lane);
            }
            drop(lane);
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        let stale_waker = lane.lane.set_waker(slot, cx.waker());
        self.schedule(&mut lane);
        drop(lane);
        drop(stale_waker);
        Poll::Pending
    }

    /// The usher of this thread, if it is of any use now.
    fn usher(&self) -> Option<&Usher> {
        // Outside a task, as in `block_on`, Tokio's own yield rouses nobody.
        let worker = self
            .worker_of_thread()
            .filter(|_| task::try_id().is_some())?;
        self.shard
            .usher(worker)
            .filter(|usher| !usher.fears_theft())
    }

    fn self_poll<'a>(
        &self,
        cell: &'a LaneCell,
        slot: SlotId,
        began: Uptime,
    ) -> Option<LaneGuard<'a>> {
        self.shard.count_self_poll();
        let lane = cell.lock();
        if lane.lane.is_finished(slot) {
            return Some(lane);
        }
        let (poller, mut deferred) = (Poller::For(lane.lane.id().worker()), Deferred::default());
        drop(lane);
        loop {
            let polled = self.shard.try_poll_repeatedly(POLLS, poller, &mut deferred);
            deferred.run();
            // Another thread can have polled the completion, so this looks in any case.
            let lane = cell.lock();
            if lane.lane.is_finished(slot) {
                return Some(lane);
            }
            drop(lane);
            if polled.was_contended {
                hint::spin_loop();
            }
            if Uptime::now() - began > PATIENCE {
                THREAD.with(|thread| thread.streak_to_go.set(LONE_STREAK));
                return None;
            }
        }
    }
}
