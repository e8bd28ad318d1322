//! A stored counter is exact, or it is refused.

use futures::future::try_join_all;
use tokio::time::sleep;
use tokio_rdma::Result;
use tokio_rdma::names::{Client, Directory};
use tokio_rdma::sync::Sequencer;
use tokio_rdma::testing::Storage;

use crate::lives::*;
use crate::support::*;

#[test]
fn it_is_exact_after_a_stop_and_refused_after_a_crash_until_it_is_set() {
    simulate(0..3, async |world| {
        let (storage, life, client) = first_life(&world.network).await?;
        let orders = client.open_counter("orders").await?;
        let leased = Sequencer::leased(orders.clone(), 100).await?;
        assert_eq!(leased.next_id().await?, 0);
        orders.fetch_add(7).await?;
        let life = life.stop_and_restart(&storage).await?;
        assert_eq!(life.directory.stale_counters(), [""; 0]);
        sleep(ms(1000)).await;
        assert_eq!(leased.next_id().await?, 1);
        assert_eq!(orders.fetch_add(1000).await?, 107);
        sleep(ms(1000)).await;

        // The doubt outlasts an orderly stop, and a withdrawal.
        let life = life.crash_and_restart(&storage).await?;
        assert_fails(orders.load().await, OwnerRestarted, &["1107"]);
        assert_fails(leased.next_id().await, OwnerRestarted, &[]);
        assert!(!life.directory.stop(ms(1000)).await?.contains_key("orders"));
        let life = life.stop_and_restart(&storage).await?;
        let withdrawn = client.open_counter("orders").await?;
        life.directory.withdraw("orders").await?;
        assert_fails(withdrawn.load().await, Withdrawn, &[]);
        life.directory.publish_counter("orders", 0).await?;
        assert_fails(withdrawn.load().await, Withdrawn, &[]);
        assert_eq!(life.directory.stale_counters(), ["orders"]);
        let early = [
            client.open_counter("orders").await?,
            life.directory.open_counter("orders").await?,
        ];
        for counter in &early {
            let words = ["1107", "tokio-rdma set"];
            assert!(!assert_fails(counter.fetch_add(1).await, InDoubt, &words).is_retryable());
            assert_fails(counter.remote().await, InDoubt, &words);
            assert_fails(counter.wait_for(|_| true).await, InDoubt, &words);
            assert_fails(Sequencer::strict(counter.clone()).await, InDoubt, &words);
        }

        client.set_counter("orders", 2000).await?;
        assert_eq!(life.directory.stale_counters(), [""; 0]);
        assert_eq!(
            client.open_counter("orders").await?.fetch_add(1).await?,
            2000
        );
        for counter in early {
            assert_eq!((counter.name(), counter.load().await?), ("orders", 2001));
        }
        client.set_counter("orders", 5).await?;
        assert_fails(client.set_counter("ids", 5).await, WrongKind, &[]);
        let life = life.stop_and_restart(&storage).await?;
        assert_eq!(orders_at(&life.directory).await?, 5);
        Ok(())
    });
}

#[test]
fn an_approximate_one_carries_on_and_its_old_handles_end() {
    simulate([0], async |world| {
        let (storage, life, client) = first_life(&world.network).await?;
        life.directory
            .publish_approximate_counter("hits", 10)
            .await?;
        let hits = client.open_counter("hits").await?;
        hits.fetch_add(5).await?;
        sleep(ms(1000)).await;
        hits.fetch_add(1).await?;
        let life = life.crash_and_restart(&storage).await?;
        life.directory
            .publish_approximate_counter("hits", 10)
            .await?;
        assert_eq!(client.open_counter("hits").await?.load().await?, 15);
        assert_fails(hits.load().await, OwnerRestarted, &[]);
        Ok(())
    });
}

#[test]
fn it_keeps_its_value_through_an_election_that_its_process_wins_in_the_end() {
    simulate(0..4, async |world| {
        let (storage, old, client) = first_life(&world.network).await?;
        let orders = client.open_counter("orders").await?;
        orders.fetch_add(1000).await?;
        // It never learns that it has lost the lead.
        old.isolate(&storage);
        if world.network.seed() % 2 == 1 {
            let other = Life::begin(&world.network.host(), store_on(&storage)).await?;
            assert_fails(orders_at(&other.directory).await, InDoubt, &[]);
            other.directory.stop(ms(0)).await?;
        }
        let _new = Life::begin(&old.host, store_on(&storage)).await?;
        assert_eq!(orders.fetch_add(1).await?, 1000);
        Ok(())
    });
}

