//! One connection that many threads use.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use futures::future::try_join_all;
use tokio::runtime::Handle;
use tokio::time::sleep;
use tokio_rdma::{Access, Options, Polling};

use crate::history::History;
use crate::history::workload::{Plan, dawdle};
use crate::polling::{block_on, poll_once};
use crate::support::*;

#[test]
fn histories_of_several_threads_are_linearisable() {
    run_on(multi_thread, async {
        let (owner, clients) = (endpoint(), endpoint());
        let mut listener = listen(&owner).await?;
        for seed in seeds(60) {
            let mut rng = Rng::with_seed(seed);
            let plan = Plan::new(&mut rng, 0);
            let region = owner.share(8, Access::ATOMIC)?;
            region.write_slice(0, &plan.code.initial().to_ne_bytes())?;
            let mut pairs = Vec::new();
            for _ in 0..rng.u8(1..=2) {
                let asking = Options::new()
                    .combine(rng.u8(..3) > 0)
                    .send_queue_depth(rng.choice([1, 2, 5, 128]).unwrap());
                pairs.push(
                    Pair::connect(&clients, &asking, &mut listener, &Options::new(), &region)
                        .await?,
                );
            }
            let words: Vec<_> = pairs.iter().map(Pair::word).collect();
            let spawn = |(number, task)| match number % 4 {
                3 => tokio::task::spawn_blocking(|| block_on(task)),
                _ => tokio::spawn(task),
            };
            let tasks: Vec<_> = plan
                .tasks(&words, &mut rng)
                .into_iter()
                .enumerate()
                .map(spawn)
                .collect();
            if rng.u8(..3) == 0 {
                dawdle(&mut rng, 2).await;
                pairs[0].client.close().await?;
            }
            let records = try_join_all(tasks).await.unwrap().concat();
            // Closing waits for the operations whose futures were dropped.
            try_join_all(pairs.iter().map(|pair| pair.client.close())).await?;
            let last = plan.code.applied(region.load_u64(0)?);
            let history = History { records, last };
            assert_eq!(history.check(), Ok(()), "seed {seed}: {history:#x?}");
        }
        Ok(())
    });
}

#[test]
fn a_worker_that_is_blocked_strands_no_operation_of_its_lane() {
    for polling in [Polling::Adaptive, Polling::Events] {
        block_a_worker_after_its_adds(polling);
    }
}

fn block_a_worker_after_its_adds(polling: Polling) {
    run_on(multi_thread, async move {
        let endpoint = builder().polling(polling).build()?;
        let (mut listener, plain) = (listen(&endpoint).await?, Options::new());
        let region = endpoint.share(8, Access::ATOMIC)?;
        let pair = Pair::connect(&endpoint, &plain, &mut listener, &plain, &region).await?;
        // The futures have to outlive the task that starts them.
        let word = &*Box::leak(Box::new(pair.word()));
        for _ in 0..10 {
            let (hand_over, handed) = tokio::sync::oneshot::channel();
            let (unblock, blocked) = mpsc::channel::<()>();
            let (adds, blocked_adds) = mpsc::channel();
            let blocker = tokio::spawn(async move {
                let mut started = Vec::new();
                for _ in 0..8 {
                    let mut add = Box::pin(futures::future::maybe_done(word.fetch_add(1)));
                    let _ = poll_once(&mut add).await;
                    started.push(add);
                }
                adds.send(started).unwrap();
                let _ = blocked.recv();
            });
            thread::spawn(move || {
                let priors = blocked_adds.recv().unwrap().into_iter().map(|mut add| {
                    block_on(&mut add);
                    add.as_mut().take_output().unwrap()
                });
                hand_over
                    .send(priors.collect::<Result<Vec<_>, _>>())
                    .unwrap();
                drop(unblock);
            });
            let priors = handed.await.unwrap()?;
            assert_eq!(priors.len(), 8);
            blocker.await.unwrap();
        }
        assert_eq!(word.load().await?, 80);
        pair.client.close().await
    });
}

