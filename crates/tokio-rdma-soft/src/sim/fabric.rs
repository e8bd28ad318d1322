//! The order in which things happen, and the task that makes them happen.
//!
//! Tokio's timers count milliseconds, which is far too coarse for a fabric. So a round is put a
//! random number of *ticks* ahead, which only order it among the others, and between two ticks
//! the task yields to every other. Timeouts and delays alone use the clock.

use std::collections::{BTreeMap, BTreeSet};
use std::future::poll_fn;
use std::mem;
use std::net::IpAddr;
use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use fastrand::Rng;
use tokio::runtime::Handle;
use tokio::time::{self, Instant, Sleep};

use super::machine::Machine;
use super::site::Site;
use crate::lock;
use crate::node::Node;
use crate::timers::Timers;

/// A paused clock moves only while every task sleeps. After this many ticks the fabric's task does,
/// or else one task that spins on a remote word would stop time for all.
const TICKS_PER_MILLISECOND: u64 = 2048;

pub(super) struct Fabric {
    pub(super) seed: u64,
    pub(super) serials: AtomicU64,
    pub(super) topology: Mutex<Topology>,
    pub(super) agenda: Mutex<Agenda>,
}

#[derive(Default)]
pub(super) struct Topology {
    pub(super) hosts: u16,
    pub(super) sites: BTreeMap<IpAddr, Arc<Site>>,
    pub(super) partitions: BTreeSet<(u16, u16)>,
    pub(super) seed_printed: bool,
}

pub(super) struct Agenda {
    pub(super) rng: Rng,
    tick: u64,
    /// What is due at each tick. A serial number orders the work within one tick.
    work: BTreeMap<(u64, u64), Work>,
    pub(super) timers: Timers<Machine>,
    task: DriverState,
}

enum Work {
    Round(Arc<Node<Machine>>),
    /// Tells the caller of a slow call how it ended.
    Report(Box<dyn FnOnce() + Send>),
}

enum DriverState {
    NotStarted,
    Busy,
    Idle(Waker),
    /// Its runtime has gone.
    Stopped,
}

impl Fabric {
    pub(super) fn new(seed: u64) -> Arc<Self> {
        let fabric = Arc::new(Self {
            seed,
            serials: AtomicU64::new(0),
            topology: Mutex::default(),
            agenda: Mutex::new(Agenda {
                rng: Rng::with_seed(seed),
                tick: 0,
                work: BTreeMap::new(),
                timers: Timers::default(),
                task: DriverState::NotStarted,
            }),
        });
        fabric.wake_driver();
        fabric
    }

    pub(super) fn schedule(self: &Arc<Self>, node: Arc<Node<Machine>>) {
        let agenda = lock(&self.agenda);
        if !matches!(agenda.task, DriverState::Stopped) {
            self.add(agenda, node.serial, Work::Round(node));
        }
    }

    /// Runs `report` a random number of ticks from now, or at once if the task is not running.
    pub(super) fn defer(self: &Arc<Self>, report: Box<dyn FnOnce() + Send>) {
        let agenda = lock(&self.agenda);
        if matches!(agenda.task, DriverState::NotStarted | DriverState::Stopped) {
            drop(agenda);
            return report();
        }
        let serial = self.serials.fetch_add(1, Ordering::Relaxed);
        self.add(agenda, serial, Work::Report(report));
    }

    fn add(self: &Arc<Self>, mut agenda: MutexGuard<'_, Agenda>, serial: u64, work: Work) {
        // Now and then one connection falls far behind the others.
        let most = if agenda.rng.u8(..16) == 0 { 64 } else { 4 };
        let tick = agenda.tick + agenda.rng.u64(1..=most);
        agenda.work.insert((tick, serial), work);
        let busy = matches!(agenda.task, DriverState::Busy);
        drop(agenda);
        if !busy {
            self.wake_driver();
        }
    }

    /// Lets every connection find out that a path has opened.
    pub(super) fn wake_all(&self) {
        let sites: Vec<_> = lock(&self.topology).sites.values().cloned().collect();
        sites
            .iter()
            .flat_map(|site| site.nodes())
            .for_each(Wake::wake);
    }

