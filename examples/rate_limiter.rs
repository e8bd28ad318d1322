//! A token bucket that limits the rate of any number of processes together.
//!
//! The bucket is one named counter. Only its owner refills it, so no clocks have to agree.

use std::error::Error;
use std::net::SocketAddr;
use std::process::Command;
use std::time::Duration;

use clap::Parser;
use tokio::time::{self, Instant, MissedTickBehavior};
use tokio_rdma::names::{Client, Counter, Directory};
use tokio_rdma::{Endpoint, Fabric};

/// The bucket gains one token in each `PERIOD`, and holds at most `BURST`.
const PERIOD: Duration = Duration::from_millis(10);
const BURST: u64 = 10;
const WORKERS: u64 = 3;
const JOBS_EACH: u64 = 20;

/// Owns a bucket, starts workers that share it, and checks that they kept to its rate.
#[derive(Parser)]
struct Args {
    /// Be one of the workers of the owner at this address
    #[arg(long, value_name = "ADDR")]
    worker: Option<SocketAddr>,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let args = Args::parse();
    let endpoint = Endpoint::builder().fabric(Fabric::Auto).build()?;
    eprintln!("fabric: {}", endpoint.fabric());
    match args.worker {
        Some(owner) => Ok(work(&endpoint, owner).await?),
        None => demo(&endpoint).await,
    }
}

/// Waits for a token. A failure can waste one, but never lets a job through without one.
async fn acquire(bucket: &Counter) -> tokio_rdma::Result<()> {
    // `fetch_sub` would take an empty bucket below zero.
    while bucket.try_update(|n| n.checked_sub(1)).await?.is_err() {
        time::sleep(PERIOD).await;
    }
    Ok(())
}

/// Adds a token if there is room for it, and says whether there was.
async fn refill(bucket: &Counter) -> tokio_rdma::Result<bool> {
    let one_more = |n| (n < BURST).then(|| n + 1);
    Ok(bucket.try_update(one_more).await?.is_ok())
}

async fn work(endpoint: &Endpoint, owner: SocketAddr) -> tokio_rdma::Result<()> {
    let client = Client::connect(endpoint, owner).await?;
    let bucket = client.open_counter("tokens").await?;
    for job in 0..JOBS_EACH {
        acquire(&bucket).await?;
        println!("process {} runs job {job}", std::process::id());
    }
    client.close().await
}

async fn demo(endpoint: &Endpoint) -> Result<(), Box<dyn Error>> {
    let directory = Directory::new(endpoint)?;
    directory.publish_counter("tokens", BURST).await?;
    let listener = endpoint.listen((endpoint.local_ip()?, 0)).await?;
    let owner = listener.local_addr();
    tokio::spawn(directory.serve(listener));
    println!("listening on {owner}");
    let bucket = directory.open_counter("tokens").await?;

    let mut worker = Command::new(std::env::current_exe()?);
    worker.arg(format!("--worker={owner}"));
    let workers: Result<Vec<_>, _> = (0..WORKERS).map(|_| worker.spawn()).collect();

    let start = Instant::now();
    let mut ticks = time::interval_at(start + PERIOD, PERIOD);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
    let mut issued = BURST;
    for mut worker in workers? {
        // The bucket is refilled for as long as any worker runs.
        while worker.try_wait()?.is_none() {
            ticks.tick().await;
            issued += u64::from(refill(&bucket).await?);
        }
        assert!(worker.wait()?.success(), "a worker failed");
    }

    let (taken, elapsed) = (issued - bucket.load().await?, start.elapsed());
    assert_eq!(taken, WORKERS * JOBS_EACH, "each job takes one token");
    assert!(
        elapsed >= PERIOD * u32::try_from(taken - BURST)?,
        "too fast"
    );
    println!("{taken} jobs in {elapsed:.2?}");
    Ok(())
}
