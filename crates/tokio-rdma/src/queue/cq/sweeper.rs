//! The task that stands in for drivers which are stuck behind a blocked worker.
//!
//! Tokio cannot move a task to another worker while it is next in line, or after it has yielded. So a
//! task that blocks its worker can hold up a driver, and with it the operations of tasks elsewhere.
//! The sweeper never yields, and is woken before the driver is, so Tokio can always move it to another
//! worker. It looks at the drivers each tick, for as long as any of them has work.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use tokio::time::sleep;

use super::driver::TICK;
use super::shard::Shard;
use crate::base::polled_mutex::Mutex;
use crate::queue::Deferred;

#[derive(Debug, Default)]
pub(super) struct Sweeper(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    /// How many drivers are running, or have been woken.
    active_drivers: usize,
    has_ended: bool,
    /// The sweeper's waker, while no driver is active.
    sleeper: Option<Waker>,
}

impl Sweeper {
    /// Changes the state and wakes the sweeper. It is the library's task, so that is safe under any lock.
    fn alert(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.0.lock();
        change(&mut state);
        state.sleeper.take().into_iter().for_each(Waker::wake);
    }

    pub(super) fn driver_is_active(&self) {
        self.alert(|state| state.active_drivers += 1);
    }

    pub(super) fn driver_sleeps(&self) {
        self.0.lock().active_drivers -= 1;
    }

    pub(super) fn end(&self) {
        self.alert(|state| state.has_ended = true);
    }

    /// Waits until a driver is active, and gives false if the shard ends first.
    fn poll_is_needed(&self, cx: &mut Context<'_>) -> Poll<bool> {
        let mut state = self.0.lock();
        if state.has_ended || state.active_drivers > 0 {
            return Poll::Ready(!state.has_ended);
        }
        state.sleeper = Some(cx.waker().clone());
        Poll::Pending
    }

    pub(super) async fn run(self: Arc<Self>, shard: Arc<Shard>) {
        while poll_fn(|cx| self.poll_is_needed(cx)).await {
            sleep(TICK).await;
            Deferred::around(|deferred| shard.sweep(deferred));
        }
    }
}
