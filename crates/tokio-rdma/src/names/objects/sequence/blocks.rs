//! The blocks of ids that a leased sequencer hands out.
//!
//! Taking ids from the current block is one compare-and-swap. Callers that find too few wait in a
//! queue, and whoever fetches the next block hands them theirs.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::sync::oneshot;
use tokio::task::coop::unconstrained;

use super::sequencer::IdSource;
use crate::base::error::Result;
use crate::base::error::explain::runtime_gone;
use crate::base::mutex::{Mutex, MutexGuard};
use crate::base::prune::prune;
use crate::base::runtime::{Runtime, or_abandoned};

/// A task takes 128 ids before Tokio makes it yield. With blocks of this size it fetches only once
/// in that time, and so it can afford to wait for a card's answer.
const LARGE_BLOCK: u64 = 256;

pub(super) struct Blocks {
    pub(super) size: u64,
    source: IdSource,
    current: CurrentBlock,
    next_block: Mutex<NextBlock>,
}

/// The ids from `next` to before `end`. It has a cache line of its own, because all callers write it.
#[derive(Default)]
#[repr(align(128))]
struct CurrentBlock {
    next: AtomicU64,
    end: AtomicU64,
}

#[derive(Default)]
struct NextBlock {
    /// The block after the current one, once it has arrived.
    spare: Option<Range<u64>>,
    is_fetching: bool,
    /// How many ids each waiting caller needs, and where to send the first.
    waiting: VecDeque<(u64, oneshot::Sender<Result<u64>>)>,
}

impl CurrentBlock {
    fn len(&self) -> u64 {
        let end = self.end.load(Ordering::Acquire);
        end.saturating_sub(self.next.load(Ordering::Relaxed))
    }

    /// The first of `count` ids in a row, and how many are left.
    #[inline]
    fn take(&self, count: u64) -> Option<(u64, u64)> {
        // Blocks rise, and `end` is stored last. So an `end` that is out of date admits no id of a
        // later block, and one that is up to date is never paired with an earlier `next`.
        let end = self.end.load(Ordering::Acquire);
        let advance = |next: u64| Some(next + count).filter(|&after| after <= end);
        let first = self
            .next
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, advance);
        first.ok().map(|first| (first, end - first - count))
    }

    /// Moves on to `block`, and takes `count` ids before any other caller can. What is left of the old
    /// block is skipped, unless the new one follows it directly. Only one thread at a time may do this.
    fn replace(&self, block: Range<u64>, count: u64) -> Option<(u64, u64)> {
        let old_end = self.end.load(Ordering::Relaxed);
        let old_next = self.next.swap(old_end, Ordering::Relaxed);
        let first = if block.start == old_end {
            old_next
        } else {
            block.start
        };
        let fits = block.end.saturating_sub(first) >= count;
        let next = if fits { first + count } else { block.start };
        self.next.store(next, Ordering::Relaxed);
        self.end.store(block.end, Ordering::Release);
        fits.then_some((first, block.end - next))
    }
}

impl Blocks {
    pub(super) fn new(source: IdSource, size: u64) -> Arc<Self> {
        Arc::new(Self {
            size,
            source,
            current: CurrentBlock::default(),
            next_block: Mutex::default(),
        })
    }

    /// The first of `count` ids in a row, if the current block has as many.
    #[inline]
    pub(super) fn take(self: &Arc<Self>, count: u64) -> Option<u64> {
        let (first, left) = self.current.take(count)?;
        let half = self.size / 2;
        if left <= half && left + count > half {
            self.fetch_ahead(self.next_block.lock());
        }
        Some(first)
    }

    /// Like [`take`](Self::take), and waits for another block if it has to.
    pub(super) async fn wait_for(self: &Arc<Self>, count: u64) -> Result<u64> {
        let (sender, first) = oneshot::channel();
        {
            let mut next_block = self.next_block.lock();
            prune(&mut next_block.waiting, |(_, sender)| !sender.is_closed());
            next_block.waiting.push_back((count, sender));
            self.hand_out(&mut next_block);
            self.fetch_ahead(next_block);
        }
        first.await.unwrap_or_else(|_| Err(runtime_gone()))
    }

    /// Serves the waiting callers in order, for as long as there are ids.
    fn hand_out(&self, next_block: &mut NextBlock) {
        while let Some((count, sender)) = next_block.waiting.pop_front() {
            if sender.is_closed() {
                continue;
            }
            let first = self.current.take(count).or_else(|| {
                let spare = next_block.spare.take()?;
                self.current.replace(spare, count)
            });
            match first {
                Some((first, _)) => drop(sender.send(Ok(first))),
                None => {
                    next_block.waiting.push_front((count, sender));
                    break;
                }
            }
        }
    }

    /// Starts to fetch the next block, unless that has been done. The caller has to run the future.
    fn next_fetch(
        self: &Arc<Self>,
        mut next_block: MutexGuard<'_, NextBlock>,
    ) -> Option<BoxFuture<'static, ()>> {
        let is_needed = !next_block.waiting.is_empty() || self.current.len() <= self.size / 2;
        if !is_needed || next_block.is_fetching || next_block.spare.is_some() {
            return None;
        }
        next_block.is_fetching = true;
        let needed = next_block.waiting.front().map_or(0, |&(count, _)| count);
        let blocks = Arc::clone(self);
        let abandoned = Arc::clone(self);
        let fetch = async move {
            let block = blocks.source.take(needed.max(blocks.size), None).await;
            blocks.fetched(block);
        };
        drop(next_block);
        Some(or_abandoned(fetch, move || abandoned.fetched(Err(runtime_gone()))).boxed())
    }

    /// Asks for the next block if it is time to.
    ///
    /// On a busy runtime a new task starts later than half a block lasts. So the caller submits the
    /// add, and a task takes over whatever is left to do.
    #[cold]
    fn fetch_ahead(self: &Arc<Self>, next_block: MutexGuard<'_, NextBlock>) {
        let Some(mut fetch) = self.next_fetch(next_block) else {
            return;
        };
        // On a card the first poll may only yield, and the second then polls for the result.
        let polls = if self.size >= LARGE_BLOCK { 2 } else { 1 };
        if (0..polls).all(|_| unconstrained(&mut fetch).now_or_never().is_none()) {
            self.runtime().spawn(fetch);
        }
    }

    fn fetched(self: &Arc<Self>, block: Result<Range<u64>>) {
        let mut next_block = self.next_block.lock();
        next_block.is_fetching = false;
        match block {
            Ok(block) => {
                next_block.spare = Some(block);
                self.hand_out(&mut next_block);
                if let Some(fetch) = self.next_fetch(next_block) {
                    self.runtime().spawn(fetch);
                }
            }
            // All who wait share the failure, rather than time out one by one. If nobody waits, it
            // has cost only a gap.
            Err(error) => {
                for (_, sender) in next_block.waiting.drain(..) {
                    let _ = sender.send(Err(error.clone()));
                }
            }
        }
    }

    fn runtime(&self) -> &Runtime {
        &self.source.word.handle().runtime
    }
}
