//! A yield that leaves idle workers asleep.
//!
//! Where there are several workers, each of Tokio's own yields rouses an idle one. That is a system
//! call, and costs a caller that [polls for itself](super::self_poll) a quarter of its rate. But a task
//! that is woken by one whose budget is spent goes to the back of the run queue with no such call. So
//! the caller wakes an *usher*, which runs next, wakes the caller, and spends its own budget.
//!
//! All that takes less time than the request needs for its round trip, so a caller does it for each
//! operation. Tokio then polls for I/O as it does between any busy tasks. Nothing but speed depends on
//! how Tokio schedules.

mod backoff;

use std::future::poll_fn;
use std::hint;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use tokio::runtime::RuntimeMetrics;
use tokio::sync::mpsc;
use tokio::task::coop;

pub(super) use self::backoff::Backoff;
use super::self_poll::thread_number;
use crate::base::panic::catch_panic;

/// More than the budget that Tokio gives a task.
const BUDGET: usize = 256;

/// About how long an idle worker takes to wake up.
const HOLD: Duration = Duration::from_micros(25);
const AWAKE: usize = usize::MAX;

/// How many [`PollingWorker`]s there are, on any runtime.
static POLLING_WORKERS: AtomicUsize = AtomicUsize::new(0);

/// Stands for a worker whose driver is awake. That worker seldom looks for a task to steal.
#[derive(Debug)]
pub(super) struct PollingWorker(());

impl PollingWorker {
    pub(super) fn new() -> Self {
        POLLING_WORKERS.fetch_add(1, Relaxed);
        Self(())
    }
}

impl Drop for PollingWorker {
    fn drop(&mut self) {
        POLLING_WORKERS.fetch_sub(1, Relaxed);
    }
}

/// The handle of one worker's usher. Dropping it ends that task.
#[derive(Debug)]
pub(super) struct Usher {
    errands: mpsc::Sender<Errand>,
    /// The number of the thread on which the task has gone to sleep, or [`AWAKE`].
    asleep_on: Arc<AtomicUsize>,
    metrics: RuntimeMetrics,
}

#[derive(Debug)]
enum Errand {
    Requeue(Guest),
    /// To keep the worker from its run queue, so that an idle one can steal from that.
    Hold,
    /// Nothing but being woken, which brings the task to the sender's worker.
    Come,
}

/// A task that is woken when this is dropped, also by a runtime that ends.
#[derive(Debug)]
struct Guest(Waker);

impl Drop for Guest {
    fn drop(&mut self) {
        catch_panic(|| self.0.wake_by_ref());
    }
}

impl Usher {
    /// An usher, and the task that the caller must spawn on the runtime of `metrics`.
    pub(super) fn new(metrics: RuntimeMetrics) -> (Self, impl Future<Output = ()> + Send) {
        let (errands, mut inbox) = mpsc::channel(1);
        let asleep_on = Arc::new(AtomicUsize::new(AWAKE));
        let place = Arc::clone(&asleep_on);
        let task = poll_fn(move |cx| {
            while let Poll::Ready(errand) = inbox.poll_recv(cx) {
                match errand {
                    Some(Errand::Requeue(guest)) => drop(guest),
                    Some(Errand::Hold) => hold_worker(),
                    Some(Errand::Come) => {}
                    None => return Poll::Ready(()),
                }
            }
            // Without budget it does not sleep on its channel: Tokio has it yield.
            if coop::has_budget_remaining() {
                place.store(thread_number(), Relaxed);
            }
            for _ in (0..BUDGET).take_while(|_| coop::has_budget_remaining()) {
                let _ = coop::poll_proceed(cx).map(|unit| unit.made_progress());
            }
            Poll::Pending
        });
        (
            Self {
                errands,
                asleep_on,
                metrics,
            },
            task,
        )
    }

