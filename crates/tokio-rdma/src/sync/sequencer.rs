//! Unique ids from a counter.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use futures::FutureExt;
use tokio::sync::Mutex;
use tokio::task::JoinHandle;

use super::guard::runtime_gone;
use crate::base::error::{Error, ErrorKind, Result};
use crate::names::Counter;

/// Where ids end. A sequencer stops adding once it has seen the counter here, so the upper half of
/// the range takes up what was under way, and the counter never wraps.
const ID_LIMIT: u64 = 1 << 63;
const LARGEST_BLOCK: u64 = 1 << 32;

/// Hands out ids that no sequencer on the same [`Counter`] hands out again, while its owner lives.
///
/// Ids start at the counter's value and end below 2⁶³, so they fit an `i64`. After the last one
/// every call fails as [`ResourceExhausted`](ErrorKind::ResourceExhausted). Failures, dropped futures
/// and unused blocks leave gaps. Strict and leased sequencers can share a counter, which nothing
/// else may lower or push past 2⁶³.
///
/// Clones are the same sequencer.
///
/// ```
#[doc = doc_directory!()]
/// use tokio_rdma::sync::Sequencer;
///
/// let counter = client.open_counter("orders").await?;
/// let leased = Sequencer::leased(counter.clone(), 100).await?;
/// let strict = Sequencer::strict(counter).await?;
/// assert_eq!(leased.next_id().await?, 0);
/// assert_eq!(strict.next_id().await?, 100);
/// assert_eq!(leased.next_id().await?, 1);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Sequencer {
    source: Arc<Source>,
    blocks: Option<Arc<Blocks>>,
}

struct Source {
    counter: Counter,
    is_exhausted: AtomicBool,
}

struct Blocks {
    size: u64,
    stock: Mutex<Stock>,
    /// How many refills have failed with a caller waiting.
    failures: AtomicU64,
}

#[derive(Default)]
struct Stock {
    ids: Range<u64>,
    /// The next block, on its way or here.
    refill: Option<JoinHandle<Result<Range<u64>>>>,
    last_failure: Option<Error>,
}

impl Sequencer {
    /// A sequencer whose ids are in strict order: a call that starts after another has returned, on
    /// any host, gets a higher id. Each takes a round trip, which calls that wait together share.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future changes nothing.
    pub async fn strict(counter: Counter) -> Result<Self> {
        let source = Source {
            is_exhausted: AtomicBool::new(counter.load().await? >= ID_LIMIT),
            counter,
        };
        source.check()?;
        Ok(Self {
            source: Arc::new(source),
            blocks: None,
        })
    }

    /// A sequencer that takes `block` ids at a time, from 1 to 2³², and hands them out locally. It
    /// asks for the next block when half of one is used. Its own ids rise, but are in no order with
    /// those of other sequencers.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future changes nothing.
    pub async fn leased(counter: Counter, block: u64) -> Result<Self> {
        if !(1..=LARGEST_BLOCK).contains(&block) {
            let message = format!("a block of {block} ids is refused: it must hold from 1 to 2^32");
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let blocks = Some(Arc::new(Blocks {
            size: block,
            stock: Mutex::default(),
            failures: AtomicU64::new(0),
        }));
        let strict = Self::strict(counter).await?;
        Ok(Self { blocks, ..strict })
    }

    /// The next id. After a failure it is safe to call this again.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future at worst leaves a gap.
    pub async fn next_id(&self) -> Result<u64> {
        match &self.blocks {
            Some(blocks) => blocks.next_id(&self.source).await,
            None => Ok(self.source.take(1).await?.start),
        }
    }
}

impl Source {
    fn check(&self) -> Result<()> {
        if !self.is_exhausted.load(Ordering::Relaxed) {
            return Ok(());
        }
        let message = format!(
            "the counter {:?} has no ids left: they end at 2^63, so that none can come round again",
            self.counter.name()
        );
        Err(Error::new(ErrorKind::ResourceExhausted, message))
    }

    /// At least one id, and at most `count`.
    async fn take(&self, count: u64) -> Result<Range<u64>> {
        loop {
            self.check()?;
            match self.counter.fetch_add(count).await? {
                first @ ..ID_LIMIT => return Ok(first..ID_LIMIT.min(first + count)),
                _ => self.is_exhausted.store(true, Ordering::Relaxed),
            }
        }
    }
}

impl Blocks {
    async fn next_id(&self, source: &Arc<Source>) -> Result<u64> {
        let failures = self.failures.load(Ordering::Relaxed);
        let stock = &mut *self.stock.lock().await;
        source.counter.check()?;
        // A refill that failed with nobody waiting is old news, and cost only a gap.
        if stock.ids.is_empty()
            && let Some(done) = stock.refill.take_if(|refill| refill.is_finished())
            && let Some(Ok(Ok(ids))) = tokio::task::unconstrained(done).now_or_never()
        {
            stock.ids = ids;
        }
        if stock.ids.is_empty() {
            // All who waited for one refill share its failure, rather than time out one by one.
            if let Some(failure) = &stock.last_failure
                && self.failures.load(Ordering::Relaxed) != failures
            {
                return Err(failure.clone());
            }
            let refilled = self.refill(stock, source).await;
            stock.refill = None;
            let refilled = refilled.unwrap_or_else(|_| Err(runtime_gone()));
            stock.ids = refilled.inspect_err(|error| {
                stock.last_failure = Some(error.clone());
                self.failures.fetch_add(1, Ordering::Relaxed);
            })?;
        }
        let id = stock.ids.start;
        stock.ids.start += 1;
        if stock.ids.end - stock.ids.start <= self.size / 2 {
            self.refill(stock, source);
        }
        Ok(id)
    }

    /// Asks for the next block, unless that has been done.
    fn refill<'a>(
        &self,
        stock: &'a mut Stock,
        source: &Arc<Source>,
    ) -> &'a mut JoinHandle<Result<Range<u64>>> {
        stock.refill.get_or_insert_with(|| {
            let (source, size) = (Arc::clone(source), self.size);
            tokio::spawn(async move { source.take(size).await })
        })
    }
}

impl fmt::Debug for Sequencer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sequencer")
            .field("counter", &self.source.counter)
            .field("block", &self.blocks.as_ref().map(|blocks| blocks.size))
            .finish()
    }
}
