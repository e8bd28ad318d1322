//! Once warm, an operation allocates nothing on the thread that runs it and its driver.

use std::time::Duration;

use test_support::allocations;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_rdma::{Options, Result};

use crate::streaming::stream_pair;
use crate::support::*;

/// Lists grow to their peak at moments that depend on timing, so a run of operations may start again
/// after an allocation. But the clean run must be longer than all that came before it, twice over,
/// which a list that keeps doubling never allows.
async fn assert_settles<F: Future<Output = Result<T>>, T>(what: &str, operation: impl Fn() -> F) {
    const SHORTEST_RUN: u64 = 300;
    const LONGEST_WARM_UP: u64 = 3000;
    let (mut done, mut warm_up) = (0, 0);
    let first = allocations();
    while done < SHORTEST_RUN + 3 * warm_up {
        let before = allocations();
        operation().await.unwrap();
        done += 1;
        if allocations() != before {
            warm_up = done;
            assert!(
                done < LONGEST_WARM_UP,
                "{what} allocates after {done} operations, and has {} times",
                allocations() - first
            );
        }
    }
}

#[test]
#[should_panic = "a list that grows allocates after"]
fn a_rare_allocation_is_seen() {
    let list = std::cell::RefCell::new(Vec::new());
    let push = || {
        list.borrow_mut().push(1u64);
        std::future::ready(Ok(()))
    };
    current_thread().block_on(assert_settles("a list that grows", push));
}

#[test]
fn the_allocator_counts() {
    let before = allocations();
    std::hint::black_box(Box::new(1));
    assert_eq!(allocations(), before + 1);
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
fn keep_alives_allocate_nothing() {
    run(async {
        let often = Options::new().keep_alive(Some(Duration::from_millis(1)));
        let pair = pair_with(often, Options::new().keep_alive(None)).await?;
        let next_keep_alive = || async {
            let sent = pair.client.stats().requests;
            while pair.client.stats().requests == sent {
                tokio::task::yield_now().await;
            }
            Ok(())
        };
        assert_settles("a keep-alive", next_keep_alive).await;
        Ok(())
    });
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

#[test]
fn a_streams_writes_and_reads_allocate_nothing() {
    run(async {
        let options = Options::new().stream_buffer(8192);
        let ends = tokio::sync::Mutex::new(stream_pair(&endpoint(), &endpoint(), &options).await?);
        let exchange = || async {
            let (client, server) = &mut *ends.lock().await;
            client.write_all(&[1; 16]).await.unwrap();
            client.write_all(&[2; 1000]).await.unwrap();
            server.read_exact(&mut [0; 1016]).await.unwrap();
            Ok(())
        };
        assert_settles("a stream", exchange).await;
        Ok(())
    });
}
