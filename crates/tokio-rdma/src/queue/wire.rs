//! The requests that the device holds, in the order of posting, and their result cells.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use tokio_rdma_device::{Memory, Segment};

use super::slots::{NIL, SlotId};
use crate::error::explain::Verb;
use crate::memory::WORD;

/// One posted request.
#[derive(Clone, Copy, Debug)]
pub(super) struct Posted {
    pub(super) verb: Verb,
    pub(super) len: u32,
    /// The first of the operations that end with it, or [`NIL`] in the middle of a transfer.
    pub(super) slot: SlotId,
}

/// Registered memory for the prior values of atomics: a word for each entry of a [`Wire`].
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
pub(super) struct Wire {
    ring: Box<[Posted]>,
    cells: Cells,
    /// The first cell, as a request names it.
    first_cell: Segment,
    /// The sequence number of the oldest request that has not been retired.
    pub(super) head: u64,
    /// The sequence number of the next request.
    pub(super) tail: u64,
    /// How many of the requests are READs and atomics.
    pub(super) fetches: u32,
}

impl Wire {
    pub(super) fn new(depth: u32, cells: Cells) -> Self {
        assert!(
            cells.memory.len() >= Cells::size(depth),
            "the device would write past the cells"
        );
        let vacant = Posted {
            verb: Verb::Atomic,
            len: 0,
            slot: NIL,
        };
        let ring = vec![vacant; depth.next_power_of_two() as usize].into();
        let first_cell = Segment {
            addr: cells.memory.addr(),
            len: WORD as u32,
            lkey: cells.lkey,
        };
        Self {
            ring,
            cells,
            first_cell,
            head: 0,
            tail: 0,
            fetches: 0,
        }
    }

    #[inline]
    fn position(&self, sequence: u64) -> usize {
        sequence as usize & (self.ring.len() - 1)
    }

    #[inline]
    pub(super) fn len(&self) -> u32 {
        (self.tail - self.head) as u32
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.head == self.tail
    }

    #[inline]
    pub(super) fn get(&self, sequence: u64) -> Posted {
        self.ring[self.position(sequence)]
    }

    /// The result cell of the request that will be pushed next.
    #[inline]
    pub(super) fn next_cell(&self) -> Segment {
        let addr = self.first_cell.addr + (self.position(self.tail) * WORD) as u64;
        Segment {
            addr,
            ..self.first_cell
        }
    }

    #[inline]
    pub(super) fn push(&mut self, posted: Posted) {
        self.ring[self.position(self.tail)] = posted;
        self.tail += 1;
        self.fetches += u32::from(posted.verb.fetches());
    }

    /// Retires the oldest request, which has succeeded, and gives what its cell holds.
    #[inline]
    pub(super) fn pop(&mut self) -> (Posted, u64) {
        let position = self.position(self.head);
        let posted = self.ring[position];
        self.head += 1;
        self.fetches -= u32::from(posted.verb.fetches());
        let cell = self
            .cells
            .memory
            .word(position * WORD)
            .expect("each entry has a cell");
        (posted, cell.load(Ordering::Acquire))
    }

    /// Keeps the cells for ever, because a device may still write them.
    pub(super) fn leak_cells(&self) {
        self.cells.memory.leak();
    }
}
