//! What the queues tell a driver, and how a driver sleeps until they do.

use std::collections::VecDeque;
use std::mem;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};

use super::sweeper::Sweeper;
use super::wr_id::QueueId;
use crate::queue::Queue;
use crate::queue::self_poll::thread_number;
use crate::queue::send::LaneId;

/// Work that a queue needs of a driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::queue) enum Job {
    /// The lane has operations to post, or results to deliver.
    Lane(QueueId, LaneId),
    /// A message is unread although readers wait, so the one that was woken may never come.
    Readers,
}

/// What may yet arrive in the completion queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::queue) enum Expecting {
    Nothing,
    /// Receives are posted, and the peer may use one at any time or never.
    Messages,
    /// Operations are under way.
    Replies,
}

/// Each driver has one, behind a lock of its own.
#[derive(Debug, Default)]
pub(in crate::queue) struct Inbox {
    jobs: VecDeque<(Weak<Queue>, Job)>,
    /// How many of the lanes that this driver watches have operations under way.
    busy_lanes: usize,
    /// Something has changed since the driver last looked.
    has_news: bool,
    /// The driver's waker, while it sleeps.
    sleeper: Option<Waker>,
    /// Where there are several workers, this is told whether the driver is active: running or woken.
    sweeper: Option<Arc<Sweeper>>,
    is_active: bool,
    /// The driver has taken a turn since the last sweep.
    has_turned: bool,
    /// The thread of the last caller that has done this driver's work itself, and the job that it did.
    rival: Option<(usize, Job)>,
    /// The shard has failed, so polling is of no more use.
    has_failed: bool,
    /// The shard's last connection has left, so the driver ends.
    has_ended: bool,

    // The rest is used only in the main driver's inbox.
    /// How many queues have receives posted.
    receivers: usize,
    /// How many of the workers' drivers are awake.
    workers_awake: usize,
    /// How many of them sleep while they expect replies, and rely on this one to hear of those.
    workers_waiting: usize,
    /// The driver has left the completion queue to callers that poll for themselves, for a tick.
    is_napping: bool,
}

/// What a driver finds in its inbox.
#[derive(Clone, Copy, Debug)]
pub(super) struct Status {
    pub(super) expecting: Expecting,
    pub(super) job_count: usize,
    pub(super) has_ended: bool,
    /// For the main driver: the driver of a worker is awake, and polls the completion queue.
    pub(super) worker_is_polling: bool,
    /// For the main driver: the driver of a worker relies on it to arm the completion queue.
    pub(super) worker_needs_arming: bool,
}

impl Inbox {
    pub(super) fn new(sweeper: Option<Arc<Sweeper>>) -> Self {
        Self {
            sweeper,
            ..Self::default()
        }
    }

    fn set_active(&mut self, is_active: bool) {
        if let Some(sweeper) = &self.sweeper
            && mem::replace(&mut self.is_active, is_active) != is_active
        {
            match is_active {
                true => sweeper.driver_is_active(),
                false => sweeper.driver_sleeps(),
            }
        }
    }

    pub(in crate::queue) fn add_job(&mut self, queue: Weak<Queue>, job: Job) {
        self.jobs.push_back((queue, job));
        self.alert();
    }

    pub(in crate::queue) fn lane_is_busy(&mut self) {
        self.busy_lanes += 1;
        self.alert();
    }

    pub(in crate::queue) fn lane_is_idle(&mut self) {
        self.busy_lanes -= 1;
    }

    /// Notes that a caller on this thread does `job` itself, and polls too.
    pub(in crate::queue) fn caller_does(&mut self, job: Job) {
        self.rival = Some((thread_number(), job));
    }

    /// Whether, since the last call, a caller on another thread has done all that the driver would.
    pub(super) fn take_rival(&mut self) -> bool {
        self.rival.take().is_some_and(|(thread, job)| {
            thread != thread_number() && !self.has_jobs_beside(Some(job))
        })
    }

    /// A queue has posted its first receive, or has none any more.
    pub(in crate::queue) fn set_receiving(&mut self, is_receiving: bool) {
        if is_receiving {
            self.receivers += 1;
            self.alert();
        } else {
            self.receivers -= 1;
        }
    }

    /// Somebody has begun to wait for a message, which a napping driver would be slow to see.
    pub(in crate::queue) fn end_nap(&mut self) {
        if self.is_napping {
            self.alert();
        }
    }

    pub(super) fn fail(&mut self) {
        self.has_failed = true;
    }

    pub(super) fn end(&mut self) {
        self.has_ended = true;
        self.alert();
    }

    /// The driver is a task of the library's, so waking it is safe under any lock.
    pub(super) fn alert(&mut self) {
        self.has_news = true;
        self.set_active(true);
        if let Some(driver) = self.sleeper.take() {
            driver.wake();
        }
    }

    pub(super) fn take_job(&mut self) -> Option<(Weak<Queue>, Job)> {
        self.jobs.pop_front()
    }

    /// Whether it has any job other than `job`.
    pub(super) fn has_jobs_beside(&self, job: Option<Job>) -> bool {
        self.jobs.len() > 1 || self.jobs.front().is_some_and(|it| Some(it.1) != job)
    }

    pub(super) fn job_count(&self) -> usize {
        self.jobs.len()
    }

    /// Only the driver calls this. Whatever arrives afterwards ends its next sleep.
    pub(super) fn read(&mut self) -> Status {
        (self.has_news, self.has_turned, self.is_napping) = (false, true, false);
        self.set_active(true);
        Status {
            expecting: match (self.busy_lanes, self.receivers) {
                _ if self.has_failed => Expecting::Nothing,
                (0, 0) => Expecting::Nothing,
                (0, _) => Expecting::Messages,
                _ => Expecting::Replies,
            },
            job_count: self.jobs.len(),
            has_ended: self.has_ended,
            worker_is_polling: self.workers_awake > 0,
            worker_needs_arming: self.workers_waiting > 0 && !self.has_failed,
        }
    }

    /// Whether the driver has taken no turn since the last call, although it is active.
    pub(super) fn is_stuck(&mut self) -> bool {
        !mem::take(&mut self.has_turned) && self.is_active
    }

    pub(super) fn poll_news(&mut self, is_nap: bool, cx: &mut Context<'_>) -> Poll<()> {
        if self.has_news {
            return Poll::Ready(());
        }
        self.is_napping = is_nap;
        self.set_active(false);
        self.sleeper = Some(cx.waker().clone());
        Poll::Pending
    }

    /// The driver of a worker has woken.
    pub(super) fn worker_woke(&mut self, was_waiting: bool) {
        self.workers_awake += 1;
        self.workers_waiting -= usize::from(was_waiting);
    }

    /// The driver of a worker goes to sleep. The last one hands the completion queue back.
    pub(super) fn worker_sleeps(&mut self, is_waiting: bool) {
        self.workers_awake -= 1;
        self.workers_waiting += usize::from(is_waiting);
        let is_needed = self.busy_lanes + self.receivers + self.workers_waiting > 0;
        if self.workers_awake == 0 && is_needed {
            self.alert();
        }
    }
}
