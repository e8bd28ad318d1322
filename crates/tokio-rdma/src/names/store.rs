//! What a directory needs of the place in which it outlives its owner.

use std::time::Duration;

use futures::future::BoxFuture;
use tokio::time::{sleep, timeout};

use crate::base::error::{Error, ErrorKind, Result};
use crate::base::metrics;

pub(crate) const DEFAULT_VALIDITY: Duration = Duration::from_secs(3);
pub(crate) const DEFAULT_RESERVE: u64 = 1 << 20;

/// A durable map with an election, in which a [`Directory`](super::Directory) outlives its owner.
///
/// One value stands for one *life* of an owner. Of all values on the same data at most one *leads*
/// at a time, and one that has lost the lead never regains it. Dropping a value must let another
/// lead, sooner or later.
///
/// Keys are UTF-8 of up to 270 bytes, and values are up to 100 bytes that only the library reads.
/// Calls overlap, and any future may be dropped. Give failures the kind
/// [`StoreFailed`](ErrorKind::StoreFailed).
pub trait Store: Send + Sync + 'static {
    /// Waits until this value leads. It is called once, before all else, and a failure is final.
    fn lead(&self) -> impl Future<Output = Result<()>> + Send;

    /// Gives true only if this value still led at some moment during the call, and false if it has
    /// lost the lead. It is called three times in each [`validity`](Self::validity).
    fn confirm(&self) -> impl Future<Output = Result<bool>> + Send;

    /// The value of `key`. It shows every write that has succeeded, and none that a crash can undo.
    fn load(&self, key: &str) -> impl Future<Output = Result<Option<Vec<u8>>>> + Send;

    /// Stores `new` if `key` has the value `current`, in one step, and says whether it did. It gives
    /// true only once no crash can undo the write.
    ///
    /// A value that no longer leads must write nothing, and fail. After any other failure the write
    /// may have been made, or may yet be.
    fn compare_and_set(
        &self,
        key: &str,
        current: Option<&[u8]>,
        new: &[u8],
    ) -> impl Future<Output = Result<bool>> + Send;

    /// Gives up the lead, so that the next life need not wait. It ends an orderly stop.
    fn resign(&self) -> impl Future<Output = Result<()>> + Send;

    /// How long clients may trust this life after a confirmation, from 100 ms to 1 hour. The default
    /// is 3 s.
    ///
    /// After a crash the next life waits that long, and a sixteenth more. A pause of the owner, a
    /// client or the store that lasts over a third of it can hold up ids and end leases.
    fn validity(&self) -> Duration {
        DEFAULT_VALIDITY
    }

    /// The fewest ids that one write sets aside, from 1 to 2⁴⁰. The default is 2²⁰.
    ///
    /// A restart skips those that are unused. A busy sequence sets more aside, so that it needs about
    /// one write in a second.
    fn reserve(&self) -> u64 {
        DEFAULT_RESERVE
    }
}

/// How long one call of a store may take. Waiting for the lead has no limit.
const CALL_TIMEOUT: Duration = Duration::from_secs(10);

/// A [`Store`] that leads, with time limits and retries. Call it in a task.
pub(super) struct LeadingStore {
    store: Box<dyn Erased>,
    /// Before each new try of a read or a write. They span a confirmation, at which a store may find
    /// another server.
    pauses: [Duration; 3],
}

impl LeadingStore {
    pub(super) async fn lead(store: impl Store) -> Result<Self> {
        store.lead().await.map_err(Error::into_final)?;
        Ok(Self {
            pauses: [64, 8, 3].map(|share| store.validity() / share),
            store: Box::new(store),
        })
    }

    pub(super) async fn confirm(&self) -> Result<bool> {
        in_time(self.store.confirm()).await
    }

    pub(super) async fn load(&self, key: &str) -> Result<Option<Vec<u8>>> {
        self.retrying(|| self.store.load(key)).await
    }

    /// Like `compare_and_set`, and gives true also if an earlier try has made the write. That needs
    /// a `new` which no other writer could have made.
    pub(super) async fn replace(&self, key: &str, old: Option<&[u8]>, new: &[u8]) -> Result<bool> {
        Ok(self
            .retrying(|| self.store.compare_and_set(key, old, new))
            .await?
            || self.load(key).await?.as_deref() == Some(new))
    }

    pub(super) async fn resign(&self) -> Result<()> {
        in_time(self.store.resign()).await
    }

    async fn retrying<'a, T>(&self, call: impl Fn() -> BoxFuture<'a, Result<T>>) -> Result<T> {
        for pause in self.pauses {
            match in_time(call()).await {
                Ok(answer) => return Ok(answer),
                Err(error) => tracing::debug!(%error, "a call of the store failed"),
            }
            sleep(pause).await;
        }
        in_time(call()).await
    }
}

async fn in_time<T>(call: BoxFuture<'_, Result<T>>) -> Result<T> {
    let answer = timeout(CALL_TIMEOUT, call).await.unwrap_or_else(|_| {
        let message = format!("the store has not answered in {CALL_TIMEOUT:?}");
        Err(Error::new(ErrorKind::StoreFailed, message))
    });
    answer.inspect_err(|_| metrics::count("tokio_rdma_store_failures_total"))
}

/// [`Store`] in a form that can be boxed.
trait Erased: Send + Sync {
    fn confirm(&self) -> BoxFuture<'_, Result<bool>>;
    fn load<'a>(&'a self, key: &'a str) -> BoxFuture<'a, Result<Option<Vec<u8>>>>;
    fn compare_and_set<'a>(
        &'a self,
        key: &'a str,
        current: Option<&'a [u8]>,
        new: &'a [u8],
    ) -> BoxFuture<'a, Result<bool>>;
    fn resign(&self) -> BoxFuture<'_, Result<()>>;
}

impl<S: Store> Erased for S {
    fn confirm(&self) -> BoxFuture<'_, Result<bool>> {
        Box::pin(Store::confirm(self))
    }

    fn load<'a>(&'a self, key: &'a str) -> BoxFuture<'a, Result<Option<Vec<u8>>>> {
        Box::pin(Store::load(self, key))
    }

    fn compare_and_set<'a>(
        &'a self,
        key: &'a str,
        current: Option<&'a [u8]>,
        new: &'a [u8],
    ) -> BoxFuture<'a, Result<bool>> {
        Box::pin(Store::compare_and_set(self, key, current, new))
    }

    fn resign(&self) -> BoxFuture<'_, Result<()>> {
        Box::pin(Store::resign(self))
    }
}
