//! Compare-and-swap loops, which combine instead of fighting each other over the wire.
//!
//! A caller that has a word to itself loads it and swaps it. Callers that meet become *members* of
//! the word. A closure is borrowed, so only its own task can run it: each member applies its closure
//! to the value that the one before it made, and a task sends the whole *group* as one swap. If that
//! misses, or a member is dropped before the post, the group starts again. A member that is not
//! polled is left out, so it holds up nobody.
//!
//! After a miss the task closes a *gate* for a few tries, at which this connection's adds to the word
//! wait. So only other connections, and adds in batches and pipelines, can starve an update.

mod backoff;
mod task;
mod word;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll, Waker, ready};

use slab::Slab;
use tokio_rdma_device::{Opcode, Remote};

use self::task::{Request, SwapTask};
use self::word::{MemberId, Next, WordUpdates};
use super::{Atomic, Deferred, Queue};
use crate::base::error::Outcome;
use crate::queue::mutex::{Mutex, MutexGuard, Padded};

/// How often other threads may overtake a member's closure before it reserves its place.
const RACES: u32 = 3;

/// The words of one connection that are being updated.
#[derive(Debug, Default)]
pub(super) struct Updates {
    table: Padded<Mutex<Table>>,
    /// Each add reads this, and needs the table only if it is not 0.
    closed_gates: AtomicUsize,
}

#[derive(Debug, Default)]
struct Table {
    keys: BTreeMap<(u64, u32), usize>,
    entries: Slab<Entry>,
    /// How many tasks have been spawned, which varies their pauses.
    tasks: u64,
}

#[derive(Debug)]
struct Entry {
    remote: Remote,
    /// How many [`Update`]s and tasks hold its key.
    users: usize,
    word: WordUpdates,
    has_task: bool,
    /// The task's waker, while it waits for a member to come back.
    awaiting: Option<Waker>,
    /// The swap that the task has submitted, until its result is claimed.
    request: Option<Request>,
    /// The adds that wait, while the gate is closed.
    gate: Option<Vec<Waker>>,
}

impl Updates {
    #[inline]
    fn lock(&self) -> MutexGuard<'_, Table> {
        self.table.0.lock()
    }
}

impl Table {
    /// Gives the word's key, and whether the caller is its only user.
    fn enter(&mut self, remote: Remote) -> (usize, bool) {
        let key = *self
            .keys
            .entry((remote.addr, remote.rkey))
            .or_insert_with(|| {
                self.entries.insert(Entry {
                    remote,
                    users: 0,
                    word: WordUpdates::default(),
                    has_task: false,
                    awaiting: None,
                    request: None,
                    gate: None,
                })
            });
        self.entries[key].users += 1;
        (key, self.entries[key].users == 1)
    }

    fn leave(&mut self, key: usize) {
        self.entries[key].users -= 1;
        if self.entries[key].users == 0 {
            let Remote { addr, rkey } = self.entries.remove(key).remote;
            self.keys.remove(&(addr, rkey));
            // A burst on many words leaves no memory behind.
            if self.entries.is_empty() && self.entries.capacity() > 4 {
                self.entries = Slab::new();
            }
        }
    }
}

impl Queue {
    #[inline(always)]
    pub(crate) fn has_closed_gates(&self) -> bool {
        self.updates.closed_gates.load(Ordering::Relaxed) != 0
    }

    /// Whether an add to `remote` should let an update go first. If so, `waker` is woken after it.
    #[cold]
    pub(crate) fn waits_at_gate(&self, remote: Remote, waker: &Waker) -> bool {
        let table = &mut *self.updates.lock();
        let key = table.keys.get(&(remote.addr, remote.rkey));
        let gate = key.and_then(|&key| table.entries[key].gate.as_mut());
        gate.map(|gate| gate.push(waker.clone())).is_some()
    }
}

/// The prior value, as `Err` if the closure declined; or the outcome of a failure.
type Updated = Result<Result<u64, u64>, Outcome>;

/// One call of an update. Dropping it cancels the call.
#[derive(Debug)]
pub(crate) struct Update<'a> {
    queue: &'a Arc<Queue>,
    remote: Remote,
    /// Tells this connection's pauses from those of others.
    seed: u64,
    /// The word's key in the table, from the first poll to the last.
    key: Option<usize>,
    stage: Stage<'a>,
    /// The closure's latest argument and result.
    applied: Option<(u64, Option<u64>)>,
}

#[derive(Debug)]
enum Stage<'a> {
    New,
    Loading(Atomic<'a>),
    Swapping {
        atomic: Atomic<'a>,
        expected: u64,
        new: u64,
    },
    Member(MemberId),
}

impl<'a> Update<'a> {
    pub(crate) fn new(queue: &'a Arc<Queue>, remote: Remote, seed: u64) -> Self {
        Self {
            queue,
            remote,
            seed,
            key: None,
            stage: Stage::New,
            applied: None,
        }
    }

