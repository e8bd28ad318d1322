//! Handles to a peer's memory, and ordered batches of operations on them.

mod atomic;
mod backoff;
mod batch;
mod fences;
mod region;

pub use atomic::RemoteAtomicU64;
pub use batch::{Batch, Output, Outputs};
pub use region::RemoteRegion;
