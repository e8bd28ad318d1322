//! Finds the add in the chain being built that a further add to the same word can join.
//!
//! Adds that wait together are concurrent, so any order among them is linearisable. They leave as
//! one add of their sum, and each caller gets the prior value plus the addends ahead of its own.

use tokio_rdma_device::{Opcode, Remote};

use super::slots::SlotId;

/// An add in the chain.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct CombinedAdd {
    /// Its place in the chain.
    pub(super) request: u32,
    /// The slot that joined last.
    pub(super) last: SlotId,
}

#[derive(Clone, Copy, Debug, Default)]
struct Entry {
    word: Remote,
    /// The number of the chain that it belongs to. An entry of an earlier chain is vacant.
    chain: u64,
    add: CombinedAdd,
}

/// An open-addressing table that is emptied in O(1). It is exact, so what gets combined never
/// depends on where memory happens to lie, and a seeded run repeats.
#[derive(Debug, Default)]
pub(super) struct Combiner {
    pub(super) is_on: bool,
    entries: Box<[Entry]>,
    chain: u64,
    /// A Bloom filter of the words of the adds that have joined the line since it was last empty.
    words: u64,
    may_repeat: bool,
}

impl Combiner {
    pub(super) fn new(is_on: bool) -> Self {
        Self {
            is_on,
            ..Self::default()
        }
    }

    /// Notes an operation that joins the line by itself. True for an add that is likely to need no
    /// request of its own, since the filter has its word already.
    #[inline(always)]
    pub(super) fn note(&mut self, opcode: Opcode) -> bool {
        let (Opcode::FetchAdd { remote: word, .. }, true) = (opcode, self.is_on) else {
            return false;
        };
        // Up to 64 words get a bit each, whether they are neighbours or a cache line apart.
        let bit = 1 << (((word.addr >> 3) ^ (word.addr >> 9)) % 64);
        if self.words & bit == 0 {
            self.words |= bit;
            return false;
        }
        self.may_repeat = true;
        true
    }

    /// False if no two adds in the line have one word, which spares a chain the table.
    pub(super) fn may_combine(&self) -> bool {
        self.may_repeat
    }

    /// The line is empty.
    pub(super) fn forget_line(&mut self) {
        (self.words, self.may_repeat) = (0, false);
    }

    /// Empties the table for a chain of up to `room` requests. It must be called before `find`.
    pub(super) fn start_chain(&mut self, room: u32) {
        self.chain += 1;
        // At most half of the entries are ever in use, so a search always ends at a vacant one.
        let size = 2 * room.max(1) as usize;
        if self.entries.len() < size {
            self.entries = vec![Entry::default(); size.next_power_of_two()].into();
        }
    }

    /// The chain's add to `word`, or else the place to pass to [`insert`](Self::insert).
    pub(super) fn find(&mut self, word: Remote) -> Result<&mut CombinedAdd, usize> {
        const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
        let mut at = (word.addr.wrapping_mul(GOLDEN_RATIO) >> 32) as usize;
        loop {
            at &= self.entries.len() - 1;
            let entry = &self.entries[at];
            if entry.chain != self.chain {
                return Err(at);
            }
            if entry.word == word {
                return Ok(&mut self.entries[at].add);
            }
            at += 1;
        }
    }

    pub(super) fn insert(&mut self, at: usize, word: Remote, add: CombinedAdd) {
        let chain = self.chain;
        self.entries[at] = Entry { word, chain, add };
    }
}
