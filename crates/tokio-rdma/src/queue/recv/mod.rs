//! The receive side of a connection: posted buffers, and messages that wait for a reader.
#![expect(unsafe_code, reason = "posting lends a buffer to the device")]

pub(super) mod message;

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;
use std::{io, mem};

use slab::Slab;
use tokio_rdma_device::{Completion, QueuePair};

use crate::memory::{Buffer, DevicePd, Pool};
use crate::queue::Deferred;
use crate::queue::Message;
use crate::queue::cq::wr_id::{QueueId, WrId};

/// Where the library gets the buffers that it posts by itself.
#[derive(Debug)]
pub(crate) struct Supply {
    /// Holds only buffers that are registered in `pd`.
    pub(crate) pool: Arc<Pool>,
    pub(crate) pd: Arc<DevicePd>,
    pub(crate) size: usize,
}

#[derive(Debug)]
pub(in crate::queue) struct ReceiveQueue {
    ids: WrId,
    /// The most buffers that are posted or hold an unread message. This is what slows the sender.
    pub(in crate::queue) depth: usize,
    supply: Option<Supply>,
    /// In the order of posting, which is the order of completion.
    posted: VecDeque<Buffer>,
    /// The sequence number of the first of `posted`.
    head: u64,
    unread: VecDeque<Message>,
    pub(in crate::queue) readers: Slab<Option<Waker>>,
}

impl ReceiveQueue {
    pub(in crate::queue) fn new(lane: QueueId, depth: usize, supply: Option<Supply>) -> Self {
        let (posted, unread) = (VecDeque::new(), VecDeque::new());
        Self {
            ids: WrId::receive(lane),
            depth,
            supply,
            posted,
            head: 0,
            unread,
            readers: Slab::new(),
        }
    }

    pub(in crate::queue) fn is_full(&self) -> bool {
        self.posted.len() + self.unread.len() >= self.depth
    }

    pub(in crate::queue) fn is_expecting(&self) -> bool {
        !self.posted.is_empty()
    }

    /// Whether the reader holds so many messages that the pool has to grow for any more to come.
    pub(in crate::queue) fn is_starved(&self) -> bool {
        self.supply.is_some() && self.posted.is_empty() && !self.is_full()
    }

    /// Posts a registered buffer. It is kept even if that fails, as the device may have it.
    pub(in crate::queue) fn post(
        &mut self,
        pair: &mut dyn QueuePair,
        buffer: Buffer,
    ) -> io::Result<()> {
        let id = self.ids.with_sequence(self.head + self.posted.len() as u64);
        let segment = buffer.segment(0, u32::MAX);
        self.posted.push_back(buffer);
        // SAFETY: `posted` owns the buffer and never looks inside it. It leaves only in `complete`,
        // for its own completion, or after `end`, which is called once the pair is destroyed.
        unsafe { pair.post_receive(id, segment) }
    }

    /// Posts from the pool until the queue is full or the pool is empty.
    pub(in crate::queue) fn refill(&mut self, pair: &mut dyn QueuePair) -> io::Result<()> {
        while !self.is_full()
            && let Some(Supply { pool, pd, size }) = &self.supply
            && let Some(mut buffer) = pool.try_take(*size)
        {
            let registered = buffer.find_key(pd);
            debug_assert!(registered, "the pool is given only registered memory");
            self.post(pair, buffer)?;
        }
        Ok(())
    }

    /// Turns the oldest buffer into a message. False if `completion` is not that buffer's.
    pub(in crate::queue) fn complete(
        &mut self,
        completion: &Completion,
        deferred: &mut Deferred,
    ) -> bool {
        if WrId(completion.id).sequence_from(self.head) != self.head {
            return false;
        }
        let Some(buffer) = self.posted.pop_front() else {
            return false;
        };
        self.head += 1;
        self.unread.push_back(Message::new(buffer, completion));
        self.wake_readers(deferred);
        true
    }

    pub(in crate::queue) fn take_message(&mut self) -> Option<Message> {
        self.unread.pop_front()
    }

    /// No more messages will come. Unless the queue pair is `destroyed`, posted memory is leaked.
    pub(in crate::queue) fn end(
        &mut self,
        destroyed: bool,
        deferred: &mut Deferred,
    ) -> Option<Supply> {
        if !destroyed {
            mem::forget(mem::take(&mut self.posted));
        } else if self.supply.is_some() {
            self.posted.clear();
        }
        self.wake_readers(deferred);
        self.supply.take()
    }

    /// The user's buffers that no message filled. Only for after [`end`](Self::end).
    pub(in crate::queue) fn take_unused(&mut self) -> Vec<Buffer> {
        mem::take(&mut self.posted).into()
    }

    /// Wakes them all, since any one of them may be cancelled before it takes the message.
    fn wake_readers(&mut self, deferred: &mut Deferred) {
        for waker in self
            .readers
            .iter_mut()
            .filter_map(|(_, waker)| waker.take())
        {
            deferred.wake(waker);
        }
    }
}
