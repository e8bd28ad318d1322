//! When callers post on a card.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use futures::future::try_join_all;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use test_support::assert_each_once;
use tokio::task::{coop, spawn_blocking};
use tokio_rdma::{Access, Options, Result, Stats};

use crate::support::*;

const TASKS: usize = 8;
const ADDS: u64 = 500;

/// What the connection has done once each task has made its adds, on one of `words`.
async fn add_on(words: usize) -> Result<Stats> {
    let (client, _server) = pair_with(Options::new(), Access::ATOMIC).await?;
    let region = client.offered_region()?;
    let mut tasks = Vec::new();
    for task in 0..TASKS {
        let word = region.atomic_u64(task % words * 64)?;
        tasks.push(tokio::spawn(async move {
            for done in 0..ADDS {
                assert!(word.fetch_add(1).await.unwrap() >= done);
            }
        }));
    }
    try_join_all(tasks).await.unwrap();
    let total = region.atomic_u64(0)?.load().await?;
    assert_eq!(total, ADDS * (TASKS / words) as u64);
    Ok(client.stats())
}

#[test]
fn a_few_tasks_post_in_halves_unless_their_adds_can_be_combined() {
    let test = async {
        // Waiting for the whole wave would make chains of 8, and not waiting at all chains of 1.
        let spread = add_on(TASKS).await?;
        let chain = spread.requests as f64 / spread.posts as f64;
        assert!((2.0..4.1).contains(&chain), "{spread:?}");

        let hot = add_on(1).await?;
        assert!(hot.requests < ADDS + ADDS / 2, "{hot:?}");
        Ok(())
    };
    on_cards(&[CONNECTX], async {
        spawn_blocking(|| current_thread().block_on(test))
            .await
            .unwrap()
    });
}

#[test]
fn a_task_that_polls_on_its_way_gets_each_value_once_and_still_yields() {
    const WORDS: usize = 32;
    /// Tokio's budget for one poll of a task.
    const BUDGET: u64 = 128;
    let test = async {
        let (client, _server) = pair_with(Options::new(), Access::ATOMIC).await?;
        let region = client.offered_region()?;
        let words = (0..WORDS).map(|index| region.atomic_u64(index * 64));
        let words: &[_] = &words.collect::<Result<Vec<_>>>()?;
        let adds = stream::iter(0..WORDS * ADDS as usize)
            .map(|at| async move { Ok((at % WORDS, words[at % WORDS].fetch_add(1).await?)) })
            .buffer_unordered(WORDS);
        let mut adds = pin!(adds.try_collect());
        let priors: Result<Vec<_>> = poll_fn(|cx| {
            let before = client.stats().operations;
            let polled = adds.as_mut().poll(cx);
            let submitted = client.stats().operations - before;
            assert!(submitted <= 2 * BUDGET, "{submitted} in one poll");
            polled
        })
        .await;
        let priors = priors?;
        for word in 0..WORDS {
            let own = priors.iter().filter(|it| it.0 == word).map(|it| it.1);
            assert_each_once(own.collect(), 0..ADDS);
        }
        Ok(())
    };
    on_two_workers(async { tokio::spawn(test).await.unwrap() });
}

#[test]
fn a_long_join_polls_each_add_only_a_few_times() {
    const JOINED: u64 = 10_000;
    let test = async {
        let (client, _server) = pair_with(Options::new(), Access::ATOMIC).await?;
        let (word, polls) = (client.offered_region()?.atomic_u64(0)?, &AtomicU64::new(0));
        let adds = (0..JOINED).map(|_| {
            let mut add = Box::pin(word.fetch_add(1));
            poll_fn(move |cx| {
                polls.fetch_add(1, Relaxed);
                add.as_mut().poll(cx)
            })
        });
        assert_each_once(try_join_all(Vec::from_iter(adds)).await?, 0..JOINED);
        assert!(polls.load(Relaxed) <= 3 * JOINED, "{polls:?}");
        Ok(())
    };
    on_two_workers(async { tokio::spawn(test).await.unwrap() });
}

#[test]
fn operations_end_under_an_executor_that_never_renews_the_budget() {
    on_two_workers(async {
        let (client, _server) = pair_with(Options::new(), Access::ATOMIC).await?;
        let word = client.offered_region()?.atomic_u64(0)?;
        while coop::has_budget_remaining() {
            coop::consume_budget().await;
        }
        // They overlap, since a caller that polls for itself depends on the budget to end its slice.
        let mut adds = pin!(try_join_all((0..8).map(|_| word.fetch_add(1))));
        let began = Instant::now();
        loop {
            match adds.as_mut().now_or_never() {
                Some(priors) => return priors.map(|it| assert_each_once(it, 0..8)),
                None => assert!(began.elapsed() < PATIENCE, "it hangs"),
            }
        }
    });
}

/// Runs `test` on the fake, in `block_on` of a runtime with two workers.
fn on_two_workers(test: impl Future<Output = Result<()>> + Send + 'static) {
    let run = || with_workers(2).block_on(test);
    on_cards(&[CONNECTX], async { spawn_blocking(run).await.unwrap() });
}
