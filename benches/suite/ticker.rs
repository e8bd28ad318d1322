//! Whether a storm of connects and closes blocks the thread of a current-thread runtime.
//!
//! A late tick proves little: the thread may have been waiting for a CPU, or the machine may be
//! emulated. So each stretch between two ticks, leaving out the time that Tokio was parked, is split
//! by the kernel's own account into running, queueing for a CPU, and sleeping. Only a blocking call
//! sleeps there. A second storm has one planted in it, to show that it would be seen.

use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::runtime;
use tokio::task::spawn_blocking;
use tokio::time::{MissedTickBehavior, interval, sleep};
use tokio_rdma_load::{Histogram, Load};

use crate::connections::Visit;
use crate::harness::{self, Harness, micros};
use crate::system::{Reading, ThreadClock};

const TICK: Duration = Duration::from_millis(1);
const VISITS: u64 = 1000;
const TASKS: usize = 16;
const PLANTED: Duration = Duration::from_millis(2);

pub async fn run(harness: &mut Harness) -> Result<()> {
    let Some(name) = harness.case("scale/ticker") else {
        return Ok(());
    };
    let results = &mut harness.results;
    let found = spawn_blocking(|| storm(VISITS, None)).await??;
    let late = |at| found.lateness.value_at_quantile(at) as f64;
    let figures = vec![
        ("ticks", found.lateness.len() as f64),
        ("µs median", late(0.5)),
        ("µs p99", late(0.99)),
        ("µs longest", late(1.0)),
    ];
    results.add(&format!("{name}/late"), figures);
    let figure = ("µs longest", micros(found.longest_run));
    results.add(&format!("{name}/running"), vec![figure]);
    let figure = ("µs longest", micros(found.longest_queueing));
    results.add(&format!("{name}/queueing"), vec![figure]);
    results.add(&format!("{name}/sleeps"), vec![("", found.sleeps as f64)]);
    let figure = ("µs longest", micros(found.longest_sleep));
    results.judge(&format!("{name}/sleeping"), figure, ..micros(TICK));

    let control = spawn_blocking(|| storm(VISITS / 10, Some(PLANTED))).await??;
    let figure = ("µs longest", micros(control.longest_sleep));
    results.add(&format!("{name}/planted sleep"), vec![figure]);
    ensure!(
        control.longest_sleep > PLANTED * 9 / 10,
        "{name}: a planted sleep of {PLANTED:?} was not seen"
    );
    Ok(())
}

#[derive(Clone)]
struct Findings {
    /// Of each tick, in microseconds. Tokio's timer alone makes it up to 1,000.
    lateness: Histogram<u64>,
    longest_run: Duration,
    longest_queueing: Duration,
    longest_sleep: Duration,
    sleeps: u64,
}

struct Watch {
    clock: ThreadClock,
    /// The start of this stretch, once the storm has begun.
    since: Option<Reading>,
    findings: Findings,
}

impl Watch {
    /// Ends a stretch, and starts the next.
    fn account(&mut self) {
        let Some(since) = self.since else { return };
        let (now, found) = (self.clock.read(), &mut self.findings);
        let (ran, queued) = (now.ran - since.ran, now.queued - since.queued);
        found.longest_run = found.longest_run.max(ran);
        found.longest_queueing = found.longest_queueing.max(queued);
        if now.sleeps > since.sleeps {
            found.sleeps += now.sleeps - since.sleeps;
            let slept = (now.at - since.at).saturating_sub(ran + queued);
            found.longest_sleep = found.longest_sleep.max(slept);
        }
        self.since = Some(now);
    }

    /// Starts a stretch, and forgets the time since the last.
    fn resume(&mut self) {
        self.since = self.since.map(|_| self.clock.read());
    }
}

#[derive(Clone)]
struct SharedWatch(Arc<Mutex<Watch>>);

impl SharedWatch {
    fn with<T>(&self, act: impl FnOnce(&mut Watch) -> T) -> T {
        act(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

/// Runs both ends of a storm on the calling thread.
fn storm(visits: u64, planted: Option<Duration>) -> Result<Findings> {
    let watch = SharedWatch(Arc::new(Mutex::new(Watch {
        clock: ThreadClock::open()?,
        since: None,
        findings: Findings {
            lateness: Histogram::new(3)?,
            longest_run: Duration::ZERO,
            longest_queueing: Duration::ZERO,
            longest_sleep: Duration::ZERO,
            sleeps: 0,
        },
    })));
    let (parking, waking, ticking) = (watch.clone(), watch.clone(), watch.clone());
    let runtime = runtime::Builder::new_current_thread()
        .enable_all()
        .on_thread_park(move || parking.with(Watch::account))
        .on_thread_unpark(move || waking.with(Watch::resume))
        .build()?;
    let (owner, client) = (harness::endpoint()?, harness::endpoint()?);
    runtime.block_on(async {
        let server = benches::offer_word(&owner).await?;
        let visit = |count| Load::operations(count).run(Visit::tasks(&client, server, TASKS), drop);
        // The first use of any code may sleep, to read it from disk.
        visit(TASKS as u64).await?;

        watch.with(|watch| watch.since = Some(watch.clock.read()));
        tokio::spawn(tick(ticking));
        if let Some(planted) = planted {
            tokio::spawn(async move {
                sleep(TICK).await;
                thread::sleep(planted);
            });
        }
        visit(visits).await?;
        watch.with(Watch::account);
        Ok(watch.with(|watch| watch.findings.clone()))
    })
}

async fn tick(watch: SharedWatch) {
    let mut ticks = interval(TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
    loop {
        let late = ticks.tick().await.elapsed();
        watch.with(|watch| {
            watch.findings.lateness += late.as_micros() as u64;
            watch.account();
        });
    }
}
