//! A named word.

use std::fmt;
use std::sync::Arc;

use super::handle::{Binding, Handle, attempt};
use crate::api::remote::RemoteAtomicU64;
use crate::base::error::Result;

/// A named `u64` in the owner's memory, with the methods and guarantees of [`RemoteAtomicU64`].
///
/// Clones are the same handle. It keeps working when its client
/// [reconnects](super::ClientBuilder::reconnect).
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
    handle: Arc<Handle>,
    part: usize,
    offset: usize,
}

/// Calls a method of the word.
macro_rules! forward {
    ($self:ident.$method:ident($($argument:expr),*)) => {
        attempt!($self.handle, |binding| $self.word(&binding)?.$method($($argument),*).await)
    };
}

impl Counter {
    pub(super) fn new(handle: Arc<Handle>, part: usize, offset: usize) -> Self {
        Self {
            handle,
            part,
            offset,
        }
    }

    #[inline]
    fn word(&self, binding: &Binding) -> Result<RemoteAtomicU64> {
        binding.parts[self.part].atomic_u64(self.offset)
    }

    /// The name that it was opened by.
    pub fn name(&self) -> &str {
        &self.handle.name
    }

    /// Adds `value`, and returns the value from *before* the add.
    /// See [cancel safety](Self#cancel-safety).
    #[inline]
    pub async fn fetch_add(&self, value: u64) -> Result<u64> {
        forward!(self.fetch_add(value))
    }

    /// Subtracts `value`, and returns the prior value. See [cancel safety](Self#cancel-safety).
    pub async fn fetch_sub(&self, value: u64) -> Result<u64> {
        forward!(self.fetch_sub(value))
    }

    /// The value. Dropping the future changes nothing.
    pub async fn load(&self) -> Result<u64> {
        forward!(self.load())
    }

    /// Stores `new` if the value is `current`. Returns the prior value: as `Ok` if it was
    /// `current`, and else as `Err`. See [cancel safety](Self#cancel-safety).
    pub async fn compare_exchange(&self, current: u64, new: u64) -> Result<Result<u64, u64>> {
        forward!(self.compare_exchange(current, new))
    }

    /// Replaces the value with what `update` makes of it, which it may be asked more than once.
    /// Returns the prior value: as `Ok`, or as `Err` if `update` gave `None`.
    /// See [cancel safety](Self#cancel-safety).
    pub async fn try_update(
        &self,
        mut update: impl FnMut(u64) -> Option<u64>,
    ) -> Result<Result<u64, u64>> {
        forward!(self.try_update(&mut update))
    }

    /// [`try_update`](Self::try_update) by its older name in `std`. See [cancel safety](Self#cancel-safety).
    pub async fn fetch_update(
        &self,
        mut update: impl FnMut(u64) -> Option<u64>,
    ) -> Result<Result<u64, u64>> {
        forward!(self.fetch_update(&mut update))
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

    /// Fails if the object is known to be gone.
    pub(crate) fn check(&self) -> Result<()> {
        self.handle.check()
    }

    /// Whether the end of its connection is not the end of the handle.
    pub(crate) fn reconnects(&self) -> bool {
        self.handle.reconnects()
    }

    pub(crate) fn is_stranded(&self) -> bool {
        self.handle.is_stranded()
    }

    /// Waits until the object is withdrawn or the connection in use ends.
    pub(crate) async fn interrupted(&self) {
        if let Ok(binding) = self.handle.binding() {
            binding.fate.wait().await;
        }
    }
}

impl fmt::Debug for Counter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Counter({:?})", self.handle)
    }
}
