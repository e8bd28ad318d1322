//! A [`Sequencer`] and a [`Mutex`] for processes on many hosts, made of plain 64-bit atomics.
//!
//! Both work on [named objects](crate::names). The owner's CPU takes no part in an id, or in a lock
//! that is free. Unless the directory has a [store](crate::names::Directory::with_store), **all their
//! state lives in the owner's memory**, and their guarantees hold until the owner restarts.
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

mod blocks;
mod mutex;
mod sequence;
mod sequencer;

pub use mutex::{Mutex, MutexGuard};
pub(crate) use mutex::{OpenLocks, OwnedLocks};
pub use sequencer::Sequencer;
