//! Compiles `names` and `sync` outside their crate, which fails if they need more than its public API.

use tokio_rdma::*;

macro_rules! doc_directory {
    () => {
        ""
    };
}

mod lock {
    pub(crate) use parking_lot::Mutex;
}
#[path = "../../src/names/mod.rs"]
pub mod names;
#[path = "../../src/sync/mod.rs"]
pub mod sync;
