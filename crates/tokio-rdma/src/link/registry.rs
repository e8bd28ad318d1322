//! The statistics of all an endpoint's connections.

use std::sync::Arc;

use slab::Slab;

#[cfg(feature = "metrics")]
use super::metrics::Exporter;
use crate::base::mutex::Mutex;
use crate::base::stats::Stats;
use crate::queue::Queue;

/// Sums the connections' own counts when it is asked, so that counting shares no memory between them.
#[derive(Debug, Default)]
pub(crate) struct StatsRegistry(Mutex<Entries>);

#[derive(Debug, Default)]
struct Entries {
    live: Slab<Arc<Queue>>,
    /// The sum over the connections that have ended.
    ended: Stats,
}

impl StatsRegistry {
    pub(super) fn register(self: &Arc<Self>, queue: &Arc<Queue>, device: &str) -> StatsHandle {
        #[cfg(not(feature = "metrics"))]
        let _ = device;
        StatsHandle {
            key: self.0.lock().live.insert(Arc::clone(queue)),
            registry: Arc::clone(self),
            #[cfg(feature = "metrics")]
            exporter: Exporter::new(Arc::clone(queue), device),
        }
    }

    pub(crate) fn total(&self) -> Stats {
        let entries = self.0.lock();
        let mut total = entries.ended.clone();
        for (_, queue) in &entries.live {
            total.add(queue.stats());
        }
        total
    }
}

/// One connection's entry in a [`StatsRegistry`].
#[derive(Debug)]
pub(crate) struct StatsHandle {
    registry: Arc<StatsRegistry>,
    key: usize,
    #[cfg(feature = "metrics")]
    exporter: Exporter,
}

impl StatsHandle {
    /// Reports what is new to the `metrics` recorder, if that feature is on.
    pub(super) fn publish(&self) {
        #[cfg(feature = "metrics")]
        self.exporter.publish();
    }
}

impl Drop for StatsHandle {
    fn drop(&mut self) {
        self.publish();
        let mut entries = self.registry.0.lock();
        let queue = entries.live.remove(self.key);
        entries.ended.add(queue.stats());
        // If this is the queue's last handle, its buffers are dropped after the lock is released.
        drop(entries);
    }
}
