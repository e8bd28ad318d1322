//! The tasks that guarantee progress on a shard: they post, poll, and know when to sleep.
//!
//! The *main* driver serves the shared lanes, and is the only one that arms the completion queue. On
//! a runtime with several workers, each thread that submits atomics also gets a driver for its own
//! lanes. That driver is woken from the thread and wakes the thread's tasks, so Tokio tends to keep
//! them all on one worker. Nothing depends on that but speed.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, RawWakerVTable, Waker, ready};
use std::time::Duration;

use tokio::task::{coop, yield_now};
use tokio::time::{Sleep, sleep};
use tokio_rdma_device::{CompletionQueue, Engine};

use super::inbox::{Expecting, Inbox, Status};
use super::shard::{Poller, Shard};
use super::spin::{Spin, stand_back, step_aside};
use crate::base::error::explain;
use crate::base::polled_mutex::MutexGuard;
use crate::base::runtime::Runtime;
use crate::queue::send::WORK_LIMIT;
use crate::queue::usher::PollingWorker;
use crate::queue::{Deferred, spare_wakers};

/// The step of Tokio's timer, and so the shortest wait that it can time.
pub(in crate::queue) const TICK: Duration = Duration::from_millis(1);
/// Once callers have polled for this many operations themselves, the main driver takes a nap and
/// leaves the queue unarmed, as each of their completions would interrupt it for nothing.
const SELF_POLLS_FOR_A_NAP: u32 = 32;
/// Tasks that a driver has [followed](Driver::follows) may have *relayed* their results, through a channel
/// or a `JoinHandle`, to tasks that are queued behind the driver. So for this many turns it does not spin,
/// unless a reply is due and there are other workers to take those tasks.
const RELAYS: u8 = 2;

/// What one turn found.
#[derive(Clone, Copy, Debug)]
struct TurnReport {
    status: Status,
    /// There were completions or jobs.
    has_worked: bool,
    /// There were completions, whose tasks should now get to run.
    has_completed: bool,
    /// It is to [follow](Driver::follows) the tasks that it has woken.
    follows: bool,
    /// Work is left that needs no event: a full poll, or a post that is held back for a wave.
    is_unfinished: bool,
    /// It could not poll, so it must not sleep before it has tried again.
    was_contended: bool,
}

#[derive(Debug)]
pub(in crate::queue) struct Driver {
    shard: Arc<Shard>,
    /// Whose lanes it serves. The main driver has no worker.
    worker: Option<usize>,
    /// The main driver's handle for arming.
    completions: Option<Arc<dyn CompletionQueue>>,
    /// A notification has been asked for and not yet taken.
    is_armed: bool,
    /// How many operations callers have polled for since this driver was last needed.
    self_polls: u32,
    /// A worker's driver has this while it is awake.
    awake: Option<PollingWorker>,
    deferred: Deferred,
    /// That of its own task's waker, once it runs.
    task_vtable: &'static RawWakerVTable,
    timer: Option<Pin<Box<Sleep>>>,
}

impl Driver {
    pub(in crate::queue) fn new(shard: Arc<Shard>, worker: Option<usize>) -> Self {
        Self {
            completions: worker.is_none().then(|| shard.completions()).flatten(),
            shard,
            worker,
            is_armed: false,
            self_polls: 0,
            awake: None,
            deferred: Deferred::default(),
            task_vtable: Waker::noop().vtable(),
            timer: None,
        }
    }

    pub(in crate::queue) async fn run(mut self) {
        self.task_vtable = poll_fn(|cx| Poll::Ready(cx.waker().vtable())).await;
        let mut spin = Spin::new(self.shard.polling, self.shard.engine);
        if self.worker.is_some() {
            self.wake_as_worker(false);
        }
        let mut relays_left = 0_u8;
        loop {
            while self.shard.is_parallel() && self.inbox().take_rival() {
                stand_back().await;
                spin.restart();
            }
            let turn = self.turn();
            let status = turn.status;
            if status.has_ended {
                return;
            }
            if turn.has_worked {
                spin.restart();
            }
            let should_poll = match status.expecting {
                Expecting::Nothing => false,
                Expecting::Messages => !status.worker_is_polling && !self.may_nap(status),
                Expecting::Replies => true,
            };
            let may_have_relayed = relays_left > 0;
            relays_left = if turn.follows {
                RELAYS
            } else {
                relays_left.saturating_sub(1)
            };
            if turn.is_unfinished || turn.follows {
                step_aside(turn.follows).await;
            } else if should_poll && spin.goes_on() {
                let is_reply_due = status.expecting == Expecting::Replies;
                if turn.has_completed || (may_have_relayed && !is_reply_due) {
                    relays_left = 0;
                    yield_now().await;
                } else if may_have_relayed && !self.shard.is_parallel() {
                    step_aside(true).await;
                } else if !spin.stays_on_cpu() {
                    yield_now().await;
                }
            } else if turn.was_contended && !status.worker_is_polling {
                yield_now().await;
            } else if self.sleep(status).await == Waking::News {
                spin.restart();
            }
        }
    }

    /// Whether to queue up right behind the tasks that it has `woken`. For a single task that pays
    /// only if a reply or a message may come. Where there are several workers it rouses an idle one.
    /// A worker's driver accepts that, since its worker would otherwise run dry and steal from others.
    fn follows(&self, woken: usize, status: Status) -> bool {
        let may_rouse = self.worker.is_some() || !self.shard.is_parallel();
        self.shard.engine == Engine::Hardware
            && match woken {
                0 => false,
                1 => status.expecting != Expecting::Nothing && may_rouse,
                _ => true,
            }
    }

