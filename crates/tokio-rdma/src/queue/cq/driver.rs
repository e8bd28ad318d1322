//! The task that guarantees progress on a shard: it posts, polls, and knows when to sleep.

use std::future::poll_fn;
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};
use std::{fmt, str, thread};

use tokio::task::{coop, yield_now};
use tokio_rdma_device::Engine;

use crate::base::choice::parse_choice;
use crate::base::error::{Error, Result, explain};
use crate::queue::Deferred;
use crate::queue::cq::shard::{Expecting, Shard};
use crate::queue::cq::wr_id::QueueId;

/// How long adaptive polling goes on after the last sign of life.
const SPIN_WINDOW: Duration = Duration::from_micros(200);
/// How many empty polls of a card come between two yields to Tokio: about one round trip.
const CARD_POLLS_PER_YIELD: u32 = 16;
/// How many empty polls of a card come between two yields to the kernel.
const CARD_POLLS_PER_KERNEL_YIELD: u32 = 1024;

/// How an endpoint waits for completions. With nothing posted, no mode uses any CPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Polling {
    /// Polls for a short while after each post or completion, and then sleeps.
    #[default]
    Adaptive,
    /// Always sleeps until the device interrupts: the least CPU, and the most latency.
    Events,
    /// Never sleeps while a request or a receive is posted. It still yields to Tokio and the kernel.
    Busy,
}

impl Polling {
    const NAMES: [(Self, &str); 3] = [
        (Self::Adaptive, "adaptive"),
        (Self::Events, "events"),
        (Self::Busy, "busy"),
    ];
}

/// As `adaptive`, `events` or `busy`.
impl fmt::Display for Polling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(Self::NAMES[*self as usize].1)
    }
}

impl str::FromStr for Polling {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse_choice(text, "polling mode", &Self::NAMES)
    }
}

/// What one turn found.
#[derive(Clone, Copy, Debug)]
pub(in crate::queue) struct Turn {
    /// There were completions, whose tasks should now get to run.
    completed: bool,
    /// There were lanes to post for.
    tended: bool,
    /// Work is left that needs no event: a full poll, or a post held back for a wave.
    pub(in crate::queue) unfinished: bool,
    pub(in crate::queue) expecting: Expecting,
    pub(in crate::queue) ended: bool,
}

#[derive(Debug)]
pub(in crate::queue) struct Driver {
    shard: Arc<Shard>,
    deferred: Deferred,
    /// Lanes whose post is held back for a wave.
    due: Vec<QueueId>,
    /// A notification has been asked for and not yet taken.
    armed: bool,
}

impl Driver {
    pub(in crate::queue) fn new(shard: Arc<Shard>) -> Self {
        Self {
            shard,
            deferred: Deferred::default(),
            due: Vec::new(),
            armed: false,
        }
    }

    pub(in crate::queue) async fn run(mut self, polling: Polling, engine: Engine) {
        let mut spin = Spin::new(polling, engine);
        loop {
            let turn = self.turn();
            if turn.ended {
                return;
            }
            if turn.completed || turn.tended {
                spin.restart();
            }
            if turn.unfinished {
                yield_now().await;
            } else if turn.expecting != Expecting::Nothing && spin.goes_on() {
                if turn.completed || !spin.stays_on_cpu() {
                    yield_now().await;
                }
            } else if self.is_ready_to_sleep(turn.expecting) {
                poll_fn(|cx| self.poll_wake(cx)).await;
                spin.restart();
            }
        }
    }

    /// Polls once, and posts what is due.
    pub(in crate::queue) fn turn(&mut self) -> Turn {
        let (completions, more) = self.shard.reap(&mut self.deferred);
        let completed = completions > 0;
        if completed {
            self.deferred.run();
        }
        let mut outlook = self.shard.outlook();
        let tended = outlook.must_flush || !self.due.is_empty();
        if tended {
            self.shard.tend(&mut self.due);
            outlook = self.shard.outlook();
        }
        Turn {
            completed,
            tended,
            unfinished: more || outlook.must_flush || !self.due.is_empty(),
            expecting: outlook.expecting,
            ended: outlook.ended,
        }
    }

    /// Arms the queue if a completion can come. Arming covers only later entries, so it says no
    /// when it has just armed: another turn has to come first.
    pub(in crate::queue) fn is_ready_to_sleep(&mut self, expecting: Expecting) -> bool {
        if self.armed || expecting == Expecting::Nothing {
            return true;
        }
        match self.shard.completions.arm() {
            Ok(()) => self.armed = true,
            Err(error) => self
                .shard
                .fail(&explain::refused_call("ibv_req_notify_cq", error)),
        }
        false
    }

    /// Waits for a notification from the device, or for news from a queue.
    pub(in crate::queue) fn poll_wake(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        // Other threads can keep this task busy for ever, so each wake-up is paid for.
        let budget = ready!(coop::poll_proceed(cx));
        if self.armed
            && let Poll::Ready(notified) = self.shard.completions.poll_notified(cx)
        {
            self.armed = false;
            if let Err(error) = notified {
                self.shard
                    .fail(&explain::refused_call("ibv_get_cq_event", error));
            }
        } else {
            ready!(self.shard.poll_news(cx));
        }
        budget.made_progress();
        Poll::Ready(())
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.shard.fail(&explain::runtime_gone());
    }
}

/// Decides how long to poll an empty queue, and whom to let run meanwhile.
#[derive(Debug)]
struct Spin {
    polling: Polling,
    /// The device, or the peer, cannot make progress while this thread holds its CPU.
    cpu_is_scarce: bool,
    /// Empty polls since the last sign of life.
    polls: u32,
    deadline: Option<Instant>,
    expired: bool,
}

impl Spin {
    fn new(polling: Polling, engine: Engine) -> Self {
        static ONE_CPU: LazyLock<bool> =
            LazyLock::new(|| thread::available_parallelism().is_ok_and(|cpus| cpus.get() == 1));
        Self {
            // A simulated device moves only while the runtime has nothing else to do.
            polling: if engine == Engine::Simulated {
                Polling::Events
            } else {
                polling
            },
            cpu_is_scarce: engine != Engine::Hardware || *ONE_CPU,
            polls: 0,
            deadline: None,
            expired: false,
        }
    }

    fn restart(&mut self) {
        (self.polls, self.deadline, self.expired) = (0, None, false);
    }

    /// Whether to poll again rather than sleep.
    fn goes_on(&self) -> bool {
        match self.polling {
            Polling::Events => false,
            Polling::Busy => true,
            Polling::Adaptive => !self.expired,
        }
    }

    /// Passes the time until the next poll. False if it is the turn of Tokio's other tasks.
    fn stays_on_cpu(&mut self) -> bool {
        self.polls = self.polls.wrapping_add(1);
        let per_yield = if self.cpu_is_scarce {
            2
        } else {
            CARD_POLLS_PER_YIELD
        };
        if self.polls.is_multiple_of(per_yield) {
            // The clock is read only here, so a prompt completion never pays for it.
            let now = Instant::now();
            self.expired = now >= *self.deadline.get_or_insert(now + SPIN_WINDOW);
            return false;
        }
        if self.cpu_is_scarce
            || self.polls % CARD_POLLS_PER_KERNEL_YIELD == CARD_POLLS_PER_KERNEL_YIELD - 1
        {
            thread::yield_now();
        } else {
            std::hint::spin_loop();
        }
        true
    }
}