#[test]
fn a_process_forgets_its_value_once_another_has_counted_on() {
    simulate([0], async |world| {
        let (storage, old, client) = first_life(&world.network).await?;
        client.open_counter("orders").await?.fetch_add(1000).await?;
        storage.depose();
        let other = Life::begin(&world.network.host(), store_on(&storage)).await?;
        other.directory.set_counter("orders", 3000).await?;
        other.crash(&storage);
        let new = Life::begin(&old.host, store_on(&storage)).await?;
        assert_fails(orders_at(&new.directory).await, InDoubt, &["3000"]);
        Ok(())
    });
}

#[test]
fn it_keeps_its_value_through_a_withdrawal_and_a_full_store() {
    simulate([0], async |world| {
        let (storage, life, client) = first_life(&world.network).await?;
        let straggler = client.open_counter("orders").await?.remote().await?;
        storage.set_full(true);
        straggler.fetch_add(40).await?;
        life.directory.withdraw("orders").await?;
        straggler.fetch_add(1).await?;
        life.directory.publish_counter("orders", 5).await?;
        assert_eq!(orders_at(&life.directory).await?, 41);
        life.directory.withdraw("orders").await?;
        sleep(ms(5000)).await;
        storage.set_full(false);
        straggler.fetch_add(1).await?;
        let life = life.stop_and_restart(&storage).await?;
        assert_eq!(orders_at(&life.directory).await?, 42);
        Ok(())
    });
}

#[test]
fn nobody_counts_at_an_owner_that_has_been_replaced() {
    simulate(0..3, async |world| {
        let (storage, old, _) = first_life(&world.network).await?;
        let connect = async || {
            let endpoint = world.network.host().endpoint();
            let client = Client::connect(&endpoint, address(&old.host));
            client.await?.open_counter("orders").await
        };
        let (loyal, lent) = (connect().await?, connect().await?.remote().await?);
        let own = old.directory.open_counter("orders").await?;
        let own_lent = own.remote().await?;
        old.isolate(&storage);
        // No timer of theirs gets to notice.
        world.network.suspend(VALIDITY);
        let (by_client, by_owner) = tokio::join!(loyal.compare_exchange(0, 1), own.fetch_add(1));
        assert_fails(by_client, TimedOut, &["vouched"]);
        assert_fails(by_owner, StoreFailed, &["leads"]);
        assert_fails(lent.fetch_add(1).await, PeerLost, &["leads"]);
        assert_fails(own_lent.fetch_add(1).await, StoreFailed, &["leads"]);
        Ok(())
    });
}

#[test]
fn an_add_that_is_vouched_for_only_after_its_reply_is_applied_once() {
    simulate(0..3, async |world| {
        let (_storage, owner, _) = first_life(&world.network).await?;
        let endpoint = world.network.host().endpoint();
        let client = Client::connect(&endpoint, address(&owner.host)).await?;
        let orders = client.open_counter("orders").await?;
        let before = orders.load().await?;
        // No timer gets to notice, so both are posted as if all were well.
        world.network.suspend(VALIDITY);
        let priors = futures::future::try_join(orders.fetch_add(1), orders.fetch_add(2)).await?;
        assert!([(before, before + 1), (before + 2, before)].contains(&priors));
        assert_eq!(orders.load().await?, before + 3);
        Ok(())
    });
}

#[test]
fn a_handle_does_not_follow_it_back_into_a_backup() {
    simulate([0], async |world| {
        let (storage, life, client) = first_life(&world.network).await?;
        let orders = client.open_counter("orders").await?;
        life.directory.stop(ms(1000)).await?;
        let backup = storage.copy();
        let life = life.stop_and_restart(&storage).await?;
        orders.fetch_add(9).await?;
        let _life = life.stop_and_restart(&backup).await?;
        assert_fails(orders.load().await, InvalidData, &["gone back"]);
        Ok(())
    });
}

#[test]
fn a_stop_of_thousands_leaves_all_exact_even_through_a_life_that_crashes_without_them() {
    simulate([0], async |world| {
        let storage = Storage::new();
        let names: Vec<_> = (0..2000).map(|name| name.to_string()).collect();
        let publish_all = async || {
            let endpoint = world.network.host().endpoint();
            let directory = Directory::with_store(&endpoint, storage.store()).await?;
            try_join_all(names.iter().map(|name| directory.publish_counter(name, 3))).await?;
            Result::<_>::Ok(directory)
        };
        let first = publish_all().await?;
        first.set_counter("7", 70).await?;
        first.stop(ms(0)).await?;
        let between = Life::begin(&world.network.host(), store_on(&storage)).await?;
        between.crash(&storage);
        let last = publish_all().await?;
        assert_eq!(last.stale_counters(), [""; 0]);
        for (name, value) in [("7", 70), ("8", 3)] {
            assert_eq!(last.open_counter(name).await?.load().await?, value);
        }
        Ok(())
    });
}
