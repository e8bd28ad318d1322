//! A barrier for any number of hosts, made of one counter: add 1, and wait for the others' adds.

use futures::future::try_join_all;
use tokio_rdma::names::{Client, Counter, Directory};
use tokio_rdma::{Endpoint, Fabric, Result};

const PARTIES: u64 = 4;
const ROUNDS: u64 = 5;

/// Returns once all parties have arrived. The counter only grows, so the barrier needs no reset, and
/// a party that looks late cannot miss its round.
async fn meet(arrivals: &Counter) -> Result<()> {
    let round = arrivals.fetch_add(1).await? / PARTIES;
    arrivals
        .wait_for(|count| count >= (round + 1) * PARTIES)
        .await?;
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let endpoint = Endpoint::builder().fabric(Fabric::Auto).build()?;
    eprintln!("fabric: {}", endpoint.fabric());
    let directory = Directory::new(&endpoint)?;
    directory.publish_counter("arrivals", 0).await?;
    let listener = endpoint.listen((endpoint.local_ip()?, 0)).await?;
    let owner = listener.local_addr();
    tokio::spawn(directory.serve(listener));

    // Each party has a connection of its own, and could be on any host.
    let party = async |number| {
        let client = Client::connect(&endpoint, owner).await?;
        let arrivals = client.open_counter("arrivals").await?;
        for round in 0..ROUNDS {
            println!("round {round}: party {number} is at work");
            meet(&arrivals).await?;
        }
        client.close().await
    };
    try_join_all((0..PARTIES).map(party)).await?;
    Ok(())
}
