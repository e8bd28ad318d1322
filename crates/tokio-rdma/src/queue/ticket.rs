//! The futures that wait on a queue. Each holds only an index: the queue owns the memory, so
//! dropping one is safe at any point, and forgetting one at worst leaks its slot.

use std::future::poll_fn;
use std::ops::Deref;
use std::task::{Context, Poll, ready};
use std::{iter, mem};

use tokio::task::coop;
use tokio_rdma_device::Opcode;

use super::pair::{Phase, State};
use super::send::slots::{BatchRole, NIL, SlotId};
use super::{Deferred, Few, Finished, Operation, Queue};
use crate::base::error::{Outcome, Result};
use crate::base::mutex::MutexGuard;
use crate::queue::Message;

/// A claim on one operation's slot, from the first poll on. Dropping it cancels the operation.
#[derive(Debug)]
pub(crate) struct Ticket<'a> {
    queue: &'a Queue,
    slot: SlotId,
}

/// The slots of a batch, which are cancelled if it is dropped before they are claimed.
struct BatchSlots<'a> {
    queue: &'a Queue,
    slots: Few<SlotId>,
}

impl Queue {
    #[inline]
    pub(crate) fn ticket(&self) -> Ticket<'_> {
        Ticket {
            queue: self,
            slot: NIL,
        }
    }

    /// Runs any one operation.
    pub(crate) async fn execute(&self, operation: Operation) -> Finished {
        let mut ticket = self.ticket();
        {
            let mut state = self.state.lock();
            if !state.admits() {
                return operation.refused();
            }
            state.stats.operations += 1;
            ticket.slot = state.send.slots.push(operation, BatchRole::Alone);
            self.dispatch(&mut state);
        }
        poll_fn(|cx| ticket.poll_finished(cx)).await
    }

    /// Submits `operations` side by side, to be posted once there is room for all their `requests`.
    pub(crate) async fn execute_all(
        &self,
        operations: Few<Operation>,
        requests: u32,
    ) -> Few<Finished> {
        let mut batch = BatchSlots {
            queue: self,
            slots: Few::new(),
        };
        {
            let mut state = self.state.lock();
            if !state.admits() {
                return operations.into_iter().map(Operation::refused).collect();
            }
            state.stats.operations += operations.len() as u64;
            let companies =
                iter::once(BatchRole::Leads(requests)).chain(iter::repeat(BatchRole::Follows));
            for (operation, role) in operations.into_iter().zip(companies) {
                batch.slots.push(state.send.slots.push(operation, role));
            }
            self.dispatch(&mut state);
        }
        let Some(&last) = batch.slots.last() else {
            return Few::new();
        };
        poll_fn(|cx| {
            let mut state = self.state.lock();
            // Requests succeed in order, and fail all together.
            if state.send.is_finished(last) {
                return Poll::Ready(
                    batch
                        .slots
                        .drain(..)
                        .map(|id| state.send.claim(id))
                        .collect(),
                );
            }
            let _stale = state.send.set_waker(last, cx.waker());
            drop(state);
            Poll::Pending
        })
        .await
    }

    #[cold]
    fn cancel(&self, slots: &[SlotId]) {
        let mut deferred = Deferred::default();
        let mut state = self.state.lock();
        state.send.cancel(slots, &mut deferred);
        self.settle(&mut state);
        drop(state);
        deferred.run();
    }
}

/// A lone atomic has a way of its own, on which no payload is moved and each poll locks once.
impl Ticket<'_> {
    #[inline]
    pub(crate) fn is_unused(&self) -> bool {
        self.slot == NIL
    }

    /// Submits an atomic, unless the queue admits no more.
    #[inline(always)]
    pub(crate) fn submit_atomic(&mut self, opcode: Opcode, cx: &mut Context<'_>) -> bool {
        let waker = cx.waker().clone();
        let mut guard = self.queue.state.lock();
        let state = &mut *guard;
        if !state.admits() {
            return false;
        }
        state.stats.operations += 1;
        let (id, slot) = state.send.slots.push_bare(opcode);
        slot.waker = Some(waker);
        self.slot = id;
        self.queue.dispatch(state);
        true
    }

    /// The prior value of the atomic that was submitted.
    #[inline(always)]
    pub(crate) fn poll_atomic(&mut self, cx: &mut Context<'_>) -> Poll<Result<u64, Outcome>> {
        let mut state = self.queue.state.lock();
        match state.send.claim_prior(self.slot) {
            Some(prior) => {
                self.slot = NIL;
                Poll::Ready(Ok(prior))
            }
            None => self.wait(state, cx).map(|finished| finished.result),
        }
    }

    fn poll_finished(&mut self, cx: &mut Context<'_>) -> Poll<Finished> {
        self.wait(self.queue.state.lock(), cx)
    }

    #[inline(never)]
    fn wait(&mut self, mut state: MutexGuard<'_, State>, cx: &mut Context<'_>) -> Poll<Finished> {
        if state.send.is_finished(self.slot) {
            return Poll::Ready(state.send.claim(mem::replace(&mut self.slot, NIL)));
        }
        let _stale = state.send.set_waker(self.slot, cx.waker());
        drop(state);
        Poll::Pending
    }
}

impl Drop for Ticket<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.slot != NIL {
            self.queue.cancel(&[self.slot]);
        }
    }
}

impl Drop for BatchSlots<'_> {
    fn drop(&mut self) {
        if !self.slots.is_empty() {
            self.queue.cancel(&self.slots);
        }
    }
}

/// A place among those who wait for a message. A message leaves the queue only in the poll that
/// returns it, so dropping this loses none.
#[derive(Debug)]
pub(crate) struct Reader<Q: Deref<Target = Queue>> {
    queue: Q,
    key: Option<usize>,
}

impl<Q: Deref<Target = Queue>> Reader<Q> {
    pub(crate) fn new(queue: Q) -> Self {
        Self { queue, key: None }
    }

    /// The next message, or the connection's cause once all that arrived has been read.
    pub(crate) fn poll_message(&mut self, cx: &mut Context<'_>) -> Poll<Result<Message>> {
        let budget = ready!(coop::poll_proceed(cx));
        let queue = &*self.queue;
        let mut state = queue.state.lock();
        let message = state.receive.take_message();
        state.refill();
        queue.settle(&mut state);
        let received = match message {
            Some(message) => Ok(message),
            None if state.phase == Phase::Finished => Err(state.cause()),
            None => {
                let readers = &mut state.receive.readers;
                let key = *self.key.get_or_insert_with(|| readers.insert(None));
                let _stale = readers[key].replace(cx.waker().clone());
                drop(state);
                return Poll::Pending;
            }
        };
        budget.made_progress();
        Poll::Ready(received)
    }
}

impl<Q: Deref<Target = Queue>> Drop for Reader<Q> {
    fn drop(&mut self) {
        if let Some(key) = self.key {
            let _stale = self.queue.state.lock().receive.readers.remove(key);
        }
    }
}
