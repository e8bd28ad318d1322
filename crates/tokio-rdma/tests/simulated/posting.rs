//! What reaches the device, counted there: chains, signals, combining, inlining and registrations.

use futures::future::try_join_all;
use tokio_rdma::Options;
use tokio_rdma_device::Opcode;

use crate::support::*;

fn quiet() -> Options {
    Options::new().keep_alive(None)
}

/// The addends of the adds that the client has posted since its journal began.
fn addends(world: &World) -> Vec<u64> {
    let addend = |opcode| match opcode {
        Opcode::FetchAdd { addend, .. } => Some(addend),
        _ => None,
    };
    world
        .client
        .rig()
        .journal()
        .requests
        .into_iter()
        .filter_map(addend)
        .collect()
}

#[test]
fn a_lone_add_is_posted_by_its_first_poll() {
    simulate(async |world| {
        let pair = world.pair().await?;
        let word = pair.word();
        count(&word, 16, 3).await?;
        for _ in 0..10 {
            let before = world.client.rig().counters().posts;
            let add = start(word.fetch_add(1)).await;
            assert_eq!(world.client.rig().counters().posts, before + 1);
            add.await?;
        }
        Ok(())
    });
}

#[test]
fn a_wave_of_tasks_leaves_in_one_post_with_one_signal() {
    for (combine, tasks, requests) in [(false, 16, 16), (true, 16, 1), (true, 256, 1)] {
        simulate(async move |world| {
            let pair = world.pair_with(quiet().combine(combine), quiet()).await?;
            // While this is on its way the first adds queue up, and so begin as one wave.
            world.client.set_delay(MILLISECOND);
            let word = pair.word();
            drop(start(word.load()).await);
            let mut waiting = Vec::new();
            for _ in 0..tasks {
                let word = word.clone();
                waiting.push(
                    start(async move {
                        for _ in 0..50 {
                            word.fetch_add(1).await.unwrap();
                        }
                    })
                    .await,
                );
            }
            try_join_all(waiting.into_iter().map(tokio::spawn))
                .await
                .unwrap();
            let counters = world.client.rig().counters();
            assert_eq!((counters.posts, counters.signalled), (51, 51));
            assert_eq!(counters.requests, 1 + 50 * requests);
            assert_eq!(pair.region.load_u64(0)?, 50 * tasks);
            Ok(())
        });
    }
}

#[test]
fn a_woken_future_that_is_never_polled_holds_up_no_post() {
    simulate(async |world| {
        let pair = world.pair_with(quiet(), quiet()).await?;
        let word = pair.word();
        let neglected = start(word.fetch_add(1)).await;
        settle().await;
        let began = tokio::time::Instant::now();
        assert_eq!(word.fetch_add(1).await?, 1);
        assert!(began.elapsed().is_zero());
        assert_eq!(neglected.await?, 0);
        Ok(())
    });
}

#[test]
fn adds_subs_and_loads_that_wait_together_leave_as_one_and_wrap_around() {
    simulate(async |world| {
        let pair = world.pair().await?;
        let (word, elsewhere) = (pair.word(), pair.remote.atomic_u64(8)?);
        word.store(u64::MAX - 1).await?;
        let _occupying = start(elsewhere.load()).await;
        world.client.rig().keep_journal();
        let priors = tokio::try_join!(
            biased;
            word.fetch_add(3),
            word.load(),
            word.fetch_sub(2),
            word.fetch_add(u64::MAX),
            word.fetch_add(7),
        )?;
        assert_eq!(priors, (u64::MAX - 1, 1, 1, u64::MAX, u64::MAX - 1));
        assert_eq!((addends(world), pair.region.load_u64(0)?), (vec![7], 5));
        assert_eq!(pair.client.stats().combined, 4);
        Ok(())
    });
}

