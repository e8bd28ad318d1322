//! A [`Sequencer`] and a [`Mutex`] for processes on many hosts, made of plain 64-bit atomics.
//!
//! Both work on [named objects](crate::names), and the owner's CPU takes no part in them. **All their
//! state lives in the owner's memory, and goes with it:** their guarantees hold within one life of
//! the owner.
//!
//! ```
#![doc = doc_directory!()]
//! use tokio_rdma::sync::Sequencer;
//!
//! let ids = Sequencer::leased(client.open_counter("orders").await?, 1024).await?;
//! assert_eq!(ids.next_id().await?, 0);
//!
//! let guard = client.open_lock("ledger").await?.lock().await?;
//! println!("writing under token {}", guard.fencing_token());
//! guard.unlock().await?;
//! # Ok(()) }
//! ```

mod guard;
mod mutex;
mod protocol;
mod sequencer;
mod tenure;

pub use guard::MutexGuard;
pub use mutex::Mutex;
pub(crate) use mutex::OpenLocks;
pub(crate) use protocol::{TOKEN_LIMIT, free_lock};
pub use sequencer::Sequencer;
