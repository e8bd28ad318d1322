//! Testing a service on a simulated network: two customers race for a seat while a fault strikes.

use tokio_rdma::names::{Client, Counter, Directory};
use tokio_rdma::testing::{Host, Network};
use tokio_rdma::{Outcome, Result};

const FREE: u64 = 0;
const ALICE: u64 = 1;
const BOB: u64 = 2;

/// The service: books the seat, and says whether `customer` has it.
async fn book(seat: &Counter, customer: u64) -> Result<bool> {
    let attempt = match seat.compare_exchange(FREE, customer).await {
        // It may have run. Once more is harmless, and tells who has the seat.
        Err(error) if error.outcome() == Outcome::Unknown => {
            seat.compare_exchange(FREE, customer).await?
        }
        attempt => attempt?,
    };
    Ok(attempt.is_ok() || attempt == Err(customer))
}

/// The same with a common bug: it retries as if the failed attempt had done nothing.
async fn book_naively(seat: &Counter, customer: u64) -> Result<bool> {
    match seat.compare_exchange(FREE, customer).await {
        Ok(attempt) => Ok(attempt.is_ok()),
        Err(_) => Ok(seat.compare_exchange(FREE, customer).await?.is_ok()),
    }
}

/// Runs one race with `fault` on Alice's host. Gives who has the seat, and who was told so.
async fn race(
    seed: u64,
    fault: fn(&Host),
    book: impl AsyncFn(&Counter, u64) -> Result<bool>,
) -> Result<(u64, Vec<u64>)> {
    let network = Network::new(seed);
    let (server, alice, bob) = (network.host(), network.host(), network.host());

    let (endpoint, addr) = (server.endpoint(), (server.ip(), 7471));
    let directory = Directory::new(&endpoint)?;
    directory.publish_counter("seat", FREE).await?;
    let serving = tokio::spawn(directory.serve(endpoint.listen(addr).await?));

    let open = async |host: &Host| {
        let client = Client::builder(&host.endpoint()).reconnect(true);
        client.connect(addr).await?.open_counter("seat").await
    };
    let (alices, bobs) = (open(&alice).await?, open(&bob).await?);

    fault(&alice);
    let (to_alice, to_bob) = tokio::try_join!(book(&alices, ALICE), book(&bobs, BOB))?;
    let told = [to_alice.then_some(ALICE), to_bob.then_some(BOB)];
    let holder = bobs.load().await?;
    serving.abort();
    Ok((holder, told.into_iter().flatten().collect()))
}

// The clock is paused, so timeouts take no real time and each seed always gives the same run.
#[tokio::test(start_paused = true)]
async fn only_the_holder_is_told_that_the_seat_is_theirs() -> Result<()> {
    let mut holders = Vec::new();
    for fault in [Host::lose_next_request, Host::lose_next_reply] {
        for seed in 0..100 {
            let (holder, told) = race(seed, fault, book).await?;
            assert_eq!(told, [holder], "seed {seed}");
            holders.push(holder);
        }
    }
    let both_won = holders.contains(&ALICE) && holders.contains(&BOB);
    assert!(both_won, "the race always went one way");
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn some_seed_finds_the_naive_retry() -> Result<()> {
    for seed in 0..100 {
        let (holder, told) = race(seed, Host::lose_next_reply, book_naively).await?;
        if told.is_empty() {
            // Her first attempt took the seat, and her second found it taken.
            assert_eq!(holder, ALICE, "seed {seed}");
            return Ok(());
        }
    }
    panic!("no seed showed the bug");
}
