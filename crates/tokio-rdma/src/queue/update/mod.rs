//! Compare-and-swap loops, which combine instead of fighting each other over the wire.
//!
//! A caller that has a word to itself loads it and swaps it. Callers that meet become *members* of
//! the word. A closure is borrowed, so only its own task can run it: each member applies its closure
//! to the value that the one before it made, and a task sends the whole *group* as one swap. If that
//! misses, or a member is dropped before the post, the group starts again. A member that is not
//! polled is left out, so it holds up nobody. Joining takes the table's lock, and learning the
//! group's verdict takes none.
//!
//! After a miss the task closes a *gate* for a few tries, at which this connection's adds to the word
//! wait. So only other connections, and adds in batches and pipelines, can starve an update.

mod backoff;
mod call;
mod task;
mod word;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::Waker;

use slab::Slab;
use tokio_rdma_device::Remote;

pub(crate) use self::call::Update;
use self::task::Request;
use self::word::WordUpdates;
use super::Queue;
use crate::base::polled_mutex::{Mutex, MutexGuard, Padded};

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
#[repr(C, align(64))]
struct Entry {
    /// How many hold its key: its task, and each [`Update`] that is not in a group.
    users: usize,
    word: WordUpdates,
    remote: Remote,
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
    fn find(&mut self, remote: Remote) -> Option<&mut Entry> {
        let &key = self.keys.get(&(remote.addr, remote.rkey))?;
        Some(&mut self.entries[key])
    }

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
        let gate = table.find(remote).and_then(|entry| entry.gate.as_mut());
        gate.map(|gate| gate.push(waker.clone())).is_some()
    }
}
