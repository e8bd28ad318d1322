//! How long a driver polls an empty completion queue, and whom it lets run meanwhile.

use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;
use std::{hint, mem, thread};

use tokio::task::yield_now;
use tokio_rdma_device::Engine;

use super::polling::Polling;
use crate::base::process::Uptime;

/// How long adaptive polling goes on after the last post or completion.
const WINDOW: Duration = Duration::from_micros(200);
/// How long a card is polled between two yields to Tokio: one round trip through a switch.
const TASK_SLICE: Duration = Duration::from_micros(4);
/// How long a card is polled between two yields to the kernel, for a peer on the same CPU.
const THREAD_SLICE: Duration = Duration::from_micros(50);
/// How long a driver leaves its lanes to a caller that polls for them: the time of a few chains.
const RIVALS_SLICE: Duration = Duration::from_micros(8);

#[derive(Debug)]
pub(super) struct Spin {
    polling: Polling,
    engine: Engine,
    /// Empty polls since the window began.
    polls: u32,
    /// When the clock was first read after that. A prompt completion never pays for reading it.
    since: Option<Uptime>,
    /// How long after `since` the next yield to Tokio, and to the kernel, are due.
    task_yield: Option<Duration>,
    thread_yield: Duration,
    has_expired: bool,
}

impl Spin {
    pub(super) fn new(polling: Polling, engine: Engine) -> Self {
        Self {
            polling,
            engine,
            polls: 0,
            since: None,
            task_yield: None,
            thread_yield: THREAD_SLICE,
            has_expired: false,
        }
    }

    /// Restarts the polling window after a post or a completion.
    pub(super) fn restart(&mut self) {
        *self = Self::new(self.polling, self.engine);
    }

    /// Whether to poll again rather than sleep.
    pub(super) fn goes_on(&self) -> bool {
        match self.polling {
            // A simulated device moves only while the runtime has nothing else to do.
            _ if self.engine == Engine::Simulated => false,
            // Loom needs runs that repeat, whatever the clock says.
            _ if cfg!(tokio_rdma_loom) => false,
            Polling::Events => false,
            Polling::Busy => true,
            Polling::Adaptive => !self.has_expired,
        }
    }

    /// Passes the time until the next poll. False if it is the turn of Tokio's other tasks.
    pub(super) fn stays_on_cpu(&mut self) -> bool {
        self.polls = self.polls.wrapping_add(1);
        if self.engine != Engine::Hardware {
            // This device makes progress only on a CPU, which may have to be this one.
            let is_kernels_turn = !self.polls.is_multiple_of(2);
            match is_kernels_turn {
                true => thread::yield_now(),
                false => drop(self.read_clock()),
            }
            return is_kernels_turn;
        }
        if !self.polls.is_multiple_of(4) {
            hint::spin_loop();
            return true;
        }
        let elapsed = self.read_clock();
        if elapsed >= self.thread_yield {
            self.thread_yield = elapsed + THREAD_SLICE;
            thread::yield_now();
        }
        let task_yield = *self.task_yield.get_or_insert(elapsed + TASK_SLICE);
        self.task_yield.take_if(|_| elapsed >= task_yield).is_none()
    }

    fn read_clock(&mut self) -> Duration {
        let now = Uptime::now();
        let elapsed = now - *self.since.get_or_insert(now);
        self.has_expired = elapsed >= WINDOW;
        elapsed
    }
}

/// Waits without touching memory that a caller on another processor is working with.
pub(super) async fn stand_back() {
    let began = Uptime::now();
    while Uptime::now() - began < RIVALS_SLICE {
        hint::spin_loop();
    }
    yield_now().await;
}

/// Lets other tasks run. `yield_now` has Tokio poll for I/O first, which takes as long as a card's
/// round trip. Going straight to the back of the run queue does not, but it rouses an idle worker,
/// so that is for a task that has just woken others, or that another worker must be able to take.
pub(in crate::queue) async fn step_aside(stays_queued: bool) {
    if !stays_queued {
        return yield_now().await;
    }
    let mut has_yielded = false;
    poll_fn(|cx| match mem::replace(&mut has_yielded, true) {
        true => Poll::Ready(()),
        false => {
            cx.waker().wake_by_ref();
            Poll::Pending
        }
    })
    .await;
}
