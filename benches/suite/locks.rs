//! `sync::Mutex` beside a compare-and-swap spin lock. Each contender has a connection of its own,
//! holds the lock for one round trip, and asks again at once.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use anyhow::{Result, ensure};
use tokio_rdma::Options;
use tokio_rdma::names::{Client, Counter};
use tokio_rdma::sync::Mutex;
use tokio_rdma_load::{Error, Histogram, Operation};

use crate::harness::Harness;
use crate::server::{self, GUARDED, MUTEX, SPIN_LOCK};

pub async fn run(harness: &mut Harness) -> Result<()> {
    for (kind, spin) in [("mutex", false), ("spin", true)] {
        for count in [2, 16, 64] {
            if let Some(name) = harness.case(format!("lock/{kind}/{count}")) {
                contend(harness, &name, spin, count).await?;
            }
        }
    }
    Ok(())
}

async fn contend(harness: &mut Harness, name: &str, spin: bool, count: usize) -> Result<()> {
    let directory = server::directory_addr(&harness.connect(Options::new()).await?)?;
    let due = Arc::new(AtomicU64::new(0));
    let mut contenders = Vec::new();
    for _ in 0..count {
        let client = Client::connect(&harness.endpoint, directory).await?;
        let guarded = client.open_counter(GUARDED).await?;
        due.store(guarded.load().await?, Relaxed);
        let lock = if spin {
            let word = client.open_counter(SPIN_LOCK).await?;
            // A run that was interrupted may have left it locked.
            word.store(0).await?;
            Lock::Spin(word)
        } else {
            Lock::Mutex(client.open_lock(MUTEX).await?)
        };
        contenders.push(Contender {
            lock,
            guarded,
            due: Arc::clone(&due),
            waits: Histogram::new(3)?,
            client,
        });
    }

    let report = harness.measure(name, contenders).await?;
    let (mut waits, mut requests) = (Histogram::<u64>::new(3)?, 0);
    for contender in &report.tasks {
        waits.add(&contender.waits)?;
        requests += contender.client.connection().stats().requests;
    }
    ensure!(
        waits.len() == report.operations,
        "{name}: a wait is missing"
    );
    let figures = vec![
        ("ops/s", report.rate()),
        ("µs p99 wait", waits.value_at_quantile(0.99) as f64),
        ("µs longest wait", waits.max() as f64),
        ("requests each", requests as f64 / report.operations as f64),
    ];
    harness.results.add(name, figures);
    Ok(())
}

enum Lock {
    Mutex(Mutex),
    Spin(Counter),
}

struct Contender {
    client: Client,
    lock: Lock,
    guarded: Counter,
    /// What `guarded` is while nobody holds the lock.
    due: Arc<AtomicU64>,
    /// In microseconds.
    waits: Histogram<u64>,
}

impl Contender {
    /// A second holder would read `due` before the first has raised it.
    async fn hold(&self) -> Result<(), Error> {
        let due = self.due.load(Relaxed);
        if self.guarded.fetch_add(1).await? != due {
            return Err(Error::Wrong("the lock had two holders".into()));
        }
        self.due.store(due + 1, Relaxed);
        Ok(())
    }
}

impl Operation for Contender {
    async fn run(&mut self) -> Result<(), Error> {
        let start = Instant::now();
        let wait;
        match &self.lock {
            Lock::Mutex(mutex) => {
                let guard = mutex.lock().await?;
                wait = start.elapsed();
                self.hold().await?;
                guard.unlock().await?;
            }
            Lock::Spin(word) => {
                while word.compare_exchange(0, 1).await?.is_err() {}
                wait = start.elapsed();
                self.hold().await?;
                let released = word.compare_exchange(1, 0).await?;
                released.map_err(|_| Error::Wrong("the lock was free while held".into()))?;
            }
        }
        self.waits += wait.as_micros() as u64;
        Ok(())
    }
}
