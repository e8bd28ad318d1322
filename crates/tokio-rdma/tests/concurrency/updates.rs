//! Compare-and-swap loops of many tasks on one word.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures::future::try_join_all;
use tokio_rdma::{AtomicWord, Result};

use crate::support::*;

async fn increment(word: &impl AtomicWord) -> Result<u64> {
    Ok(word.fetch_update(|n| Some(n + 1)).await?.unwrap())
}

#[test]
fn the_updates_of_one_connection_share_their_requests() {
    for runtime in [current_thread, multi_thread] {
        run_on(runtime, async {
            let pair = pair().await?;
            let word = pair.word();
            assert_counts(
                try_join_all((0..3000).map(|_| increment(&word))).await?,
                3000,
            );
            assert_eq!(word.load().await?, 3000);
            let requests = pair.client.stats().requests;
            assert!(requests < 3000, "{requests} requests");
            Ok(())
        });
    }
}

#[test]
fn each_task_gets_its_share_of_updates() {
    run(async {
        let pair = pair().await?;
        let spawn = |_| {
            let word = pair.word();
            tokio::spawn(async move {
                let mut count = 1;
                while increment(&word).await.unwrap() < 6400 {
                    count += 1;
                }
                count
            })
        };
        let counts = try_join_all((0..64).map(spawn)).await.unwrap();
        assert_eq!(counts.iter().sum::<u64>(), pair.word().load().await?);
        assert!(counts.iter().all(|&count| count >= 50), "{counts:?}");
        Ok(())
    });
}

#[test]
fn a_slow_closure_is_not_overtaken_for_ever_by_those_of_other_threads() {
    run_on(multi_thread, async {
        let (pair, is_done) = (pair().await?, Arc::new(AtomicBool::new(false)));
        let spawn = |_| {
            let (word, is_done) = (pair.word(), Arc::clone(&is_done));
            tokio::spawn(async move {
                let mut count = 0;
                while !is_done.load(Ordering::Relaxed) {
                    count += increment(&word).await.map(|_| 1).unwrap();
                }
                count
            })
        };
        let others: Vec<_> = (0..8).map(spawn).collect();
        until(|| pair.region.load_u64(0).unwrap() > 100).await;
        let slow = |n| Some(std::hint::black_box(pattern(n, 1 << 20)).len() as u64 + n);
        pair.word().fetch_update(slow).await?.unwrap();
        is_done.store(true, Ordering::Relaxed);
        let counts = try_join_all(others).await.unwrap();
        assert_eq!(
            pair.word().load().await?,
            counts.iter().sum::<u64>() + (1 << 20)
        );
        Ok(())
    });
}

#[test]
fn the_adds_of_a_connection_do_not_starve_its_swaps() {
    for (runtime, adders) in [
        (current_thread as fn() -> _, 1),
        (current_thread, 8),
        (multi_thread, 8),
    ] {
        run_on(runtime, async move {
            let (pair, is_done) = (pair().await?, Arc::new(AtomicBool::new(false)));
            let spawn = |_| {
                let (word, is_done) = (pair.word(), Arc::clone(&is_done));
                tokio::spawn(async move {
                    let mut count = 0;
                    while !is_done.load(Ordering::Relaxed) {
                        count += word.fetch_add(1).await.map(|_| 1).unwrap();
                    }
                    count
                })
            };
            let (adders, mut swapped): (Vec<_>, _) = ((0..adders).map(spawn).collect(), 0);
            for _ in 0..10 {
                until(|| pair.region.load_u64(0).unwrap() > 0).await;
                swapped += pair.word().swap(0).await?;
            }
            is_done.store(true, Ordering::Relaxed);
            let added: u64 = try_join_all(adders).await.unwrap().iter().sum();
            assert_eq!(swapped + pair.word().load().await?, added);
            Ok(())
        });
    }
}
