//! Unique ids from a counter.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::task::coop;

use super::blocks::Blocks;
use crate::api::remote::{Request, request};
use crate::base::error::{Error, ErrorKind, Result};
use crate::names::client::attempt::{Rule, attempt};
use crate::names::client::handle::after_yield;
use crate::names::kind::Kind;
use crate::names::limit::LAST_MARK;
use crate::names::objects::counter::Counter;
use crate::names::objects::counter::Word;
use crate::names::objects::shortcut::{Call, shortcut};
use crate::names::owner::directory::Directory;

const LARGEST_BLOCK: u64 = 1 << 32;

/// Hands out ids that no sequencer on the same [`Counter`] hands out again, while its owner lives.
/// One on a [sequence](crate::names::Client::open_sequence) does so through all lives of the owner.
///
/// Ids start at the counter's value and end below 2⁶³, so they fit an `i64`. After the last one
/// every call fails as [`ResourceExhausted`](ErrorKind::ResourceExhausted). Failures, dropped futures
/// and unused blocks leave gaps. Strict and leased sequencers can share a counter, which nothing
/// else may lower or push past 2⁶³.
///
/// Clones are the same sequencer. As with a `Counter`, give each task one of its own.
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
/// assert_eq!(leased.next_range(10).await?, 1..11);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Sequencer {
    source: IdSource,
    blocks: Option<Arc<Blocks>>,
}

/// A counter that ids are taken from.
#[derive(Clone)]
pub(super) struct IdSource {
    pub(super) word: Word,
    /// The owner's own handle keeps its directory from stopping.
    _directory: Option<Directory>,
    is_exhausted: Arc<AtomicBool>,
    is_sequence: bool,
}

impl Sequencer {
    /// A sequencer whose ids are in strict order: a call that starts after another has returned, on
    /// any host, gets a higher id. Each takes a round trip, which calls that wait together share.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future changes nothing.
    pub async fn strict(counter: Counter) -> Result<Self> {
        let word = counter.word().await?.clone();
        let source = IdSource {
            is_exhausted: Arc::new(AtomicBool::new(counter.look().await? >= LAST_MARK)),
            is_sequence: word.handle().kind == Kind::Sequence,
            word,
            _directory: counter.directory,
        };
        match source.is_exhausted() {
            true => Err(source.exhausted()),
            false => Ok(Self {
                source,
                blocks: None,
            }),
        }
    }

    /// A sequencer that takes `block` ids at a time, from 1 to 2³², and hands them out locally. It
    /// asks for the next block when half of one is used. Its own ids rise, but are in no order with
    /// those of other sequencers.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future changes nothing.
    pub async fn leased(counter: Counter, block: u64) -> Result<Self> {
        check_count("block", block)?;
        Self::strict(counter).await?.with_block(block)
    }

    /// A [leased](Self::leased) sequencer on the same counter or sequence, with blocks of its own.
    pub fn with_block(self, block: u64) -> Result<Self> {
        check_count("block", block)?;
        let blocks = Some(Blocks::new(self.source.clone(), block));
        Ok(Self { blocks, ..self })
    }

    /// The next id. After a failure it is safe to call this again.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future at worst leaves a gap.
    #[inline]
    pub fn next_id(&self) -> impl Future<Output = Result<u64>> + Send {
        self.first_of(1)
    }

    /// `count` ids in a row, from 1 to 2³², at the cost of one. They are in the order that single ids
    /// are in. After a failure it is safe to call this again.
    ///
    /// A leased sequencer skips what is left of its block if the range does not fit.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future at worst leaves a gap.
    pub async fn next_range(&self, count: u64) -> Result<Range<u64>> {
        check_count("range", count)?;
        self.first_of(count).await.map(|first| first..first + count)
    }

    /// Takes `count` ids in a row, and gives the first.
    #[inline]
    async fn first_of(&self, count: u64) -> Result<u64> {
        let source = &self.source;
        let Some(blocks) = &self.blocks else {
            return shortcut((source, count), IdSource::take_all).await;
        };
        // Most calls wait for nothing, and a loop of them must still let other tasks run.
        coop::consume_budget().await;
        if let Err(error) = source.word.check() {
            Box::pin(source.follow_restart(error)).await?;
        }
        match blocks.take(count) {
            Some(first) => Ok(first),
            None => blocks.wait_for(count).await,
        }
    }
}

