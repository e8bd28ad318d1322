//! Rates at the level of the device traits: `cargo bench -p tokio-rdma-soft`.

#[expect(dead_code, reason = "the tests use more of it")]
#[path = "../tests/device/harness.rs"]
mod harness;

use std::time::Instant;

use harness::{SIGNALED, Setup, add, write};
use tokio_rdma_device::Status;
use tokio_rdma_soft::sim::Network;

/// Adds per second, each posted and completed on its own, with `window` in flight.
async fn adds(setup: Setup, window: u64, count: u64) -> f64 {
    let depths = harness::params(64, 64);
    let (mut client, server) = Setup {
        ask: depths.clone(),
        grant: depths,
        ..setup
    }
    .connect()
    .await;
    let (word, cells) = (server.shared(8).await, client.private(8 * 64).await);
    let start = Instant::now();
    for step in 0..count + window {
        if step >= window {
            assert_eq!(client.status().await, Status::SUCCESS);
        }
        if step < count {
            client.post(&[(
                add(word.at(0), 1),
                SIGNALED,
                &[cells.part(8 * (step % window), 8)],
            )]);
        }
    }
    assert_eq!(word.word(0), count);
    count as f64 / start.elapsed().as_secs_f64()
}

/// Bytes per second, in WRITEs of 64 MiB.
async fn writes() -> f64 {
    const LEN: usize = 64 << 20;
    let (mut client, server) = Setup::tcp().connect().await;
    let (source, target) = (client.private(LEN).await, server.shared(LEN).await);
    let start = Instant::now();
    for _ in 0..16 {
        assert_eq!(
            client.run(write(target.at(0)), &source.all()).await,
            Status::SUCCESS
        );
    }
    (16 * LEN) as f64 / start.elapsed().as_secs_f64()
}

fn simulated(seed: u64) -> Setup {
    let network = Network::new(seed);
    Setup::sim(&network.host(), &network.host())
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    for _ in 0..3 {
        let one = adds(Setup::tcp(), 1, 30_000).await;
        let many = adds(Setup::tcp(), 64, 600_000).await;
        println!(
            "soft0: {one:.0} adds/s one at a time, {many:.0} with 64 in flight: {:.1} times",
            many / one
        );
    }
    println!(
        "soft0: {:.2} GB/s in WRITEs of 64 MiB",
        writes().await / 1e9
    );

    tokio::time::pause();
    println!(
        "in memory: {:.0} adds/s one at a time",
        adds(simulated(0), 1, 100_000).await
    );
    let start = Instant::now();
    for seed in 0..10_000 {
        adds(simulated(seed), 4, 20).await;
    }
    println!(
        "in memory: {:.0} runs/s of a connect and 20 adds",
        1e4 / start.elapsed().as_secs_f64()
    );
}