    fn may_nap(&self, status: Status) -> bool {
        self.self_polls >= SELF_POLLS_FOR_A_NAP
            && status.expecting == Expecting::Messages
            && !status.worker_needs_arming
    }

    /// Sleeps, once it is sure that somebody will see the completions that are expected.
    async fn sleep(&mut self, status: Status) -> Waking {
        if self.worker.is_some() {
            let is_waiting = status.expecting == Expecting::Replies;
            self.awake = None;
            self.shard.inbox(None).worker_sleeps(is_waiting);
            let waking = poll_fn(|cx| self.poll_wake(false, cx)).await;
            self.wake_as_worker(is_waiting);
            return waking;
        }
        let is_nap = self.may_nap(status) && !status.worker_is_polling;
        let expects_any = status.expecting != Expecting::Nothing || status.worker_needs_arming;
        if expects_any && !(is_nap || status.worker_is_polling || self.is_armed) {
            // Arming covers only later entries, so another turn has to come before the sleep.
            self.arm();
            return Waking::Routine;
        }
        let waking = poll_fn(|cx| self.poll_wake(is_nap, cx)).await;
        self.self_polls = 0;
        if waking == Waking::News {
            // The self-polls from before this wake-up must not start another nap.
            self.shard.take_self_polls();
        }
        waking
    }

    fn wake_as_worker(&mut self, was_waiting: bool) {
        self.awake = Some(PollingWorker::new());
        self.shard.inbox(None).worker_woke(was_waiting);
    }

    fn inbox(&self) -> MutexGuard<'_, Inbox> {
        self.shard.inbox(self.worker)
    }

    /// Polls once, does the jobs that are due, and wakes the tasks whose operations have ended.
    #[inline(always)]
    fn turn(&mut self) -> TurnReport {
        spare_wakers::release();
        let polled = self
            .shard
            .try_poll(Poller::For(self.worker), &mut self.deferred);
        if self.worker.is_none() {
            self.self_polls += self.shard.take_self_polls();
        }
        let mut inbox = self.shard.inbox(self.worker);
        let has_jobs = inbox.has_jobs_beside(self.deferred.premature_job.take());
        let mut woken = 0;
        if has_jobs {
            // The jobs get an allowance of their own, or one lane's crowd could starve the others.
            if self.deferred.wake_count() >= WORK_LIMIT {
                drop(inbox);
                woken = self.deferred.wake_count();
                self.deferred.run();
                inbox = self.shard.inbox(self.worker);
            }
            inbox = self.shard.do_jobs(self.worker, inbox, &mut self.deferred);
        }
        let status = inbox.read();
        drop(inbox);
        woken += self.deferred.wake_count();
        let follows = self.follows(woken, status);
        if follows {
            // Its next turn comes right after those tasks have run.
            self.deferred.wake_and_keep(self.task_vtable);
        }
        self.deferred.run();
        TurnReport {
            status,
            has_worked: polled.count > 0 || has_jobs,
            has_completed: polled.count > 0 || woken > 0,
            follows,
            is_unfinished: polled.may_have_more || status.job_count > 0,
            was_contended: polled.was_contended,
        }
    }

    fn arm(&mut self) {
        match self
            .completions
            .as_ref()
            .map(|completions| completions.arm())
        {
            Some(Err(error)) => self
                .shard
                .fail(&explain::refused_call("ibv_req_notify_cq", error)),
            _ => self.is_armed = true,
        }
    }

    /// Waits for a notification from the device or news from a queue, and in a nap for the next tick.
    fn poll_wake(&mut self, is_nap: bool, cx: &mut Context<'_>) -> Poll<Waking> {
        // Other threads can keep this task busy for ever, so each wake-up costs some of its budget.
        let budget = ready!(coop::poll_proceed(cx));
        let waking = if self.poll_notification(cx).is_ready()
            || self.inbox().poll_news(is_nap, cx).is_ready()
        {
            Waking::News
        } else if is_nap && self.poll_tick(cx).is_ready() {
            Waking::Routine
        } else {
            return Poll::Pending;
        };
        budget.made_progress();
        Poll::Ready(waking)
    }

    fn poll_notification(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let Some(completions) = self.completions.as_ref().filter(|_| self.is_armed) else {
            return Poll::Pending;
        };
        let notified = ready!(completions.poll_notified(cx));
        self.is_armed = false;
        match notified {
            Ok(()) => {}
            // Another worker has dropped the device's task first, and streams must still deliver.
            Err(_) if Runtime::try_current().is_some_and(|it| it.is_gone()) => self.shard.abandon(),
            Err(error) => self
                .shard
                .fail(&explain::refused_call("ibv_get_cq_event", error)),
        }
        Poll::Ready(())
    }

    fn poll_tick(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let timer = self.timer.get_or_insert_with(|| Box::pin(sleep(TICK)));
        ready!(timer.as_mut().poll(cx));
        timer.as_mut().reset(tokio::time::Instant::now() + TICK);
        Poll::Ready(())
    }
}

/// What ended a sleep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Waking {
    News,
    /// Nothing has happened, but it is time for a turn.
    Routine,
}

impl Drop for Driver {
    fn drop(&mut self) {
        spare_wakers::release();
        self.shard.abandon();
    }
}
