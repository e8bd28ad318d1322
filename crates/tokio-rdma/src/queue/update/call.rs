//! One call of an update, from its first poll to its last.

use std::mem;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio_rdma_device::{Opcode, Remote};

use super::task::SwapTask;
use super::word::{Joiner, Next, Seat, Verdict};
use super::{Entry, Table};
use crate::base::error::Outcome;
use crate::base::polled_mutex::MutexGuard;
use crate::queue::budget::Budget;
use crate::queue::{Atomic, Deferred, Queue};

/// The prior value, as `Err` if the closure declined; or the outcome of a failure.
type Updated = Result<Result<u64, u64>, Outcome>;

/// Dropping it cancels the call.
#[derive(Debug)]
pub(crate) struct Update<'a> {
    queue: &'a Arc<Queue>,
    remote: Remote,
    /// Tells this connection's pauses from those of others.
    seed: u64,
    stage: Stage<'a>,
    applied: Applied,
    budget: Budget,
}

/// A `key` is the word's in the table, and counts among its users.
#[derive(Debug)]
enum Stage<'a> {
    Outside,
    /// It was the word's only user, and loads the word or tries a `swap` from one value to another.
    Alone {
        key: usize,
        atomic: Atomic<'a>,
        swap: Option<(u64, u64)>,
    },
    Joining {
        key: usize,
        joiner: Joiner,
    },
    Member(Seat),
}

/// The closure's latest argument and result.
#[derive(Clone, Copy, Debug, Default)]
struct Applied(Option<(u64, Option<u64>)>);

impl Applied {
    /// Runs the closure, and gives its result if that changes the value. An update that does not
    /// change a value which the word really had has taken effect right there.
    fn apply(&mut self, closure: &mut impl FnMut(u64) -> Option<u64>, input: u64) -> Option<u64> {
        let output = match self.0 {
            Some((known, output)) if known == input => output,
            _ => closure(input),
        };
        self.0 = Some((input, output));
        output.filter(|&output| output != input)
    }

    /// The value before and after it.
    #[inline]
    fn change(self) -> Option<(u64, u64)> {
        self.0
            .map(|(input, output)| (input, output.unwrap_or(input)))
    }

    #[inline]
    fn prior(self) -> Result<u64, u64> {
        let (input, output) = self
            .0
            .expect("an update ends only after its closure has run");
        output.map(|_| input).ok_or(input)
    }
}

impl<'a> Update<'a> {
    #[inline]
    pub(crate) fn new(queue: &'a Arc<Queue>, remote: Remote, seed: u64) -> Self {
        Self {
            queue,
            remote,
            seed,
            stage: Stage::Outside,
            applied: Applied::default(),
            budget: Budget::default(),
        }
    }

