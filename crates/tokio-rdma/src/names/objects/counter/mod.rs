//! A named word.

mod doubtful;
pub(super) mod owner;

use std::fmt;
use std::sync::Arc;

use futures::{Stream, StreamExt, TryFutureExt, TryStreamExt};

use self::doubtful::{Source, Standing};
use super::shortcut::{Call, shortcut};
use crate::api::remote::{
    AtomicWord, RemoteAtomicU64, Request, Sealed, exchanged, impl_atomic_word, request,
};
use crate::base::error::Result;
use crate::names::client::Client;
use crate::names::client::attempt::{Rule, Tie, attempt};
use crate::names::client::follow::{Look, follow};
use crate::names::client::handle::Handle;
use crate::names::kind::Kind;
use crate::names::owner::directory::Directory;

/// A named `u64` in the owner's memory, with the methods and guarantees of [`RemoteAtomicU64`].
///
/// Clones are the same handle. It keeps working when its client
/// [reconnects](crate::names::ClientBuilder::reconnect). Give each task a clone of its own: tasks that
/// share one by reference contend for a mutex once the client has reconnected.
///
/// An operation counts only while the owner shows that nobody has replaced it. If its program stalls
/// for seconds, calls wait for it, up to the client's [timeout](crate::names::ClientBuilder::timeout).
///
/// ```
#[doc = doc_directory!()]
/// let orders = client.open_counter("orders").await?;
/// assert_eq!(orders.fetch_add(5).await?, 0);
/// assert_eq!(orders.compare_exchange(5, 9).await?, Ok(5));
///
/// directory.withdraw("orders").await?;
/// assert_eq!(orders.load().await.unwrap_err().kind(), tokio_rdma::ErrorKind::Withdrawn);
/// # Ok(()) }
/// ```
///
/// # Cancel safety
///
/// Dropping the future of any method is safe. An operation that has not been posted yet is
/// withdrawn; one that has is applied, and its result is lost.
#[derive(Clone)]
pub struct Counter {
    standing: Standing,
    /// Where the word is in its object.
    offset: usize,
    /// The owner's own handle keeps its directory from stopping.
    pub(super) directory: Option<Directory>,
}

pub(in crate::names::objects) type Word = Tie<RemoteAtomicU64>;

/// Calls a method of the remote word.
macro_rules! forward {
    ($self:ident.$method:ident($($argument:expr),*)) => {{
        // Without `Counter::word`, whose future would cost each operation some instructions.
        let word = match &$self.standing {
            Standing::Open(word) => word,
            Standing::Doubtful(doubtful) => doubtful.word().await?,
        };
        attempt!(word, Rule::OPERATION, |word| word.target.$method($($argument),*).await)
    }};
}

impl Directory {
    /// The owner's own handle to a counter. See [cancel safety](Self#cancel-safety).
    ///
    /// It works through the device, as [`SharedRegion::atomic_u64`](crate::SharedRegion::atomic_u64)
    /// does, and so is atomic with what clients do. If that connection ends, the next operation makes
    /// a new one. On a host with several devices, listen first: that picks the device.
    pub async fn open_counter(&self, name: &str) -> Result<Counter> {
        Ok(Counter {
            standing: Standing::open(Source::Owner(self.clone()), name).await?,
            offset: 0,
            directory: Some(self.clone()),
        })
    }

    /// As [`Client::set_counter`], for the owner.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the value may or may not be set.
    pub async fn set_counter(&self, name: &str, value: u64) -> Result<()> {
        match self.find(name, Kind::Counter)?.confirm(value).await? {
            true => Ok(()),
            false => self.open_counter(name).await?.store(value).await,
        }
    }
}

impl Client {
    /// Opens the counter called `name`. See [cancel safety](Self#cancel-safety).
    ///
    /// After a crash of an owner with a store it opens, but its operations fail as
    /// [`InDoubt`](crate::ErrorKind::InDoubt), with the last saved value in their text, until somebody calls
    /// [`set_counter`](Self::set_counter).
    /// Such a handle stands for the counter that has the name when its first operation gets through.
    pub async fn open_counter(&self, name: &str) -> Result<Counter> {
        Ok(Counter {
            standing: Standing::open(Source::Client(self.clone()), name).await?,
            offset: 0,
            directory: None,
        })
    }

