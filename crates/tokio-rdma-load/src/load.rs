//! Running tasks, and counting and timing what they do.

use std::panic::resume_unwind;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::{Error, Operation};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);
/// How many latencies a task gathers before it takes the histogram's lock.
const SAMPLES_PER_LOCK: usize = 64;

/// How much to do, and what to record.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Load {
    operations: u64,
    duration: Duration,
    latency: bool,
}

/// How far a load has come.
#[derive(Clone, Copy, Debug)]
pub struct Progress {
    /// Operations that are done.
    pub operations: u64,
    /// Time since the start.
    pub elapsed: Duration,
    /// From 0 to 1.
    pub fraction: f64,
}

/// What a load did.
#[derive(Debug)]
pub struct Report<O> {
    /// Operations of all tasks together.
    pub operations: u64,
    /// From the start of the first to the end of the last.
    pub elapsed: Duration,
    /// How many nanoseconds each took. Empty without [`Load::with_latency`].
    pub latency: Histogram<u64>,
    /// The tasks' operations, in their first order, with whatever they have noted.
    pub tasks: Vec<O>,
}

struct Shared {
    stop: AtomicBool,
    /// Each task's count.
    done: Box<[CacheLine]>,
    latency: Mutex<Histogram<u64>>,
}

#[derive(Default)]
#[repr(align(128))]
struct CacheLine(AtomicU64);

impl Load {
    /// This many operations in all, shared evenly among the tasks.
    pub fn operations(operations: u64) -> Self {
        Self {
            operations,
            duration: Duration::MAX,
            latency: false,
        }
    }

    /// As many as fit into `duration`, and at least one for each task. None is cancelled.
    pub fn lasting(duration: Duration) -> Self {
        Self {
            duration,
            ..Self::operations(u64::MAX)
        }
    }

    /// Times each operation too. Without this, no task reads the clock.
    pub fn with_latency(self) -> Self {
        Self {
            latency: true,
            ..self
        }
    }

    /// Spawns a task for each of `tasks`, and calls `progress` ten times a second and at the end.
    /// The first error ends the load.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future aborts the tasks.
    pub async fn run<O: Operation>(
        self,
        tasks: impl IntoIterator<Item = O>,
        mut progress: impl FnMut(Progress),
    ) -> Result<Report<O>, Error> {
        let tasks = Vec::from_iter(tasks);
        let count = tasks.len() as u64;
        let shared = Arc::new(Shared {
            stop: AtomicBool::new(false),
            done: tasks.iter().map(|_| CacheLine::default()).collect(),
            latency: Mutex::new(Histogram::new(3).expect("three digits are allowed")),
        });

        let start = Instant::now();
        let mut running = JoinSet::new();
        for (index, operation) in tasks.into_iter().enumerate() {
            let extra = (index as u64) < self.operations % count;
            let share = self.operations / count + u64::from(extra);
            running.spawn(self.work(operation, index, share, Arc::clone(&shared)));
        }
        let mut finished = Vec::with_capacity(running.len());
        loop {
            let left = self.duration.saturating_sub(start.elapsed());
            shared.stop.store(left.is_zero(), Relaxed);
            let wait = match left {
                Duration::ZERO => PROGRESS_INTERVAL,
                left => left.min(PROGRESS_INTERVAL),
            };
            match timeout(wait, running.join_next()).await {
                Ok(Some(Ok(result))) => finished.push(*result.map_err(|error| *error)?),
                Ok(Some(Err(error))) => resume_unwind(error.into_panic()),
                Ok(None) => break,
                Err(_) => progress(self.progress(&shared, start)),
            }
        }
        let end = self.progress(&shared, start);
        progress(end);

        finished.sort_by_key(|&(index, _)| index);
        let latency = shared.latency.lock();
        Ok(Report {
            operations: end.operations,
            elapsed: end.elapsed,
            latency: latency.unwrap_or_else(PoisonError::into_inner).clone(),
            tasks: finished.into_iter().map(|(_, task)| task).collect(),
        })
    }

    /// Its output is boxed, because Tokio copies that in each poll, pending or not.
    async fn work<O: Operation>(
        self,
        mut operation: O,
        index: usize,
        share: u64,
        shared: Arc<Shared>,
    ) -> Result<Box<(usize, O)>, Box<Error>> {
        let counter = &shared.done[index].0;
        let mut samples = Vec::new();
        for done in 0..share {
            let start = self.latency.then(Instant::now);
            operation.run().await?;
            if let Some(start) = start {
                samples.push(start.elapsed());
                if samples.len() == SAMPLES_PER_LOCK {
                    shared.record(&mut samples);
                }
            }
            counter.store(done + 1, Relaxed);
            if shared.stop.load(Relaxed) {
                break;
            }
        }
        shared.record(&mut samples);
        Ok(Box::new((index, operation)))
    }

    fn progress(self, shared: &Shared, start: Instant) -> Progress {
        let elapsed = start.elapsed();
        let operations: u64 = shared.done.iter().map(|done| done.0.load(Relaxed)).sum();
        let by_count = operations as f64 / self.operations as f64;
        let by_time = elapsed.div_duration_f64(self.duration);
        Progress {
            operations,
            elapsed,
            fraction: by_count.max(by_time).min(1.0),
        }
    }
}

impl Shared {
    fn record(&self, samples: &mut Vec<Duration>) {
        let mut latency = self.latency.lock().unwrap_or_else(PoisonError::into_inner);
        for sample in samples.drain(..) {
            let nanos = u64::try_from(sample.as_nanos()).unwrap_or(u64::MAX);
            // Only `record` makes the histogram grow.
            if latency.record(nanos).is_err() {
                latency.saturating_record(nanos);
            }
        }
    }
}

impl<O> Report<O> {
    /// Operations a second.
    pub fn rate(&self) -> f64 {
        self.operations as f64 / self.elapsed.as_secs_f64().max(1e-9)
    }

    /// The latency that this fraction of the operations kept to: 0.5 for the median, 1 for the longest.
    pub fn quantile(&self, fraction: f64) -> Duration {
        Duration::from_nanos(self.latency.value_at_quantile(fraction))
    }
}
