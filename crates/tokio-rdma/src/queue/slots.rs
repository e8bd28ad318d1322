//! The slab that holds each operation from its submission until both its future and the device
//! have let go, and the first-come, first-served line of those that wait to be posted.

use std::mem;
use std::ops::{Index, IndexMut};
use std::task::Waker;

use tokio_rdma_device::{Opcode, SendFlags};

use super::{Finished, Operation};
use crate::Outcome;
use crate::memory::Payload;

/// An index into [`Slots`].
pub(super) type SlotId = u32;
/// The end of a list.
pub(super) const NIL: SlotId = SlotId::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    Free,
    /// In line, and the device knows nothing of it.
    Waiting,
    /// Its first request has this sequence number. It stays in line until its last one is posted.
    Posted(u64),
    /// It succeeded, and its task was woken as part of the wave with this number.
    Done(u64),
    Failed(Outcome),
}

/// How an operation relates to those beside it in line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Company {
    Alone,
    /// The first of a batch that needs this many send slots.
    Leads(u32),
    Follows,
}

#[derive(Debug)]
pub(super) struct Slot {
    pub(super) stage: Stage,
    pub(super) opcode: Opcode,
    pub(super) flags: SendFlags,
    pub(super) company: Company,
    pub(super) payload: Payload,
    /// For an atomic, the addends ahead of it in its request; once done, plus the prior value.
    pub(super) value: u64,
    pub(super) waker: Option<Waker>,
    /// No future will claim it, so whoever finishes it frees it.
    pub(super) abandoned: bool,
    previous: SlotId,
    /// The next in line, in the free list, or among the adds of one request.
    pub(super) next: SlotId,
}

/// Grows to the most operations that were ever pending at once, and allocates nothing after that.
#[derive(Debug)]
pub(super) struct Slots {
    slots: Vec<Slot>,
    free: SlotId,
    first: SlotId,
    last: SlotId,
}

impl Slots {
    pub(super) fn new() -> Self {
        Self {
            slots: Vec::new(),
            free: NIL,
            first: NIL,
            last: NIL,
        }
    }

    /// Puts an operation at the end of the line.
    #[inline]
    pub(super) fn push(&mut self, operation: Operation, company: Company) -> SlotId {
        if self.free == NIL {
            self.grow();
        }
        let (id, previous) = (self.free, self.last);
        let slot = &mut self.slots[id as usize];
        self.free = mem::replace(&mut slot.next, NIL);
        slot.stage = Stage::Waiting;
        slot.opcode = operation.opcode;
        slot.flags = operation.flags;
        slot.company = company;
        slot.value = 0;
        slot.abandoned = false;
        slot.previous = previous;
        // A free slot has no payload, so there is nothing to drop.
        mem::forget(mem::replace(&mut slot.payload, operation.payload));
        match previous {
            NIL => self.first = id,
            _ => self[previous].next = id,
        }
        self.last = id;
        id
    }

    #[cold]
    fn grow(&mut self) {
        let id = SlotId::try_from(self.slots.len())
            .ok()
            .filter(|&id| id != NIL);
        self.free = id.expect("2^32 pending operations do not fit in memory");
        self.slots.push(Slot {
            stage: Stage::Free,
            opcode: Opcode::Send { immediate: None },
            flags: SendFlags::empty(),
            company: Company::Alone,
            payload: Payload::None,
            value: 0,
            waker: None,
            abandoned: false,
            previous: NIL,
            next: NIL,
        });
    }

    /// The operation that has waited longest.
    #[inline]
    pub(super) fn first(&self) -> Option<SlotId> {
        (self.first != NIL).then_some(self.first)
    }

    /// Takes an operation out of the line, and leaves it its slot.
    #[inline]
    pub(super) fn unlink(&mut self, id: SlotId) {
        let slot = &mut self[id];
        let (previous, next) = (slot.previous, mem::replace(&mut slot.next, NIL));
        match previous {
            NIL => self.first = next,
            _ => self[previous].next = next,
        }
        match next {
            NIL => self.last = previous,
            _ => self[next].previous = previous,
        }
    }

    /// Frees a slot that is in no line and has no waker, and gives what it held.
    #[inline]
    pub(super) fn release(&mut self, id: SlotId) -> Finished {
        let slot = &mut self.slots[id as usize];
        let result = match mem::replace(&mut slot.stage, Stage::Free) {
            Stage::Done(_) => Ok(slot.value),
            Stage::Failed(outcome) => Err(outcome),
            _ => Err(Outcome::NotApplied),
        };
        slot.next = mem::replace(&mut self.free, id);
        Finished {
            result,
            payload: mem::take(&mut slot.payload),
        }
    }

    /// Empties the line, and lists every slot.
    pub(super) fn disband(&mut self) -> impl Iterator<Item = SlotId> + use<> {
        (self.first, self.last) = (NIL, NIL);
        0..self.slots.len() as SlotId
    }
}

impl Index<SlotId> for Slots {
    type Output = Slot;

    #[inline]
    fn index(&self, id: SlotId) -> &Slot {
        &self.slots[id as usize]
    }
}

impl IndexMut<SlotId> for Slots {
    #[inline]
    fn index_mut(&mut self, id: SlotId) -> &mut Slot {
        &mut self.slots[id as usize]
    }
}
