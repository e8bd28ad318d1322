//! The requests that the device holds, in the order of posting, and their result cells.

use std::hash::{BuildHasher, RandomState};
use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use tokio_rdma_device::{Memory, Segment};

use crate::base::verb::Verb;
use crate::memory::WORD;
use crate::queue::send::slots::{NIL, SlotId};

/// Registered memory for the prior values of atomics: a word for each position of a [`InFlight`].
#[derive(Debug)]
pub(crate) struct Cells {
    pub(crate) memory: Arc<Memory>,
    pub(crate) lkey: u32,
}

impl Cells {
    /// The bytes that a send queue of `depth` needs.
    pub(crate) fn size(depth: u32) -> usize {
        depth.next_power_of_two() as usize * WORD
    }
}

/// A ring, indexed by sequence number. One completion retires everything up to its own.
#[derive(Debug)]
pub(in crate::queue) struct InFlight {
    /// The first of the operations that end with each request, or [`NIL`] within a transfer.
    slots: Box<[SlotId]>,
    /// The verb and length of each request that is not an atomic.
    transfers: Box<[Option<(Verb, u32)>]>,
    /// How many of `transfers` are there, and how many of those are not READs.
    transfer_count: u32,
    outbound_count: u32,
    cells: Cells,
    /// What a cell holds until the device fills it. It is random and secret, so no word has it.
    blank: u64,
    /// The sequence number of the oldest request that has not been retired.
    pub(in crate::queue) head: u64,
    /// The sequence number of the next request.
    pub(in crate::queue) tail: u64,
}

impl InFlight {
    pub(in crate::queue) fn new(depth: u32, cells: Cells) -> Self {
        let size = depth.next_power_of_two() as usize;
        assert!(
            cells.memory.words().len() >= size,
            "the device would write past the cells"
        );
        let blank = RandomState::new().hash_one(());
        for cell in cells.memory.words() {
            cell.store(blank, Ordering::Relaxed);
        }
        Self {
            slots: vec![NIL; size].into(),
            transfers: vec![None; size].into(),
            transfer_count: 0,
            outbound_count: 0,
            cells,
            blank,
            head: 0,
            tail: 0,
        }
    }

    /// The result cell of each position.
    pub(in crate::queue) fn cell_segments(&self) -> impl Iterator<Item = Segment> {
        let (addr, lkey) = (self.cells.memory.addr(), self.cells.lkey);
        let offsets = (0..self.size()).map(|position| (position * WORD) as u64);
        offsets.map(move |offset| Segment {
            addr: addr + offset,
            len: WORD as u32,
            lkey,
        })
    }

    /// How many positions it has: a power of two.
    #[inline]
    pub(in crate::queue) fn size(&self) -> usize {
        self.slots.len()
    }

    #[inline]
    fn position(&self, sequence: u64) -> usize {
        sequence as usize & (self.size() - 1)
    }

    #[inline]
    pub(in crate::queue) fn len(&self) -> u32 {
        (self.tail - self.head) as u32
    }

    #[inline]
    pub(in crate::queue) fn is_empty(&self) -> bool {
        self.head == self.tail
    }

    /// How many of the requests are READs and atomics.
    #[inline]
    pub(in crate::queue) fn fetches(&self) -> u32 {
        self.len() - self.outbound_count
    }

    /// The verb and length of a request that has not been retired.
    pub(in crate::queue) fn get(&self, sequence: u64) -> (Verb, u32) {
        self.transfers[self.position(sequence)].unwrap_or((Verb::Atomic, 0))
    }

    /// Adds an atomic, and gives its position.
    #[inline(always)]
    pub(in crate::queue) fn push(&mut self, slot: SlotId) -> usize {
        let position = self.position(self.tail);
        self.slots[position] = slot;
        self.tail += 1;
        position
    }

    pub(in crate::queue) fn push_transfer(&mut self, slot: SlotId, verb: Verb, len: u32) {
        let position = self.push(slot);
        self.transfers[position] = Some((verb, len));
        self.transfer_count += 1;
        self.outbound_count += u32::from(!verb.fetches());
    }

    /// Whether the device has completed an atomic, up to `last`, without giving its result.
    #[inline(always)]
    pub(in crate::queue) fn lacks_a_result(&self, last: u64) -> bool {
        let cells = &self.cells.memory.words()[..self.size()];
        let mut positions =
            (self.head..last + 1).map(|sequence| sequence as usize & (cells.len() - 1));
        positions.any(|position| {
            cells[position].load(Ordering::Acquire) == self.blank
                && self.transfers[position].is_none()
        })
    }

    /// Retires the requests up to `last`, which have succeeded. `transferred` hears of each
    /// transfer, and `ended` of each request's slot, with what its cell holds.
    #[inline(always)]
    pub(in crate::queue) fn retire(
        &mut self,
        last: u64,
        mut transferred: impl FnMut(Verb, u32),
        mut ended: impl FnMut(SlotId, u64),
    ) {
        let retired = mem::replace(&mut self.head, last + 1)..last + 1;
        for sequence in retired.clone() {
            if self.transfer_count == 0 {
                break;
            }
            if let Some((verb, len)) = self.transfers[self.position(sequence)].take() {
                self.transfer_count -= 1;
                self.outbound_count -= u32::from(!verb.fetches());
                transferred(verb, len);
            }
        }
        let (slots, cells) = (&*self.slots, &self.cells.memory.words()[..self.size()]);
        for position in retired.map(|sequence| sequence as usize & (slots.len() - 1)) {
            let prior = cells[position].load(Ordering::Acquire);
            cells[position].store(self.blank, Ordering::Relaxed);
            ended(slots[position], prior);
        }
    }

    /// Keeps the cells for ever, because a device may still write them.
    pub(in crate::queue) fn leak_cells(&self) {
        self.cells.memory.leak();
    }
}