    /// It must not be polled again once it is ready.
    pub(crate) fn poll(
        &mut self,
        closure: &mut impl FnMut(u64) -> Option<u64>,
        cx: &mut Context<'_>,
    ) -> Poll<Updated> {
        let (queue, remote, applied) = (self.queue, self.remote, &mut self.applied);
        let input = match &mut self.stage {
            Stage::Outside if queue.lanes.need_budget && self.budget.demands_yield() => {
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            Stage::Outside => return self.poll_enter(None, closure, cx),
            Stage::Joining { .. } => ready!(self.poll_join(queue.updates.lock(), cx)),
            Stage::Member(seat) => match ready!(poll_verdict(queue, remote, seat, cx)) {
                Verdict::Ended(result) => return Poll::Ready(result.map(|()| applied.prior())),
                Verdict::Restart { value, was_seen } => {
                    // If the closure leaves a value that was just seen unchanged, the update is done,
                    // and need not wait for a swap.
                    let was_idle = applied.change().is_some_and(|(old, new)| old == new);
                    if was_idle && was_seen && applied.apply(closure, value).is_none() {
                        return Poll::Ready(Ok(applied.prior()));
                    }
                    return self.poll_enter(Some(value), closure, cx);
                }
            },
            Stage::Alone { key, atomic, swap } => loop {
                let Some((expected, new)) = *swap else {
                    let loaded = ready!(atomic.poll(Opcode::FetchAdd { remote, addend: 0 }, cx));
                    // Whatever became of the load, the update itself was never posted.
                    let expected = loaded.map_err(|_| Outcome::NotApplied)?;
                    let Some(new) = applied.apply(closure, expected) else {
                        return Poll::Ready(Ok(applied.prior()));
                    };
                    (*atomic, *swap) = (Atomic::new(queue), Some((expected, new)));
                    continue;
                };
                let opcode = Opcode::CompareSwap {
                    remote,
                    expected,
                    new,
                };
                let seen = ready!(atomic.poll(opcode, cx))?;
                if seen == expected || applied.apply(closure, seen).is_none() {
                    return Poll::Ready(Ok(applied.prior()));
                }
                let key = *key;
                break ready!(self.start_joining(key, Some(seen), queue.updates.lock(), cx));
            },
        };
        self.compute_and_join(input, closure, cx)
    }

    /// A member that comes back brings the value that it was told, `known`, since the word's task may
    /// have stopped waiting for it and forgotten that.
    fn poll_enter(
        &mut self,
        known: Option<u64>,
        closure: &mut impl FnMut(u64) -> Option<u64>,
        cx: &mut Context<'_>,
    ) -> Poll<Updated> {
        let mut table = self.queue.updates.lock();
        let (key, is_alone) = table.enter(self.remote);
        if is_alone {
            drop(table);
            let (atomic, swap) = (Atomic::new(self.queue), None);
            self.stage = Stage::Alone { key, atomic, swap };
            return self.poll(closure, cx);
        }
        let input = ready!(self.start_joining(key, known, table, cx));
        self.compute_and_join(input, closure, cx)
    }

    /// Runs the closure, under no lock, until its result fits the end of the next group.
    fn compute_and_join(
        &mut self,
        mut input: u64,
        closure: &mut impl FnMut(u64) -> Option<u64>,
        cx: &mut Context<'_>,
    ) -> Poll<Updated> {
        loop {
            self.applied.apply(closure, input);
            input = ready!(self.poll_join(self.queue.updates.lock(), cx));
        }
    }

    #[inline]
    fn start_joining(
        &mut self,
        key: usize,
        known: Option<u64>,
        mut table: MutexGuard<'_, Table>,
        cx: &mut Context<'_>,
    ) -> Poll<u64> {
        let joiner = table.entries[key].word.add_joiner(known);
        self.stage = Stage::Joining { key, joiner };
        self.poll_join(table, cx)
    }

    /// Joins the next group, or else gives the value that the closure has to be run on first.
    fn poll_join(&mut self, mut table: MutexGuard<'_, Table>, cx: &mut Context<'_>) -> Poll<u64> {
        let Stage::Joining {
            key,
            ref mut joiner,
        } = self.stage
        else {
            unreachable!("only a joiner asks for a seat");
        };
        let word = &mut table.entries[key].word;
        match word.join(joiner, self.applied.change(), cx.waker()) {
            Next::Compute(input) => return Poll::Ready(input),
            Next::Yield => {
                drop(table);
                cx.waker().wake_by_ref();
            }
            Next::Wait(seat) => {
                // From here on, the task keeps the word in the table.
                let task = SwapTask::start_if_needed(self.queue, &mut table, key, self.seed);
                table.leave(key);
                drop(table);
                self.stage = Stage::Member(seat);
                if let Some(task) = task {
                    self.queue.shard.spawn(task.run());
                }
            }
        }
        Poll::Pending
    }

    /// Lets go of the word, where that takes the lock.
    fn leave(&mut self) {
        let (queue, mut deferred) = (self.queue, Deferred::default());
        match mem::replace(&mut self.stage, Stage::Outside) {
            Stage::Outside => {}
            Stage::Alone { key, .. } => queue.updates.lock().leave(key),
            Stage::Joining { key, joiner } => {
                let mut table = queue.updates.lock();
                table.entries[key].word.give_up(&joiner);
                table.leave(key);
            }
            Stage::Member(seat) => {
                if let Err(entry) = verdict_or_entry(&mut queue.updates.lock(), self.remote, &seat)
                    && entry.word.remove(&seat, &mut deferred)
                    && let Some(request) = &mut entry.request
                {
                    request.withdraw(queue, &mut deferred);
                }
            }
        }
        deferred.run();
    }
}

#[inline]
fn poll_verdict(queue: &Queue, remote: Remote, seat: &Seat, cx: &mut Context<'_>) -> Poll<Verdict> {
    if let Some(verdict) = seat.verdict() {
        return Poll::Ready(verdict);
    }
    let mut table = queue.updates.lock();
    let stale_waker = match verdict_or_entry(&mut table, remote, seat) {
        Ok(verdict) => return Poll::Ready(verdict),
        Err(entry) => match entry.word.waker_at(seat) {
            Some(known) if known.will_wake(cx.waker()) => None,
            waker => waker.replace(cx.waker().clone()),
        },
    };
    drop(table);
    drop(stale_waker);
    Poll::Pending
}

/// Verdicts are given under the table's lock, so under it a group has one or is still its word's.
fn verdict_or_entry<'t>(
    table: &'t mut Table,
    remote: Remote,
    seat: &Seat,
) -> Result<Verdict, &'t mut Entry> {
    seat.verdict().ok_or_else(|| {
        let entry = table.find(remote);
        entry.expect("a task ends only once its groups have their verdicts")
    })
}

impl Drop for Update<'_> {
    #[inline]
    fn drop(&mut self) {
        if !matches!(&self.stage, Stage::Member(seat) if seat.verdict().is_some()) {
            self.leave();
        }
    }
}
