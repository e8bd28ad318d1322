//! The Tokio scheduler that a load runs on, which every figure is labelled with.

use std::num::NonZeroUsize;
use std::{fmt, io};

use tokio::runtime::{Builder, Runtime};

/// The current-thread scheduler, or the multi-thread one with this many workers.
#[derive(Clone, Copy, Debug, Default)]
pub struct Scheduler(pub Option<NonZeroUsize>);

impl Scheduler {
    /// Starts a runtime with this scheduler.
    pub fn start(self) -> io::Result<Runtime> {
        let Some(workers) = self.0 else {
            return Builder::new_current_thread().enable_all().build();
        };
        let mut builder = Builder::new_multi_thread();
        builder.worker_threads(workers.get()).enable_all().build()
    }
}

impl fmt::Display for Scheduler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.map(NonZeroUsize::get) {
            None => f.write_str("current-thread"),
            Some(1) => f.write_str("1 worker"),
            Some(workers) => write!(f, "{workers} workers"),
        }
    }
}