    /// Whether a worker is awake that may steal a guest from the run queue. That one would then run
    /// the guest beside its own task, and leave the guest's worker idle.
    pub(super) fn fears_theft(&self) -> bool {
        let workers = 0..self.metrics.num_workers();
        // Tokio counts both going to sleep and waking up.
        let changes = |&worker: &usize| self.metrics.worker_park_unpark_count(worker);
        let is_awake = |worker: &usize| changes(worker).is_multiple_of(2);
        let harmless = 1 + POLLING_WORKERS.load(Relaxed);
        workers.filter(is_awake).nth(harmless).is_some()
    }

    /// Has `waker` woken once its task has yielded. False if the caller has to yield in another way.
    pub(super) fn requeue(&self, waker: &Waker) -> bool {
        self.send(|| Errand::Requeue(Guest(waker.clone())))
    }

    /// Like [`requeue`](Self::requeue), but it offers the task to an idle worker. Tokio cannot steal a
    /// neighbour that is in its yield, so the two would otherwise share this worker for ever.
    pub(super) fn send_away(&self, waker: &Waker) -> bool {
        let is_held = self.send(|| Errand::Hold);
        if is_held {
            waker.wake_by_ref();
        }
        is_held
    }

    fn send(&self, errand: impl FnOnce() -> Errand) -> bool {
        // One that is awake may be stuck behind a task that blocks its worker.
        let thread = self.asleep_on.swap(AWAKE, Relaxed);
        if thread == AWAKE {
            return false;
        }
        // Only a thread that has run the task is known to be a worker, which will run it next.
        let is_taken = thread == thread_number();
        let errand = if is_taken { errand() } else { Errand::Come };
        self.errands.try_send(errand).is_ok() && is_taken && !self.errands.is_closed()
    }
}

fn hold_worker() {
    let start = Instant::now();
    while start.elapsed() < HOLD {
        hint::spin_loop();
    }
}

#[cfg(test)]
mod tests {
    use std::task::Wake;
    use std::thread;

    use futures::FutureExt;
    use tokio::runtime::Builder;

    use super::*;

    #[derive(Default)]
    struct Wakes(AtomicUsize);

    impl Wake for Wakes {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, Relaxed);
        }
    }

    #[test]
    fn only_a_sleeping_usher_takes_a_guest_of_its_thread_and_wakes_it_even_if_it_ends() {
        let runtime = Builder::new_current_thread().build().unwrap();
        let wakes = Arc::new(Wakes::default());
        let (waker, (usher, task)) = (Arc::clone(&wakes).into(), Usher::new(runtime.metrics()));
        let mut task = Box::pin(task);
        let mut run = || {
            assert_eq!((&mut task).now_or_never(), None);
            wakes.0.load(Relaxed)
        };
        assert!(!usher.requeue(&waker), "its task has not run yet");
        assert_eq!(run(), 0);
        assert!(usher.requeue(&waker) && !usher.requeue(&waker));
        assert_eq!(run(), 1);
        thread::scope(|it| it.spawn(|| assert!(!usher.requeue(&waker))).join().unwrap());
        assert_eq!(run(), 1);
        assert!(usher.send_away(&waker));
        assert_eq!(run(), 2);
        assert!(usher.requeue(&waker));
        drop(task);
        assert_eq!(wakes.0.load(Relaxed), 3);
        assert!(!usher.requeue(&waker));

        let (_, task) = Usher::new(runtime.metrics());
        assert_eq!(task.now_or_never(), Some(()));
    }

    #[test]
    fn a_task_that_yields_through_an_usher_rouses_no_worker() {
        const YIELDS: u64 = 100_000;
        let mut builder = Builder::new_multi_thread();
        let runtime = builder.worker_threads(2).build().unwrap();
        let (usher, task) = Usher::new(runtime.metrics());
        runtime.spawn(task);
        let mut left = YIELDS;
        let yielding = runtime.spawn(poll_fn(move |cx| {
            if !usher.requeue(cx.waker()) {
                cx.waker().wake_by_ref();
            }
            left -= 1;
            if left == 0 {
                Poll::Ready(())
            } else {
                Poll::Pending
            }
        }));
        runtime.block_on(yielding).unwrap();
        let parks: u64 = (0..2)
            .map(|it| runtime.metrics().worker_park_count(it))
            .sum();
        assert!(parks < 200, "the workers went to sleep {parks} times");
    }
}
