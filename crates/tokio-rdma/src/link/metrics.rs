//! Statistics as counters of the `metrics` crate.

use std::mem;
use std::sync::{Arc, OnceLock};

use metrics::{Key, Label, Level, Metadata, with_recorder};

use crate::base::mutex::Mutex;
use crate::base::stats::Stats;
use crate::queue::Queue;

static METADATA: Metadata<'_> = Metadata::new(module_path!(), Level::INFO, Some(module_path!()));

/// Reports one connection's counts as increments, so that the recorder sums over connections.
#[derive(Debug)]
pub(super) struct Exporter {
    queue: Arc<Queue>,
    device: Arc<str>,
    published: Mutex<Stats>,
    /// The key of each count is made once, since `counter!` would allocate at every tick.
    keys: [OnceLock<Box<Key>>; Stats::COUNTS],
}

impl Exporter {
    pub(super) fn new(queue: Arc<Queue>, device: &str) -> Self {
        Self {
            queue,
            device: device.into(),
            published: Mutex::default(),
            keys: Default::default(),
        }
    }

    pub(super) fn publish(&self) {
        let (mut before, mut now) = {
            let mut published = self.published.lock();
            let now = self.queue.stats();
            (mem::replace(&mut *published, now.clone()), now)
        };
        let counts = now.counts().into_iter().zip(before.counts());
        for (((name, now), (_, before)), key) in counts.zip(&self.keys) {
            if now > before {
                let device = || vec![Label::new("device", Arc::clone(&self.device))];
                let key = key.get_or_init(|| Box::new(Key::from_parts(name, device())));
                with_recorder(|recorder| recorder.register_counter(key, &METADATA))
                    .increment(*now - *before);
            }
        }
    }
}
