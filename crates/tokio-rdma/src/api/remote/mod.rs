//! Handles to a peer's memory, and ordered batches of operations on them.

mod atomic;
mod batch;
mod fences;
mod output;
mod pipeline;
mod region;
pub(crate) mod request;
mod word;

pub use atomic::RemoteAtomicU64;
pub(crate) use atomic::exchanged;
pub use batch::Batch;
pub use output::{IntoOutputs, Output, Outputs};
pub use pipeline::Pipeline;
pub use region::RemoteRegion;
pub(crate) use request::Request;
pub use word::AtomicWord;
pub(crate) use word::{Sealed, impl_atomic_word, word_methods};

/// What [`RemoteRegion::keeping`] was given.
type Keeper = std::sync::Arc<dyn std::any::Any + Send + Sync>;