/// The end of `count` ids from `first` on, cut off at the last id.
#[inline(always)]
fn end_of(first: u64, count: u64) -> u64 {
    LAST_MARK.min(first.saturating_add(count))
}

fn check_count(what: &str, count: u64) -> Result<()> {
    if (1..=LARGEST_BLOCK).contains(&count) {
        return Ok(());
    }
    let message = format!("a {what} of {count} ids is refused: it must hold from 1 to 2^32");
    Err(Error::new(ErrorKind::InvalidInput, message))
}

impl IdSource {
    #[inline]
    fn is_exhausted(&self) -> bool {
        self.is_exhausted.load(Ordering::Relaxed)
    }

    #[cold]
    pub(super) fn exhausted(&self) -> Error {
        self.is_exhausted.store(true, Ordering::Relaxed);
        let message = format!(
            "the {} {:?} has no ids left: they end at 2^63, so that none can come round again",
            self.word.handle().kind,
            self.word.handle().name
        );
        Error::new(ErrorKind::ResourceExhausted, message).into_final()
    }

    /// Moves to the owner's new life, if that is what `error` is about and the ids go on there.
    async fn follow_restart(&self, error: Error) -> Result<()> {
        let handle = self.word.handle();
        let followed = match error.kind() == ErrorKind::OwnerRestarted && handle.follows_restarts()
        {
            true => handle.connected_binding().await.map(drop),
            false => Err(error),
        };
        match followed {
            Ok(()) => Ok(()),
            Err(error) => Err(handle.fail(error).await),
        }
    }

    /// The owner has to have reserved the ids before this. Only a sequence reserves any.
    #[inline(always)]
    fn end_to_vouch_for(&self, first: u64, count: u64) -> u64 {
        match self.is_sequence && first < LAST_MARK {
            true => end_of(first, count),
            false => 0,
        }
    }

    /// The first of exactly `count` ids.
    async fn take_all((source, count): (&Self, u64), tried: Option<Result<u64>>) -> Result<u64> {
        match source.take(count, tried).await? {
            ids if ids.end - ids.start < count => Err(source.exhausted()),
            ids => Ok(ids.start),
        }
    }

    /// At least one id, and at most `count`. It goes on from what the shortcut has `tried`.
    #[inline]
    pub(super) async fn take(&self, count: u64, tried: Option<Result<u64>>) -> Result<Range<u64>> {
        if tried.is_none() && self.is_exhausted() {
            return Err(after_yield(self.exhausted()).await);
        }
        // A counter has no limit, and whoever else uses it may mind an add that is applied twice.
        let rule = match self.is_sequence {
            true => Rule::REPEATABLE,
            false => Rule::OPERATION,
        };
        let end_to_vouch_for = |&first: &u64| self.end_to_vouch_for(first, count);
        let mut attempts = self.word.attempts(rule);
        let added = match attempts.resume(tried, end_to_vouch_for).await? {
            Some(first) => first,
            None => attempt!(
                attempts,
                |word| word.target.fetch_add(count).await,
                end_to_vouch_for
            )?,
        };
        match added {
            first @ ..LAST_MARK => Ok(first..end_of(first, count)),
            _ => Err(self.exhausted()),
        }
    }
}

/// A call that takes ids, and how many.
impl<'a> Call<'a> for (&'a IdSource, u64) {
    #[inline(always)]
    fn word(self) -> Option<&'a Word> {
        (!self.0.is_exhausted()).then_some(&self.0.word)
    }

    #[inline(always)]
    fn request(self) -> impl Request {
        request::fetch_add(self.1)
    }

    #[inline(always)]
    fn end(self, first: u64) -> Option<u64> {
        let (source, count) = self;
        let all_fit = first.saturating_add(count) <= LAST_MARK;
        all_fit.then(|| source.end_to_vouch_for(first, count))
    }
}

impl fmt::Debug for Sequencer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sequencer")
            .field("counter", self.source.word.handle())
            .field("block", &self.blocks.as_ref().map(|blocks| blocks.size))
            .finish()
    }
}
