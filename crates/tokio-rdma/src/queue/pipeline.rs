//! Any number of independent operations from one caller, a window of them at a time.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::iter::Peekable;
use std::task::{Context, Poll, ready};

use smallvec::SmallVec;

use super::dispatch::Watcher;
use super::lanes::{CHAIN_LENGTH, LaneCell};
use super::self_poll::{Caller, thread_number};
use super::send::{BatchRole, SlotId};
use super::{Finished, Operation, Queue};

/// How many groups are under way at once. They fill half of the default send queue, so that other
/// callers find room too.
const GROUPS: usize = 4;

/// Operations that joined one line together.
struct Group<'a> {
    cell: &'a LaneCell,
    slots: SmallVec<[SlotId; CHAIN_LENGTH as usize]>,
}

/// Dropping it cancels each operation that is under way.
struct Window<'a> {
    queue: &'a Queue,
    groups: VecDeque<Group<'a>>,
    caller: Caller,
}

impl Queue {
    /// Runs `operations`, and tells `finished` of each one's end, in order. Both are called under a
    /// lock, so they must run no code of the user's.
    pub(crate) async fn execute_each(
        &self,
        operations: impl Iterator<Item = Operation>,
        mut finished: impl FnMut(Finished),
    ) {
        let mut operations = operations.peekable();
        let mut window = Window {
            queue: self,
            groups: VecDeque::with_capacity(GROUPS),
            caller: Caller::begin(self.lanes.callers_help),
        };
        poll_fn(|cx| window.poll(&mut operations, &mut finished, cx)).await;
        window.caller.end();
        // Any that are left were not admitted.
        operations.map(Operation::refused).for_each(finished);
    }
}

impl Window<'_> {
    fn poll(
        &mut self,
        operations: &mut Peekable<impl Iterator<Item = Operation>>,
        finished: &mut impl FnMut(Finished),
        cx: &mut Context<'_>,
    ) -> Poll<()> {
        // A caller that polls for itself keeps its own time. Any other has to be told when to yield.
        for _ in 0..GROUPS * 4 {
            self.fill(operations);
            loop {
                let Some(Group { cell, slots }) = self.groups.front() else {
                    return Poll::Ready(());
                };
                // Requests succeed in order and fail all together, so all have ended once the last has.
                let last = slots[slots.len() - 1];
                let mut lane = ready!(self.queue.poll_finished(cell, last, &mut self.caller, cx));
                slots
                    .iter()
                    .for_each(|&slot| finished(lane.lane.claim(slot)));
                drop(lane);
                self.groups.pop_front();
                if !self.caller.polls_for_itself {
                    break;
                }
                self.fill(operations);
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    /// Submits until the window is full, there are no more, or the queue admits no more.
    fn fill(&mut self, operations: &mut Peekable<impl Iterator<Item = Operation>>) {
        while self.groups.len() < GROUPS && operations.peek().is_some() {
            let cell = self.queue.lane_of(thread_number);
            let mut lane = cell.lock();
            if !lane.phase.admits() {
                return;
            }
            let mut slots = SmallVec::new();
            for operation in operations.take(CHAIN_LENGTH as usize) {
                slots.push(lane.push(operation, BatchRole::Follows));
            }
            self.groups.push_back(Group { cell, slots });
            match self.caller.polls_for_itself {
                true => self.queue.post(cell, lane, Watcher::Caller),
                false => self.queue.dispatch(cell, lane),
            }
        }
    }
}

impl Drop for Window<'_> {
    fn drop(&mut self) {
        for Group { cell, slots } in &self.groups {
            // One by one, since the first having been posted is no reason to post the rest.
            slots
                .chunks(1)
                .for_each(|slot| self.queue.cancel(cell, slot));
        }
    }
}
