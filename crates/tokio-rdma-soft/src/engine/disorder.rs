//! For the test kit: runs requests as far out of order as the transport allows, and fails the
//! device on command.

use std::sync::atomic::Ordering;

use fastrand::Rng;
use tokio_rdma_device::{Access, AsyncEvent, AtomicCap, CmEvent, Remote, Transport};

use super::device::Store;
use super::domain::{Denied, Domain};
use super::queue_pair::QpState;
use super::responder::{Action, Responder, Update};
use super::{Connection, Device, Phase};
use crate::lock;

impl Connection {
    /// Whether the responder has work that [`advance`](Self::advance) has yet to do.
    pub(crate) fn has_deferred(&self) -> bool {
        self.queue_pair.as_ref().is_some_and(|pair| {
            pair.responder
                .backlog
                .iter()
                .any(|job| !is_done(&job.action))
        })
    }

    /// Takes one step of one request, picked among all that need not wait for another.
    pub(crate) fn advance(&mut self, rng: &mut Rng) {
        if let Some(queue_pair) = &mut self.queue_pair {
            queue_pair.responder.advance(&queue_pair.domain, rng);
        }
    }

    /// Whether it would still send again what was lost.
    pub(crate) fn retransmits(&self) -> bool {
        self.queue_pair
            .as_ref()
            .is_some_and(|pair| pair.state == QpState::Ready)
    }

    pub(crate) fn fail_completion_queue(&mut self) {
        if let Some(queue_pair) = &mut self.queue_pair {
            queue_pair.producer.fail("the completion queue has failed");
        }
    }

    /// Its device has gone, and what was posted never completes.
    pub(crate) fn lose_device(&mut self) {
        if let Some(queue_pair) = &mut self.queue_pair {
            queue_pair.producer.fail("the device has been removed");
            queue_pair.flush();
            self.events
                .push_back(CmEvent::Async(AsyncEvent::DEVICE_FATAL));
        }
        self.events.push_back(CmEvent::DeviceRemoval);
        self.enter(Phase::Closed);
    }
}

impl Device {
    pub(crate) fn remove(&self) {
        self.removed.store(true, Ordering::Relaxed);
        self.removal_watchers.notify_and_clear();
    }

    /// Reads the word now, and leaves the write for later. Like some cards, it writes the old value
    /// back when a comparison fails.
    fn begin(&self, domain: &Domain, remote: Remote, update: Update) -> Result<u64, Denied> {
        domain.remote(remote, 8, Access::REMOTE_ATOMIC, |memory, offset| {
            let mut open = lock(&self.pending_store);
            if let Some(store) = open.take() {
                store.commit();
            }
            let prior = memory.word(offset)?.load(Ordering::SeqCst);
            let value = match update {
                Update::Add(addend) => prior.wrapping_add(addend),
                Update::Swap { expected, new } if prior == expected => new,
                Update::Swap { .. } => prior,
            };
            *open = Some(Store {
                memory: memory.clone(),
                offset,
                value,
            });
            Some(prior)
        })
    }
}

fn is_done(action: &Action) -> bool {
    match action {
        Action::Read { len, copy, .. } => {
            copy.as_ref().is_none_or(|copy| copy.len() == *len as usize)
        }
        Action::Prior(_) => true,
        Action::Atomic(..) | Action::Storing(_) | Action::Place { .. } => false,
    }
}

impl Responder {
    /// The places in the backlog of the jobs that may take a step.
    fn runnable(&self, transport: Transport) -> impl Iterator<Item = usize> {
        let mut reads_wait = false;
        let unfinished = self
            .backlog
            .iter()
            .enumerate()
            .filter(|(_, job)| !is_done(&job.action));
        unfinished.filter_map(move |(index, job)| {
            let reads = matches!(job.action, Action::Read { .. });
            let waits = reads && reads_wait;
            reads_wait |= match transport {
                Transport::InfiniBand => reads,
                Transport::Iwarp => matches!(job.action, Action::Place { .. }),
            };
            (!waits).then_some(index)
        })
    }

    fn advance(&mut self, domain: &Domain, rng: &mut Rng) {
        let transport = domain.device.info.transport;
        // `u32` draws the same numbers on every platform.
        let pick = rng.u32(..self.runnable(transport).count().max(1) as u32);
        let Some(index) = self.runnable(transport).nth(pick as usize) else {
            return;
        };
        if self.step(index, domain, rng).is_err() {
            domain.device.commit_pending_store();
            self.deny(index);
        }
    }

    fn step(&mut self, index: usize, domain: &Domain, rng: &mut Rng) -> Result<(), Denied> {
        let device = &domain.device;
        let action = &mut self.backlog[index].action;
        match action {
            Action::Read {
                remote,
                len,
                copy: Some(copy),
                ..
            } => {
                let done = copy.len() as u32;
                let mut piece = (*len - done).min(16 * device.piece());
                // A READ may tear between any two words.
                if piece >= 16 && rng.bool() {
                    piece = 8 * rng.u32(1..piece / 8);
                }
                copy.resize((done + piece) as usize, 0);
                domain.read(*remote, done, &mut copy[done as usize..])?;
            }
            Action::Atomic(remote, update) if device.info.atomic_cap == AtomicCap::Global => {
                *action = Action::Prior(update.run(domain, *remote)?);
            }
            Action::Atomic(remote, update) => {
                *action = Action::Storing(device.begin(domain, *remote, *update)?)
            }
            Action::Storing(prior) => {
                device.commit_pending_store();
                *action = Action::Prior(*prior);
            }
            Action::Place { remote, skip, data } => {
                domain.write(*remote, *skip, data)?;
                self.backlog.remove(index);
                self.owes_ack = true;
            }
            Action::Read { copy: None, .. } | Action::Prior(_) => {}
        }
        Ok(())
    }
}
