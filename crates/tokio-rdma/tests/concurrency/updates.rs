//! Compare-and-swap loops of many tasks on one word.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures::future::try_join_all;
use tokio::task::JoinHandle;
use tokio_rdma::{AtomicWord, RemoteAtomicU64, Result};

use crate::polling::block_on;
use crate::support::*;

async fn increment(word: &impl AtomicWord) -> Result<u64> {
    Ok(word.fetch_update(|n| Some(n + 1)).await?.unwrap())
}

#[derive(Clone, Copy)]
enum By {
    Add,
    Update,
}

/// Spawns a task that raises the word by 1 until it `is_done`, and says how often it did.
fn keep_counting(word: RemoteAtomicU64, is_done: &Arc<AtomicBool>, by: By) -> JoinHandle<u64> {
    let is_done = Arc::clone(is_done);
    tokio::spawn(async move {
        let mut count = 0;
        while !is_done.load(Ordering::Relaxed) {
            match by {
                By::Add => word.fetch_add(1).await.unwrap(),
                By::Update => increment(&word).await.unwrap(),
            };
            count += 1;
        }
        count
    })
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
        let spawn = |_| keep_counting(pair.word(), &is_done, By::Update);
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
            let spawn = |_| keep_counting(pair.word(), &is_done, By::Add);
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

#[test]
fn threads_that_are_slow_to_wake_get_their_updates_through_beside_adds() {
    run_on(multi_thread, async {
        let (pair, is_done) = (pair().await?, Arc::new(AtomicBool::new(false)));
        let adder = keep_counting(pair.word(), &is_done, By::Add);
        let spawn = |_| {
            let word = pair.word();
            tokio::task::spawn_blocking(move || {
                (0..20).try_for_each(|_| block_on(increment(&word)).map(drop))
            })
        };
        for result in try_join_all((0..4).map(spawn)).await.unwrap() {
            result?;
        }
        is_done.store(true, Ordering::Relaxed);
        let added = adder.await.unwrap();
        assert_eq!(pair.word().load().await?, added + 80);
        Ok(())
    });
}
