//! Finds the add in the chain being built that a further add to the same word can join.
//!
//! Adds that wait together are concurrent, so any order among them is linearisable. They leave as
//! one add of their sum, and each caller gets the prior value plus the addends ahead of its own.

use tokio_rdma_device::Remote;

use crate::queue::send::slots::SlotId;

/// An add in the chain.
#[derive(Clone, Copy, Debug, Default)]
pub(in crate::queue) struct Group {
    /// Its place in the chain.
    pub(in crate::queue) request: u32,
    /// The slot that joined last.
    pub(in crate::queue) last: SlotId,
}

#[derive(Clone, Copy, Debug, Default)]
struct Entry {
    word: Remote,
    /// The chain that it belongs to. An entry of an earlier chain is vacant.
    chain: u64,
    group: Group,
}

/// An open-addressing table that is emptied in O(1). It is exact, so what gets combined never
/// depends on where memory happens to lie, and a seeded run repeats.
#[derive(Debug)]
pub(in crate::queue) struct Combiner {
    entries: Vec<Entry>,
    /// Twice the longest chain, so that there is always a vacant entry.
    size: usize,
    chain: u64,
}

impl Combiner {
    pub(in crate::queue) fn new(longest_chain: u32) -> Self {
        let size = (2 * longest_chain as usize).next_power_of_two();
        Self {
            entries: Vec::new(),
            size,
            chain: 1,
        }
    }

    /// Forgets the chain that has just been posted.
    #[inline]
    pub(in crate::queue) fn clear(&mut self) {
        self.chain += 1;
    }

    /// The group of `word`, or else the place for [`insert`](Self::insert).
    #[inline]
    pub(in crate::queue) fn find(&mut self, word: Remote) -> Result<&mut Group, usize> {
        if self.entries.is_empty() {
            self.allocate();
        }
        const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
        let mut at = (word.addr.wrapping_mul(GOLDEN_RATIO) >> 32) as usize;
        loop {
            at &= self.size - 1;
            let entry = &self.entries[at];
            if entry.chain != self.chain {
                return Err(at);
            }
            if entry.word == word {
                return Ok(&mut self.entries[at].group);
            }
            at += 1;
        }
    }

    #[inline]
    pub(in crate::queue) fn insert(&mut self, at: usize, word: Remote, group: Group) {
        self.entries[at] = Entry {
            word,
            chain: self.chain,
            group,
        };
    }

    /// Left until two operations wait together, which on most connections is never.
    #[cold]
    fn allocate(&mut self) {
        self.entries.resize(self.size, Entry::default());
    }
}
