//! Whether threads get in each other's way, on the device that completes at once.
//!
//! The threads share an endpoint. Each has a runtime, a connection and 16 tasks of its own.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use benches::instant;
use futures::future::try_join_all;
use tokio::runtime;
use tokio::sync::Barrier;
use tokio::task::spawn_blocking;
use tokio_rdma::{Endpoint, Fabric, Options};
use tokio_rdma_load::{FetchAdd, Load};

use crate::harness::Harness;

/// The best round counts, since whatever else runs on the host can only slow a thread.
const ROUNDS: usize = 3;

pub async fn run(harness: &mut Harness) -> Result<()> {
    let name = |threads| format!("threads/instant/{threads}");
    for threads in [1, 2] {
        let Some(name) = harness.case(name(threads)) else {
            continue;
        };
        let owner = Endpoint::builder().fabric(Fabric::Soft).build()?;
        let server = benches::offer_word(&owner).await?;
        let options = Options::new().combine(false);
        let endpoint = instant::builder()?.options(options).build()?;
        let mut best = 0f64;
        for _ in 0..ROUNDS {
            let start = Arc::new(Barrier::new(threads));
            let running = (0..threads).map(|_| {
                let work = count(endpoint.clone(), server, start.clone(), harness.duration);
                let mut runtime = runtime::Builder::new_current_thread();
                let thread = spawn_blocking(move || runtime.enable_all().build()?.block_on(work));
                async { thread.await? }
            });
            best = best.max(try_join_all(running).await?.iter().sum());
        }
        harness.results.add(&name, vec![("ops/s", best)]);
    }
    if let Some(ratio) = harness.results.ratio(&name(2), &name(1)) {
        let results = &mut harness.results;
        results.judge("threads/instant/2 to 1", ratio, 1.7..);
    }
    Ok(())
}

async fn count(
    endpoint: Endpoint,
    server: SocketAddr,
    start: Arc<Barrier>,
    duration: Duration,
) -> Result<f64> {
    let connection = endpoint.connect(server).await;
    start.wait().await;
    let word = connection?.offered_region()?.atomic_u64(0)?;
    let tasks = (0..16).map(|_| FetchAdd::new(word.clone()));
    let report = Load::lasting(duration).run(tasks, |_| {}).await?;
    FetchAdd::check_each_once(&report.tasks)?;
    Ok(report.rate())
}
