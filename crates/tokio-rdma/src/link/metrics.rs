//! Statistics as counters of the `metrics` crate.

use std::mem;
use std::sync::Arc;

use metrics::counter;

use crate::base::mutex::Mutex;
use crate::base::stats::Stats;
use crate::queue::Queue;

/// Reports one connection's counts as increments, so that the recorder sums over connections.
#[derive(Debug)]
pub(super) struct Exporter {
    queue: Arc<Queue>,
    device: Arc<str>,
    published: Mutex<Stats>,
}

impl Exporter {
    pub(super) fn new(queue: Arc<Queue>, device: &str) -> Self {
        Self {
            queue,
            device: device.into(),
            published: Mutex::default(),
        }
    }

    pub(super) fn publish(&self) {
        let (mut before, mut now) = {
            let mut published = self.published.lock();
            let now = self.queue.stats();
            (mem::replace(&mut *published, now.clone()), now)
        };
        for ((name, now), (_, before)) in now.counts().into_iter().zip(before.counts()) {
            if now > before {
                counter!(name, "device" => Arc::clone(&self.device)).increment(*now - *before);
            }
        }
    }
}