    /// Sets the counter called `name` to `value`. If it was [in doubt](crate::ErrorKind::InDoubt), it can
    /// be used again. For any other counter this is a [`store`](Counter::store).
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the value may or may not be set.
    pub async fn set_counter(&self, name: &str, value: u64) -> Result<()> {
        match self.confirm(name, Kind::Counter, value).await? {
            true => Ok(()),
            false => self.open_counter(name).await?.store(value).await,
        }
    }
}

impl Counter {
    /// The name that it was opened by.
    pub fn name(&self) -> &str {
        match &self.standing {
            Standing::Open(word) => &word.handle().name,
            Standing::Doubtful(doubtful) => &doubtful.name,
        }
    }

    /// Adds `value`, and returns the value from *before* the add.
    /// See [cancel safety](Self#cancel-safety).
    #[inline]
    pub fn fetch_add(&self, value: u64) -> impl Future<Output = Result<u64>> + Send {
        self.run(request::fetch_add(value))
    }

    /// Subtracts `value`, and returns the prior value. See [cancel safety](Self#cancel-safety).
    #[inline]
    pub fn fetch_sub(&self, value: u64) -> impl Future<Output = Result<u64>> + Send {
        self.run(request::fetch_sub(value))
    }

    /// The value. Dropping the future changes nothing.
    #[inline]
    pub fn load(&self) -> impl Future<Output = Result<u64>> + Send {
        self.run(request::load())
    }

    /// Stores `new` if the value is `current`. Returns the prior value: as `Ok` if it was
    /// `current`, and else as `Err`. See [cancel safety](Self#cancel-safety).
    pub async fn compare_exchange(&self, current: u64, new: u64) -> Result<Result<u64, u64>> {
        let prior = self.run(request::compare_exchange(current, new)).await?;
        Ok(exchanged(prior, current))
    }

    /// Replaces the value with what `update` makes of it, which it may be asked more than once.
    /// Returns the prior value: as `Ok`, or as `Err` if `update` gave `None`.
    /// See [cancel safety](Self#cancel-safety).
    pub async fn try_update(
        &self,
        mut update: impl FnMut(u64) -> Option<u64>,
    ) -> Result<Result<u64, u64>> {
        forward!(self.update("try_update", &mut update))
    }

    /// [`try_update`](Self::try_update) by its older name in `std`. See [cancel safety](Self#cancel-safety).
    pub async fn fetch_update(
        &self,
        mut update: impl FnMut(u64) -> Option<u64>,
    ) -> Result<Result<u64, u64>> {
        forward!(self.update("fetch_update", &mut update))
    }

    /// Stores `value`, and returns the prior value. See [cancel safety](Self#cancel-safety).
    pub async fn swap(&self, value: u64) -> Result<u64> {
        forward!(self.swap(value))
    }

    /// Stores `value`. See [cancel safety](Self#cancel-safety).
    pub async fn store(&self, value: u64) -> Result<()> {
        forward!(self.store(value))
    }

    /// Bitwise "and" with `value`. Returns the prior value. See [cancel safety](Self#cancel-safety).
    pub async fn fetch_and(&self, value: u64) -> Result<u64> {
        forward!(self.fetch_and(value))
    }

    /// Bitwise "or" with `value`. Returns the prior value. See [cancel safety](Self#cancel-safety).
    pub async fn fetch_or(&self, value: u64) -> Result<u64> {
        forward!(self.fetch_or(value))
    }

    /// Bitwise "xor" with `value`. Returns the prior value. See [cancel safety](Self#cancel-safety).
    pub async fn fetch_xor(&self, value: u64) -> Result<u64> {
        forward!(self.fetch_xor(value))
    }

    /// Raises it to at least `value`. Returns the prior value. See [cancel safety](Self#cancel-safety).
    pub async fn fetch_max(&self, value: u64) -> Result<u64> {
        forward!(self.fetch_max(value))
    }

    /// Lowers it to at most `value`. Returns the prior value. See [cancel safety](Self#cancel-safety).
    pub async fn fetch_min(&self, value: u64) -> Result<u64> {
        forward!(self.fetch_min(value))
    }

    /// The word on the present connection, for a [`Batch`](crate::Batch) or a
    /// [`Pipeline`](crate::Pipeline). Dropping the future changes nothing.
    ///
    /// That handle follows no reconnection and hears of no withdrawal. The owner keeps the memory
    /// for it. Its connection is closed once an owner with a store no longer shows that it leads.
    pub async fn remote(&self) -> Result<RemoteAtomicU64> {
        self.word().await?.lend().await?.atomic_u64(self.offset)
    }

