//! Any number of independent operations from one caller, a window of them at a time.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::task::{Context, Poll, ready};
use std::{mem, slice};

use tokio_rdma_device::{Opcode, SendFlags};

use super::dispatch::PolledBy;
use super::lanes::{CHAIN_LENGTH, LaneCell};
use super::self_poll::Caller;
use super::send::{NIL, SlotId};
use super::{Finished, Queue};
use crate::base::error::Outcome;
use crate::memory::{Buffer, Payload};

/// How many groups are under way at once. They fill half of the default send queue, so that other
/// callers find room too.
const GROUPS: usize = 4;
/// How many groups one poll claims at most, unless its caller polls for itself and so yields by the clock.
const GROUPS_PER_POLL: usize = 16;

/// Where the results of [`Queue::execute_each`] go, in the order of the operations. It is called
/// under a lock, so it must run no code of the user's.
pub(crate) trait Sink {
    /// An atomic has succeeded.
    fn prior(&mut self, opcode: &Opcode, prior: u64);
    /// The transfer of a single buffer has succeeded.
    fn buffer(&mut self, buffer: Buffer) {
        let (result, payload) = (Ok(0), Payload::One(buffer));
        self.other(Finished { result, payload });
    }
    /// Any other operation has ended.
    fn other(&mut self, finished: Finished);
}

/// Operations that joined one line together.
struct SlotGroup<'a> {
    cell: &'a LaneCell,
    opcodes: &'a [Opcode],
    slots: [SlotId; CHAIN_LENGTH as usize],
    bytes: usize,
}

/// Dropping it cancels each operation that is under way.
struct PipelineRun<'a> {
    queue: &'a Queue,
    unsubmitted: &'a [Opcode],
    transfers: slice::IterMut<'a, (SendFlags, Payload)>,
    groups: VecDeque<SlotGroup<'a>>,
    /// What the transfers of all its groups carry.
    bytes: usize,
    caller: Caller,
}

impl Queue {
    /// Runs atomics, READs and WRITEs. It takes the flags and the memory of each transfer among `opcodes` out
    /// of `transfers`.
    pub(crate) async fn execute_each(
        &self,
        opcodes: &[Opcode],
        transfers: &mut [(SendFlags, Payload)],
        sink: &mut impl Sink,
    ) {
        let mut run = PipelineRun {
            queue: self,
            unsubmitted: opcodes,
            transfers: transfers.iter_mut(),
            groups: VecDeque::with_capacity(GROUPS),
            bytes: 0,
            caller: Caller::begin(self.lanes.callers_help).of_pipeline(),
        };
        poll_fn(|cx| run.poll(sink, cx)).await;
        run.caller.end();
        // Any that are left were not admitted.
        for opcode in run.unsubmitted {
            let transfer = run.next_transfer(opcode);
            sink.other(Finished {
                result: Err(Outcome::NotApplied),
                payload: transfer.map(|it| mem::take(&mut it.1)).unwrap_or_default(),
            });
        }
    }
}

impl<'a> PipelineRun<'a> {
    fn poll(&mut self, sink: &mut impl Sink, cx: &mut Context<'_>) -> Poll<()> {
        let mut claimed = 0;
        while self.caller.polls_for_itself || claimed < GROUPS_PER_POLL {
            self.fill();
            let Some(group) = self.groups.front() else {
                return Poll::Ready(());
            };
            // Requests succeed in order and fail all together, so all have ended once the last has.
            let last = group.slots[group.opcodes.len() - 1];
            let mut lane = ready!(
                self.queue
                    .poll_finished(group.cell, last, &mut self.caller, cx)
            );
            for (opcode, &slot) in group.opcodes.iter().zip(&group.slots) {
                if is_atomic(opcode)
                    && let Some(prior) = lane.lane.claim_prior(slot)
                {
                    sink.prior(opcode, prior);
                } else if let Some(buffer) = lane.lane.claim_buffer(slot) {
                    sink.buffer(buffer);
                } else {
                    sink.other(lane.lane.claim(slot));
                }
            }
            drop(lane);
            self.bytes -= group.bytes;
            self.groups.pop_front();
            claimed += 1;
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    /// Submits until the window is full, there are no more, or the queue admits no more.
    fn fill(&mut self) {
        while self.has_room() && !self.unsubmitted.is_empty() {
            let cell = self.queue.lane_of_thread();
            let mut lane = cell.lock();
            if !lane.phase.admits() {
                return;
            }
            let (mut slots, mut count, mut bytes) = ([NIL; CHAIN_LENGTH as usize], 0, 0);
            for (opcode, slot) in self.unsubmitted.iter().zip(&mut slots) {
                count += 1;
                let Some((flags, payload)) = self.next_transfer(opcode) else {
                    *slot = lane.lane.push_bare(*opcode);
                    continue;
                };
                bytes += payload.size();
                *slot = lane.lane.push_transfer(*opcode, *flags, payload);
                if bytes >= self.queue.pipeline_bytes / GROUPS {
                    break;
                }
            }
            let opcodes;
            (opcodes, self.unsubmitted) = self.unsubmitted.split_at(count);
            lane.count_submitted(count as u32);
            self.bytes += bytes;
            self.groups.push_back(SlotGroup {
                cell,
                opcodes,
                slots,
                bytes,
            });
            match self.caller.polls_for_itself {
                true => self.queue.post(cell, lane, PolledBy::Caller),
                false => self.queue.dispatch(cell, lane),
            }
        }
    }

    fn has_room(&self) -> bool {
        self.groups.len() < GROUPS && self.bytes < self.queue.pipeline_bytes
    }

    #[inline(always)]
    fn next_transfer(&mut self, opcode: &Opcode) -> Option<&'a mut (SendFlags, Payload)> {
        (!is_atomic(opcode)).then(|| self.transfers.next())?
    }
}

#[inline(always)]
fn is_atomic(opcode: &Opcode) -> bool {
    matches!(opcode, Opcode::FetchAdd { .. } | Opcode::CompareSwap { .. })
}

impl Drop for PipelineRun<'_> {
    fn drop(&mut self) {
        for group in &self.groups {
            // One by one, since the first having been posted is no reason to post the rest.
            for slot in group.slots[..group.opcodes.len()].chunks(1) {
                self.queue.cancel(group.cell, slot);
            }
        }
    }
}