    /// It must not be polled again once it is ready.
    pub(crate) fn poll(
        &mut self,
        closure: &mut impl FnMut(u64) -> Option<u64>,
        cx: &mut Context<'_>,
    ) -> Poll<Updated> {
        let (queue, remote) = (self.queue, self.remote);
        loop {
            match &mut self.stage {
                Stage::New => {
                    let mut table = queue.updates.lock();
                    let (key, is_alone) = table.enter(remote);
                    self.key = Some(key);
                    if !is_alone {
                        return self.poll_member(table, closure, cx);
                    }
                    self.stage = Stage::Loading(Atomic::new(queue));
                }
                Stage::Loading(atomic) => {
                    let loaded = ready!(atomic.poll(Opcode::FetchAdd { remote, addend: 0 }, cx));
                    // Whatever became of the load, the update itself was never posted.
                    let expected = loaded.map_err(|_| Outcome::NotApplied)?;
                    let Some(new) = self.apply(closure, expected) else {
                        return Poll::Ready(Ok(self.prior()));
                    };
                    self.stage = Stage::Swapping {
                        atomic: Atomic::new(queue),
                        expected,
                        new,
                    };
                }
                &mut Stage::Swapping {
                    ref mut atomic,
                    expected,
                    new,
                } => {
                    let seen = ready!(atomic.poll(
                        Opcode::CompareSwap {
                            remote,
                            expected,
                            new
                        },
                        cx
                    ))?;
                    if seen == expected || self.apply(closure, seen).is_none() {
                        return Poll::Ready(Ok(self.prior()));
                    }
                    let mut table = queue.updates.lock();
                    self.entry(&mut table).word.suggest(seen);
                    return self.poll_member(table, closure, cx);
                }
                Stage::Member(_) => return self.poll_member(queue.updates.lock(), closure, cx),
            }
        }
    }

    /// Runs the closure, and gives its result if that changes the value. An update that does not
    /// change a value which the word really had has taken effect right there.
    fn apply(&mut self, closure: &mut impl FnMut(u64) -> Option<u64>, input: u64) -> Option<u64> {
        let output = match self.applied {
            Some((known, output)) if known == input => output,
            _ => closure(input),
        };
        self.applied = Some((input, output));
        output.filter(|&output| output != input)
    }

    fn prior(&self) -> Result<u64, u64> {
        let (input, output) = self
            .applied
            .expect("an update ends only after its closure has run");
        output.map(|_| input).ok_or(input)
    }

    fn entry<'t>(&self, table: &'t mut Table) -> &'t mut Entry {
        &mut table.entries[self.key.expect("the first poll has entered the word")]
    }

    fn poll_member(
        &mut self,
        mut table: MutexGuard<'a, Table>,
        closure: &mut impl FnMut(u64) -> Option<u64>,
        cx: &mut Context<'_>,
    ) -> Poll<Updated> {
        let id = match self.stage {
            Stage::Member(id) => id,
            _ => self.entry(&mut table).word.add_member(),
        };
        self.stage = Stage::Member(id);
        let (mut deferred, mut races) = (Deferred::default(), 0);
        let next = loop {
            let word = &mut self.entry(&mut table).word;
            let next = word.next(id, races >= RACES, cx.waker(), &mut deferred);
            let Next::Compute { input, seen } = next else {
                break next;
            };
            drop(table);
            // If the closure leaves a value that was just seen unchanged, the update is done, and
            // need not wait for a swap.
            let was_idle = self
                .applied
                .is_some_and(|(input, output)| output.is_none_or(|output| output == input));
            if was_idle && seen.is_some_and(|seen| self.apply(closure, seen).is_none()) {
                return Poll::Ready(Ok(self.prior()));
            }
            let output = self.apply(closure, input).unwrap_or(input);
            table = self.queue.updates.lock();
            self.entry(&mut table).word.join(id, input, output);
            races += 1;
        };
        let mut task = None;
        match next {
            Next::End(_) => self.leave(&mut table, &mut deferred),
            _ => {
                task = self.key.and_then(|key| {
                    SwapTask::start_if_needed(self.queue, &mut table, key, self.seed)
                })
            }
        }
        drop(table);
        deferred.run();
        if let Some(task) = task {
            self.queue.shard.spawn(task.run());
        }
        match next {
            Next::End(result) => return Poll::Ready(result.map(|()| self.prior())),
            Next::Yield => cx.waker().wake_by_ref(),
            Next::Wait | Next::Compute { .. } => {}
        }
        Poll::Pending
    }

    fn leave(&mut self, table: &mut Table, deferred: &mut Deferred) {
        let Some(key) = self.key.take() else { return };
        let entry = &mut table.entries[key];
        if let Stage::Member(id) = self.stage
            && entry.word.remove(id, deferred)
            && let Some(request) = &mut entry.request
        {
            request.withdraw(self.queue, deferred);
        }
        table.leave(key);
    }
}

impl Drop for Update<'_> {
    fn drop(&mut self) {
        if self.key.is_some() {
            let mut deferred = Deferred::default();
            self.leave(&mut self.queue.updates.lock(), &mut deferred);
            deferred.run();
        }
    }
}