#[test]
fn a_member_that_blocks_its_worker_after_an_update_holds_up_no_other_update() {
    run_on(multi_thread, async {
        let pair = pair().await?;
        for _ in 0..20 {
            let (word, other) = (pair.word(), pair.word());
            let member = tokio::spawn(async move {
                let increase = || word.fetch_update(|n| Some(n + 1));
                try_join_all([increase(), increase()]).await?;
                let meanwhile = move || block_on(other.fetch_update(|n| Some(n + 1)));
                thread::spawn(meanwhile).join().unwrap()
            });
            member.await.unwrap()?.unwrap();
        }
        assert_eq!(pair.word().load().await?, 60);
        pair.client.close().await
    });
}

#[test]
fn under_back_pressure_threads_are_served_in_the_order_of_their_arrival() {
    run_on(multi_thread, async {
        let asking = Options::new().send_queue_depth(1).combine(false);
        let pair = pair_with(asking, Options::new().receive_slots(1)).await?;
        let stalled = start(pair.client.send_slice(b"holds the one slot")).await;
        let word = pair.word();
        // This thread and others take turns. Each of those has gone before its add can be posted.
        let add = || block_on(start(word.fetch_add(1)));
        let submit = |turn| match turn % 2 {
            0 => add(),
            _ => thread::scope(|scope| scope.spawn(add).join().unwrap()),
        };
        let adds: Vec<_> = (0..20).map(submit).collect();
        release(&pair).await?;
        stalled.await?;
        assert_eq!(try_join_all(adds).await?, Vec::from_iter(0..20));
        Ok(())
    });
}

#[test]
fn the_workers_come_to_rest_once_nothing_is_pending() {
    run_on(multi_thread, async {
        let quiet = || Options::new().keep_alive(None).receive_pool(2, 64);
        let pair = pair_with(quiet(), quiet()).await?;
        assert_counts(count(&pair.word(), 16, 50).await?, 800);
        let metrics = Handle::current().metrics();
        let parks = || {
            (0..metrics.num_workers())
                .map(|worker| metrics.worker_park_count(worker))
                .sum::<u64>()
        };
        let busy = || {
            (0..metrics.num_workers())
                .map(|worker| metrics.worker_total_busy_duration(worker))
                .sum::<Duration>()
        };
        // A driver that ticks would park 200 times, and one that spins would be busy throughout.
        eventually(|| async {
            let before = (parks(), busy());
            sleep(Duration::from_millis(200)).await;
            parks() - before.0 < 10 && busy() - before.1 < Duration::from_millis(5)
        })
        .await;
        Ok(())
    });
}

#[test]
fn an_idle_connection_that_64_threads_have_used_shrinks_to_32_kib() {
    const CONNECTIONS: usize = 8;
    in_own_process(&[], || {
        run_on(multi_thread, async {
            let (clients, owner) = (builder().shards(1).build()?, builder().shards(1).build()?);
            let (mut listener, region) = (listen(&owner).await?, owner.share(8, Access::ATOMIC)?);
            // The supervisor gives memory back on its ticks, which follow this timeout.
            let options = Options::new()
                .keep_alive(None)
                .send_timeout(Duration::from_millis(80));
            let mut connect =
                async || Pair::connect(&clients, &options, &mut listener, &options, &region).await;
            let use_from_64_threads = |pairs: &[Pair]| {
                let add = || {
                    pairs
                        .iter()
                        .try_for_each(|pair| block_on(pair.word().fetch_add(1)).map(drop))
                };
                (0..64).try_for_each(|_| thread::scope(|scope| scope.spawn(add).join().unwrap()))
            };
            // The first connection pays for the drivers, which all of a shard share.
            let mut pairs = vec![connect().await?];
            use_from_64_threads(&pairs)?;
            let before = test_support::heap_bytes();
            for _ in 0..CONNECTIONS {
                pairs.push(connect().await?);
            }
            let fresh = test_support::heap_bytes();
            // Half of the growth so far is the owner's ends.
            let without_clients = before.midpoint(fresh);
            use_from_64_threads(&pairs[1..])?;
            until(|| test_support::heap_bytes() < without_clients + CONNECTIONS * (32 << 10)).await;
            assert!(test_support::heap_bytes() > fresh, "no lane was made");
            Ok(())
        });
    });
}
