//! A name costs an operation no allocation, and neither does a leased id.

use futures::future::try_join3;
use test_support::allocations;
use tokio_rdma::Result;
use tokio_rdma::sync::Sequencer;

use crate::support::*;

/// The fewest allocations in a hundred operations, since lists grow at moments that timing decides.
async fn fewest<F: Future<Output = Result<T>>, T>(operation: impl Fn() -> F) -> Result<u64> {
    let mut fewest = u64::MAX;
    for _ in 0..5 {
        let before = allocations();
        for _ in 0..100 {
            operation().await?;
        }
        fewest = fewest.min(allocations() - before);
    }
    Ok(fewest)
}

#[test]
fn counting_allocates_nothing_before_or_after_a_reconnection() {
    run(async {
        let owner = Owner::start().await?;
        let client = owner.reconnecting_client().await?;
        let orders = client.open_counter("orders").await?;
        assert_eq!(fewest(|| orders.fetch_add(1)).await?, 0);
        let together = || try_join3(orders.fetch_add(1), orders.fetch_sub(1), orders.load());
        assert_eq!(fewest(together).await?, 0);
        client.connection().close().await?;
        assert_eq!(fewest(|| orders.fetch_add(1)).await?, 0);

        let ids = Sequencer::leased(orders, 1 << 20).await?;
        assert_eq!(fewest(|| ids.next_id()).await?, 0);
        assert!(fewest(|| async { Ok(std::hint::black_box(Box::new(1))) }).await? >= 100);
        Ok(())
    });
}
