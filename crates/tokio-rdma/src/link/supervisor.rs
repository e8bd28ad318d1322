//! The task that owns a connection's [`Link`], and decides when and why it ends.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::BoxFuture;
use tokio::time::{Instant, sleep, timeout};

use super::resources::Link;
use super::watchdog::{Verdict, Watchdog};
use super::{Ending, LinkConfig};
use crate::base::error::{Error, ErrorKind, Result, explain};
use crate::queue::QueueEvent;

/// How long to wait, after requests were flushed, for the event that says why. Events come from
/// the control thread, so they can be later than completions.
const EXPLANATION_DEADLINE: Duration = Duration::from_millis(200);

/// Every path can carry a packet of this many bytes.
const SMALLEST_MTU: u64 = 256;

pub(super) struct Supervisor {
    link: Link,
    ended: oneshot::Receiver<Ending>,
    watchdog: Watchdog,
    close_timeout: Duration,
}

enum Wakeup {
    Ended(Result<Ending, oneshot::Canceled>),
    Queue(QueueEvent),
    Fed(Result<()>),
    Tick,
}

impl Supervisor {
    pub(super) fn new(link: Link, ended: oneshot::Receiver<Ending>, config: &LinkConfig) -> Self {
        let watchdog = Watchdog::new(config, link.pd.device(), Instant::now());
        Self {
            link,
            ended,
            watchdog,
            close_timeout: config.close_timeout,
        }
    }

    /// If this is dropped with its runtime, the link tears itself down all the same.
    pub(super) async fn run(mut self) {
        let cause = self.watch().await;
        self.link.stats.publish();
        self.link.end(cause).await;
    }

    async fn watch(&mut self) -> Error {
        let mut timer = pin!(sleep(self.watchdog.tick()));
        let mut closing_since = None;
        // Registering more receives can take long, and nothing else waits for it.
        let mut feeding: Option<BoxFuture<'static, Result<()>>> = None;
        loop {
            let queue = &self.link.queue;
            let wakeup = poll_fn(|cx| {
                if let Poll::Ready(ending) = self.ended.poll_unpin(cx) {
                    return Poll::Ready(Wakeup::Ended(ending));
                }
                if let Some(Poll::Ready(fed)) =
                    feeding.as_mut().map(|feeding| feeding.poll_unpin(cx))
                {
                    return Poll::Ready(Wakeup::Fed(fed));
                }
                if let Poll::Ready(event) =
                    queue.poll_event(closing_since.is_some(), feeding.is_some(), cx)
                {
                    return Poll::Ready(Wakeup::Queue(event));
                }
                timer.as_mut().poll(cx).map(|()| Wakeup::Tick)
            });
            match wakeup.await {
                Wakeup::Ended(ending) => return self.cause_of(ending),
                Wakeup::Queue(QueueEvent::Drained) => return explain::closed(),
                Wakeup::Queue(QueueEvent::Stopped { explained: true }) => return queue.cause(),
                Wakeup::Queue(QueueEvent::Stopped { explained: false }) => {
                    return match timeout(EXPLANATION_DEADLINE, &mut self.ended).await {
                        Ok(ending) => self.cause_of(ending),
                        Err(_) => self.likely_cause_of_flush(),
                    };
                }
                Wakeup::Queue(QueueEvent::Starved) => {
                    feeding = Some(self.link.feed_receives().boxed());
                    continue;
                }
                Wakeup::Fed(Ok(())) => {
                    feeding = None;
                    continue;
                }
                Wakeup::Fed(Err(cause)) => return cause,
                Wakeup::Queue(QueueEvent::Closing) => {
                    tracing::debug!("draining");
                    closing_since = Some(Instant::now());
                }
                Wakeup::Tick => {
                    if let Some(cause) = self.check_progress() {
                        return cause;
                    }
                }
            }
            let left =
                closing_since.map(|since| self.close_timeout.saturating_sub(since.elapsed()));
            if left == Some(Duration::ZERO) {
                return self.close_timed_out();
            }
            let tick = self.watchdog.tick();
            timer
                .as_mut()
                .reset(Instant::now() + left.map_or(tick, |left| left.min(tick)));
        }
    }

    /// The cause to give for a flush that no event has explained.
    fn likely_cause_of_flush(&self) -> Error {
        let queue = &self.link.queue;
        match queue.progress().backlog {
            _ if queue.port_was_down() => explain::port_down(),
            Some(backlog) if backlog.bytes > SMALLEST_MTU => {
                explain::unexplained_flush_of_long_transfer()
            }
            _ => explain::unexplained_flush(),
        }
    }

    fn cause_of(&self, ending: Result<Ending, oneshot::Canceled>) -> Error {
        let Ok(Ending { cause, ends_shard }) = ending else {
            return explain::device_removed();
        };
        if ends_shard {
            self.link.queue.shard().fail(&cause);
        }
        cause
    }

    fn check_progress(&mut self) -> Option<Error> {
        let queue = &self.link.queue;
        self.link.stats.publish();
        queue.trim_if_idle();
        self.link.pd.budget().trim(Instant::now());
        let mut progress = queue.progress();
        if progress.backlog.is_some() {
            // After a pause of this process, the answer may be there and only not yet polled.
            queue.shard().reap_all();
            progress = queue.progress();
        }
        match self.watchdog.judge(progress, Instant::now()) {
            Verdict::Wait => {}
            Verdict::Probe => queue.probe(),
            Verdict::Fail(cause) => return Some(cause),
        }
        None
    }

    fn close_timed_out(&self) -> Error {
        let message = format!(
            "this end closed the connection, and operations were still pending after {:?} \
             (`Options::close_timeout`)",
            self.close_timeout
        );
        Error::new(ErrorKind::TimedOut, message)
    }
}