#[test]
fn an_add_dropped_before_the_post_is_not_in_the_sum_and_one_dropped_after_it_is() {
    for victim in 0..3 {
        simulate(async move |world| {
            let pair = world.pair().await?;
            let (word, elsewhere) = (pair.word(), pair.remote.atomic_u64(8)?);
            world.client.set_delay(10 * MILLISECOND);
            let _occupying = start(elsewhere.load()).await;
            world.client.rig().keep_journal();
            let mut adds = Vec::new();
            for addend in [1, 1000, 10, 100] {
                adds.push(start(word.fetch_add(addend)).await);
            }
            drop(adds.remove(1));
            settle().await;
            assert_eq!(addends(world), [111]);

            let mut wanted = vec![0, 1, 11];
            drop((adds.remove(victim), wanted.remove(victim)));
            assert_eq!(try_join_all(adds).await?, wanted);
            assert_eq!(pair.region.load_u64(0)?, 111);
            Ok(())
        });
    }
}

#[test]
fn compare_and_swaps_and_the_adds_of_a_batch_are_never_combined() {
    simulate(async |world| {
        let pair = world.pair().await?;
        let word = pair.word();
        let _occupying = start(word.load()).await;
        world.client.rig().keep_journal();
        let batch = async {
            Ok(pair
                .client
                .batch()
                .fetch_add(&word, 2)
                .fetch_add(&word, 4)
                .run()
                .await?)
        };
        let exchange = || word.compare_exchange(1000, 0);
        let _ = tokio::try_join!(biased; word.fetch_add(1), batch, exchange(), exchange(), word.fetch_add(8))?;
        assert_eq!(addends(world), [9, 2, 4]);
        assert_eq!(world.client.rig().journal().requests.len(), 5);
        Ok(())
    });
}

#[test]
fn what_is_done_does_not_wait_behind_a_stalled_send_of_the_same_chain() {
    simulate(async |world| {
        let pair = world.pair_with(quiet(), quiet().receive_slots(1)).await?;
        let word = pair.word();
        let _occupying = start(word.load()).await;
        let add = start(word.fetch_add(1)).await;
        let _stalled = start(pair.client.send_slice(b"stalls")).await;
        assert_eq!(add.await?, 0);
        assert_eq!(
            (pair.client.is_closed(), pair.client.stats().posts),
            (false, 2)
        );
        Ok(())
    });
}

#[test]
fn small_transfers_go_inline_and_pooled_ones_register_once() {
    simulate(async |world| {
        let pair = world
            .pair_with(quiet(), quiet().receive_pool(4, 4096))
            .await?;
        let registrations =
            || [&world.client, &world.server].map(|host| host.rig().counters().registrations);
        let [client, server] = registrations();
        for (len, registered) in [(128, 0), (4096, 1)] {
            for _ in 0..50 {
                pair.remote.write_slice(0, &pattern(1, len)).await?;
                pair.client.send_slice(&pattern(1, len)).await?;
                pair.server.recv().await?;
            }
            assert_eq!(world.client.rig().counters().inline, 100);
            assert_eq!(registrations(), [client + registered, server]);
        }
        // Some providers would send only the first of these inline.
        let parts = vec![pair.client.buffer(4)?, pair.client.buffer(4)?];
        pair.remote.write_vectored(0, parts).await?;
        assert_eq!(world.client.rig().counters().inline, 100);
        Ok(())
    });
}

#[test]
fn once_the_batch_that_blocks_the_line_is_withdrawn_what_fits_is_posted() {
    simulate(async |world| {
        let pair = world
            .pair_with(quiet().send_queue_depth(2), quiet().receive_slots(1))
            .await?;
        let (client, word) = (&pair.client, pair.word());
        // The server posts no receive, so this keeps one of the two slots.
        let _stalled = start(client.send_slice(b"x")).await;
        let blocking = start(client.batch().load(&word).load(&word).run()).await;
        let _behind = start(word.load()).await;
        settle().await;
        let before = client.stats().requests;
        drop(blocking);
        settle().await;
        assert_eq!(client.stats().requests, before + 1);
        Ok(())
    });
}
