//! The orderly stop, and what a client shows of its owner's coming and going.

use futures::future::join_all;
use tokio::time::{Instant, sleep};
use tokio_rdma::names::{Client, Counter, Status};
use tokio_rdma::{Error, ErrorKind, Outcome};

use crate::lives::*;
use crate::support::*;

/// Adds until that fails, and gives the number of successes and the failure.
async fn add_until_failure(counter: Counter) -> (u64, Error) {
    let mut added = 0;
    loop {
        match counter.fetch_add(1).await {
            Ok(_) => added += 1,
            Err(error) => return (added, error),
        }
    }
}

#[test]
fn a_stop_leaves_no_outcome_unknown_and_gives_the_exact_sum() {
    simulate(seeds(6), async |world| {
        let directory = &world.owner.directory;
        let mut counters = vec![directory.open_counter("orders").await?];
        for _ in 0..2 {
            let host = world.network.host();
            host.set_delay(ms(world.network.seed() % 3));
            let client = Client::connect(&host.endpoint(), world.owner.addr).await?;
            counters.extend(vec![client.open_counter("orders").await?; 4]);
        }
        let adders = counters.into_iter().map(add_until_failure);
        let adders: Vec<_> = adders.map(tokio::spawn).collect();
        sleep(ms(10)).await;
        let began = Instant::now();
        let values = directory.stop(ms(60_000)).await?;
        assert!(began.elapsed() < ms(1000), "it waited for the grace");

        let mut sum = 0;
        for (index, ended) in join_all(adders).await.into_iter().enumerate() {
            let (added, error) = ended.unwrap();
            let kind = [ErrorKind::Closed, ErrorKind::Disconnected][index.min(1)];
            assert_error(&error, kind, &["stop"]);
            assert_eq!(error.outcome(), Outcome::NotApplied);
            sum += added;
        }
        assert!(sum > 0);
        assert_eq!(values, [("orders".into(), sum)].into());
        assert_eq!(directory.stop(ms(0)).await?, values);
        assert_fails(world.owner.client().await, ErrorKind::NotListening, &[]);
        let late = directory.publish_counter("late", 0).await;
        assert_fails(late, ErrorKind::Closed, &["stopped"]);
        Ok(())
    });
}

#[test]
fn a_client_that_does_not_leave_is_cut_off_after_the_grace() {
    simulate([0], async |world| {
        let deaf = world.owner.raw_client().await?;
        let (_, word) = deaf.open(1, "orders").await?;
        let word = deaf.0.remote_region(word)?.atomic_u64(0)?;
        let mut stopping = start(world.owner.directory.stop(ms(2000))).await;
        assert_eq!(deaf.0.recv().await?[..], [0xc4]);
        sleep(ms(1900)).await;
        word.fetch_add(5).await?;
        assert_eq!((&mut stopping).await?["orders"], 5);
        assert!(word.fetch_add(1).await.is_err());
        Ok(())
    });
}

#[test]
fn the_life_after_a_stop_waits_only_if_a_lock_was_in_use() {
    simulate(0..3, async |world| {
        let (storage, mut life, client) = first_life(&world.network).await?;
        let ledger = client.open_lock("ledger").await?;
        for is_held in [false, true] {
            let mut guard = Some(ledger.lock().await?);
            if let Some(guard) = guard.take_if(|_| !is_held) {
                guard.unlock().await?;
            }
            life.directory.stop(ms(1000)).await?;
            (&mut life.serving).await.unwrap()?;
            let began = Instant::now();
            life = Life::begin(&life.host, store_on(&storage)).await?;
            assert_eq!(began.elapsed() > VALIDITY, is_held);
            assert!(guard.is_none_or(|guard| !guard.is_held()));
        }
        Ok(())
    });
}

#[test]
fn a_stop_that_cannot_save_says_what_is_lost() {
    simulate([0], async |world| {
        let (storage, life, client) = first_life(&world.network).await?;
        client.open_counter("orders").await?.fetch_add(41).await?;
        storage.set_full(true);
        let stopped = life.directory.stop(ms(1000)).await;
        assert_fails(
            stopped,
            ErrorKind::StoreFailed,
            &["\"orders\"", "41", "full"],
        );
        storage.set_full(false);
        let next = Life::begin(&life.host, store_on(&storage)).await?;
        assert_eq!(next.directory.stale_counters(), ["orders"]);
        Ok(())
    });
}

#[test]
fn the_status_and_the_error_counts_follow_an_outage() {
    simulate(0..3, async |world| {
        let (storage, life, _) = first_life(&world.network).await?;
        let (endpoint, owner) = (world.network.host().endpoint(), address(&life.host));
        let builder = Client::builder(&endpoint)
            .timeout(ms(1000))
            .backoff(ms(5), ms(10));
        let client = builder.reconnect(true).connect(owner).await?;
        let plain = Client::connect(&endpoint, owner).await?;
        let (ids, orders) = (
            client.open_sequence("ids").await?,
            client.open_counter("orders").await?,
        );
        let mut status = client.status();
        assert!(matches!(*status.borrow(), Status::Connected(addr) if addr == owner));

        life.directory.stop(ms(1000)).await?;
        assert!(assert_fails(ids.next_id().await, ErrorKind::TimedOut, &[]).is_retryable());
        assert_fails(orders.load().await, ErrorKind::TimedOut, &[]);
        assert!(
            matches!(&*status.borrow(), Status::Reconnecting(why) if why.kind() == ErrorKind::NotListening)
        );
        assert!(
            matches!(&*plain.status().borrow(), Status::Closed(why) if why.kind() == ErrorKind::Disconnected)
        );

        let waiting = start(orders.load()).await;
        let _life = Life::begin(&life.host, store_on(&storage)).await?;
        let began = Instant::now();
        drop(
            status
                .wait_for(|now| matches!(now, Status::Connected(_)))
                .await
                .unwrap(),
        );
        assert!(
            began.elapsed() < ms(100),
            "the back-off is not as it was set"
        );
        waiting.await?;
        let errors: Vec<_> = endpoint.stats().errors().collect();
        assert_eq!(errors, [(ErrorKind::TimedOut, 2)]);
        Ok(())
    });
}
