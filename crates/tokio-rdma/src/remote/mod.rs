//! Handles to a peer's memory, and ordered batches of operations on them.

mod atomic;
mod backoff;
mod batch;
mod fences;
mod output;
mod region;

pub use atomic::RemoteAtomicU64;
pub use batch::Batch;
pub use output::{IntoOutputs, Output, Outputs};
pub use region::RemoteRegion;

/// What keeps the owner from reusing the memory of a named region, while a handle can reach it.
type Keeper = std::sync::Arc<dyn std::fmt::Debug + Send + Sync>;
