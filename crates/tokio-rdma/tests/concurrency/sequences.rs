//! A sequence, whose lone caller checks the owner's validity while its add is on its way.

use futures::future::try_join_all;
use tokio_rdma::Result;
use tokio_rdma::names::{Client, Directory};
use tokio_rdma::sync::Sequencer;
use tokio_rdma::testing::Storage;

use crate::support::*;

async fn take(sequence: Sequencer, count: usize) -> Result<Vec<u64>> {
    let mut ids = Vec::new();
    for _ in 0..count {
        ids.push(sequence.next_id().await?);
    }
    assert!(ids.is_sorted());
    Ok(ids)
}

#[test]
fn each_id_comes_once_as_callers_come_and_go_and_none_after_the_close() {
    run(async {
        let endpoint = endpoint();
        let directory = Directory::with_store(&endpoint, Storage::new().store()).await?;
        directory.publish_sequence("ids", 0).await?;
        let listener = listen(&endpoint).await?;
        let owner = listener.local_addr();
        tokio::spawn(directory.serve(listener));
        let client = Client::connect(&endpoint, owner).await?;
        let sequence = client.open_sequence("ids").await?;

        let mut ids = Vec::new();
        for callers in [1, 8, 1] {
            let tasks = (0..callers).map(|_| tokio::spawn(take(sequence.clone(), 30)));
            for taken in try_join_all(tasks).await.unwrap() {
                ids.extend(taken?);
            }
        }
        test_support::assert_each_once(ids, 0..300);
        client.close().await?;
        assert!(sequence.next_id().await.is_err());
        Ok(())
    });
}
