//! The software device's rates at the level of the device traits: `cargo bench --bench pipelining`.

#[path = "../tests/soft/carriers.rs"]
mod carriers;

use std::time::Instant;

use carriers::{in_memory, over_tcp};
use test_support::device::*;
use tokio_rdma_device::{Access, QueueSizes, Status};
use tokio_rdma_soft::sim::Network;

/// Adds per second, each posted and completed on its own, with `window` in flight.
async fn adds(rig: Rig, window: u64, count: u64) -> f64 {
    let sizes = QueueSizes { send: 64, ..SIZES };
    let rig = Rig { sizes, ..rig };
    let (mut client, server) = rig.pair_with(params(64, 64), params(64, 64)).await.ends();
    let (word, cells) = (
        server.shared(&[0; 8]).await,
        client.private(&[0; 8 * 64]).await,
    );
    let start = Instant::now();
    for step in 0..count + window {
        if step >= window {
            assert_eq!(client.status().await, Status::SUCCESS);
        }
        if step < count {
            client.post([Work::add(
                word.remote(0),
                1,
                cells.part(8 * (step % window), 8),
            )]);
        }
    }
    assert_eq!(word.word(0), count);
    count as f64 / start.elapsed().as_secs_f64()
}

/// Bytes per second, in WRITEs of 64 MiB.
async fn writes() -> f64 {
    const LEN: usize = 64 << 20;
    let (mut client, server) = over_tcp().connect().await;
    let (source, target) = (
        client.zeroed(LEN, Access::LOCAL_WRITE).await,
        server.zeroed(LEN, Access::all()).await,
    );
    let start = Instant::now();
    for _ in 0..16 {
        assert_eq!(
            client
                .run(Work::write(target.remote(0), &[source.whole()]))
                .await,
            Status::SUCCESS
        );
    }
    (16 * LEN) as f64 / start.elapsed().as_secs_f64()
}

fn simulated(seed: u64) -> Rig {
    let network = Network::new(seed);
    in_memory(&network.host(), &network.host())
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    for _ in 0..3 {
        let one = adds(over_tcp(), 1, 30_000).await;
        let many = adds(over_tcp(), 64, 600_000).await;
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
