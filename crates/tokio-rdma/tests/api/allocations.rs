//! Once warm, an operation allocates nothing on the thread that runs it and its driver.

use tokio_rdma::{Options, Result};

use crate::allocator::ALLOCATIONS;
use crate::support::*;

/// Lists grow to their peak at moments that depend on timing, so one clean stretch has to do. An
/// allocation per operation would leave none.
async fn assert_settles<F: Future<Output = Result<T>>, T>(what: &str, operation: impl Fn() -> F) {
    let mut counts = [0; 8];
    for count in &mut counts {
        let before = ALLOCATIONS.get();
        for _ in 0..100 {
            operation().await.unwrap();
        }
        *count = ALLOCATIONS.get() - before;
        if *count == 0 {
            return;
        }
    }
    panic!("{what}: {counts:?} allocations in each 100");
}

#[test]
fn the_allocator_counts() {
    let before = ALLOCATIONS.get();
    std::hint::black_box(Box::new(1));
    assert_eq!(ALLOCATIONS.get(), before + 1);
}

#[test]
fn atomics_allocate_nothing() {
    for combine in [false, true] {
        run(async move {
            let pair = pair_with(Options::new().combine(combine), Options::new()).await?;
            let word = &pair.word();
            assert_settles("fetch_add", || word.fetch_add(1)).await;
            assert_settles("fetch_xor", || word.fetch_xor(1)).await;
            let together =
                || async { tokio::try_join!(word.fetch_add(1), word.fetch_sub(1), word.load()) };
            assert_settles("adds that wait together", together).await;
            Ok(())
        });
    }
}

#[test]
fn transfers_messages_and_short_batches_allocate_nothing() {
    run(async {
        let pair = pair_with(Options::new(), Options::new().receive_pool(4, 1000)).await?;
        let (client, remote, word) = (&pair.client, &pair.remote, &pair.word());
        assert_settles("inline WRITE", || remote.write_slice(8, &[1; 16])).await;
        assert_settles("WRITE", || remote.write_slice(8, &[1; 1000])).await;
        assert_settles("READ", || async {
            Ok(remote.read(8, client.buffer(1000)?).await?)
        })
        .await;
        let message =
            || async { tokio::try_join!(client.send_slice(&[1; 1000]), pair.server.recv()) };
        assert_settles("SEND", message).await;
        let batch = || async {
            Ok(client
                .batch()
                .write(remote, 8, client.buffer(200)?)
                .fetch_add(word, 1)
                .run()
                .await?)
        };
        assert_settles("batch", batch).await;
        Ok(())
    });
}