    /// Waits until the value meets `condition`, and gives that value.
    ///
    /// It sees the present value and then the latest after each change, as [`watch`](Self::watch)
    /// does. So prefer a condition that stays true, such as `>=`, to one that a value may pass by.
    ///
    /// ```
    #[doc = doc_directory!()]
    /// let orders = client.open_counter("orders").await?;
    /// let (seen, _) = tokio::try_join!(orders.wait_for(|n| n >= 3), orders.fetch_add(5))?;
    /// assert_eq!(seen, 5);
    /// # Ok(()) }
    /// ```
    ///
    /// # Cancel safety
    ///
    /// Dropping the future changes nothing.
    pub async fn wait_for(&self, mut condition: impl FnMut(u64) -> bool) -> Result<u64> {
        let mut values = self.watch();
        loop {
            let value = values.try_next().await?;
            let value = value.expect("it ends only after an error");
            if condition(value) {
                return Ok(value);
            }
        }
    }

    /// The present value, and then the latest after each change, whoever has made that.
    ///
    /// It may skip values, and never gives the same one twice in a row. The owner tells it of a
    /// change, so it sends nothing while it waits. It polls every 10 ms instead if this is
    /// the word of a [`Region`](crate::names::Region).
    ///
    /// It goes on across [reconnects](crate::names::ClientBuilder::reconnect). An error ends it, unless the
    /// client reconnects and the error [can pass](crate::Error::is_retryable), as when no owner has been found
    /// in time. Dropping the future of `next` loses nothing.
    pub fn watch(&self) -> impl Stream<Item = Result<u64>> + Send + Unpin + use<> {
        let counter = self.clone();
        let following = async move {
            let handle = Arc::clone(counter.word().await?.handle());
            Ok(follow(&handle, move |seen| {
                let counter = counter.clone();
                async move {
                    let number = counter.look().await?;
                    Ok(Look {
                        number,
                        news: Vec::from_iter((seen != Some(number)).then_some(number)),
                        has_more: false,
                    })
                }
            }))
        };
        following.try_flatten_stream().boxed()
    }
}

impl Sealed for Counter {}

impl AtomicWord for Counter {
    impl_atomic_word!();

    fn remote(&self) -> impl Future<Output = Result<RemoteAtomicU64>> + Send {
        Self::remote(self)
    }
}

impl Counter {
    /// The word at `offset` in the object of `handle`. `directory` has opened that, unless a client has.
    pub(super) fn new(
        handle: &Arc<Handle>,
        offset: usize,
        directory: Option<&Directory>,
    ) -> Result<Self> {
        Ok(Self {
            standing: Standing::Open(word_of(handle, offset)?),
            offset,
            directory: directory.cloned(),
        })
    }

    pub(super) async fn word(&self) -> Result<&Word> {
        match &self.standing {
            Standing::Open(word) => Ok(word),
            Standing::Doubtful(doubtful) => doubtful.word().await,
        }
    }

    /// Runs one atomic, and gives the prior value.
    #[inline(always)]
    fn run(&self, request: impl Request) -> impl Future<Output = Result<u64>> + Send {
        shortcut(
            (self, request),
            move |(counter, request), tried| async move {
                let mut attempts = counter.word().await?.attempts(Rule::OPERATION);
                match attempts.resume(tried, |_| 0).await? {
                    Some(prior) => Ok(prior),
                    None => attempt!(attempts, |word| word.target.run(request).await),
                }
            },
        )
    }

    /// A load that is repeated if the connection ends under it.
    pub(super) async fn look(&self) -> Result<u64> {
        let word = self.word().await?;
        attempt!(word, Rule::REPEATABLE, |word| word.target.load().await)
    }
}

impl<'a, R: Request> Call<'a> for (&'a Counter, R) {
    #[inline(always)]
    fn word(self) -> Option<&'a Word> {
        match &self.0.standing {
            Standing::Open(word) => Some(word),
            Standing::Doubtful(_) => None,
        }
    }

    #[inline(always)]
    fn request(self) -> impl Request {
        self.1
    }

    #[inline(always)]
    fn end(self, _: u64) -> Option<u64> {
        Some(0)
    }
}

fn word_of(handle: &Arc<Handle>, offset: usize) -> Result<Word> {
    Tie::new(handle, move |binding| binding.parts[0].atomic_u64(offset))
}

impl fmt::Debug for Counter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.standing {
            Standing::Open(word) => write!(f, "Counter({:?})", word.handle()),
            Standing::Doubtful(doubtful) => write!(f, "Counter({:?})", doubtful.name),
        }
    }
}