    /// Wakes the task, or starts it if there is a runtime to do that on.
    fn wake_driver(self: &Arc<Self>) {
        let mut agenda = lock(&self.agenda);
        match (
            mem::replace(&mut agenda.task, DriverState::Busy),
            Handle::try_current(),
        ) {
            (DriverState::Idle(waker), _) => {
                drop(agenda);
                waker.wake();
            }
            (DriverState::NotStarted, Ok(runtime)) => {
                let driver = Driver {
                    fabric: Arc::downgrade(self),
                    rng: agenda.rng.fork(),
                };
                drop(agenda);
                runtime.spawn(driver.run());
            }
            (task, _) => agenda.task = task,
        }
    }

    /// Schedules the connections whose alarms have rung.
    fn fire_timers(&self) {
        let now = Instant::now().into_std();
        let next = || lock(&self.agenda).timers.pop(now);
        while let Some(node) = next() {
            node.with(|state| state.alarm = None);
            node.wake();
        }
    }

    /// Moves on to the next tick that has work, and takes that work.
    fn poll_tick(
        &self,
        cx: &mut Context<'_>,
        mut sleep: Pin<&mut Sleep>,
        batch: &mut Vec<Work>,
    ) -> Poll<u64> {
        self.fire_timers();
        let mut agenda = lock(&self.agenda);
        if let Some((&(tick, _), _)) = agenda.work.first_key_value() {
            (agenda.tick, agenda.task) = (tick, DriverState::Busy);
            while let Some(work) = agenda
                .work
                .first_entry()
                .filter(|work| work.key().0 == tick)
            {
                batch.push(work.remove());
            }
            return Poll::Ready(tick);
        }
        agenda.task = DriverState::Idle(cx.waker().clone());
        let alarm = agenda.timers.next().map(Instant::from_std);
        drop(agenda);
        if let Some(alarm) = alarm {
            if sleep.deadline() != alarm {
                sleep.as_mut().reset(alarm);
            }
            if sleep.poll(cx).is_ready() {
                cx.waker().wake_by_ref();
            }
        }
        Poll::Pending
    }
}

impl Drop for Fabric {
    fn drop(&mut self) {
        if let DriverState::Idle(waker) = &lock(&self.agenda).task {
            waker.wake_by_ref();
        }
    }
}

/// The task, which ends when the network has gone.
struct Driver {
    fabric: Weak<Fabric>,
    rng: Rng,
}

impl Driver {
    async fn run(mut self) {
        let mut sleep = pin!(time::sleep(Duration::ZERO));
        let mut batch = Vec::new();
        let (mut checked_tick, mut checked_time) = (0, Instant::now());
        while let Some(tick) = poll_fn(|cx| match self.fabric.upgrade() {
            Some(fabric) => fabric.poll_tick(cx, sleep.as_mut(), &mut batch).map(Some),
            None => Poll::Ready(None),
        })
        .await
        {
            let now = Instant::now();
            for work in batch.drain(..) {
                match work {
                    Work::Round(node) => node.round(&mut self.rng, now.into_std()),
                    Work::Report(report) => report(),
                }
            }
            if tick - checked_tick >= TICKS_PER_MILLISECOND {
                if now == checked_time {
                    time::sleep(Duration::from_millis(1)).await;
                }
                (checked_tick, checked_time) = (tick, Instant::now());
            }
            tokio::task::yield_now().await;
        }
    }
}

impl Drop for Driver {
    /// Lets go of the connections, each of which holds the fabric, and answers whoever still waits.
    fn drop(&mut self) {
        if let Some(fabric) = self.fabric.upgrade() {
            let mut agenda = lock(&fabric.agenda);
            agenda.task = DriverState::Stopped;
            let (work, _timers) = (mem::take(&mut agenda.work), mem::take(&mut agenda.timers));
            drop(agenda);
            for work in work.into_values() {
                if let Work::Report(report) = work {
                    report();
                }
            }
        }
    }
}
