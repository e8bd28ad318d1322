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

/// What [`RemoteRegion::keeping`] was given.
type Keeper = std::sync::Arc<dyn std::any::Any + Send + Sync>;
