//! Handles that are used from other runtimes and from plain threads.

use std::thread;

use tokio::runtime::{Builder, Runtime};
use tokio_rdma::names::Client;
use tokio_rdma::sync::Sequencer;
use tokio_rdma::{ErrorKind, Result};

use crate::polling::block_on;
use crate::support::*;

fn runtime(mut builder: Builder) -> Runtime {
    builder.enable_all().build().unwrap()
}

/// Runs `test` on a plain thread, with an owner and a reconnecting client that each have a runtime.
fn with_client(test: impl FnOnce(&Owner, Client, Runtime) -> Result<()> + Send + 'static) {
    within(DEADLINE, || {
        let [owners, clients] = [(); 2].map(|()| runtime(Builder::new_multi_thread()));
        let owner = owners.block_on(Owner::start()).unwrap();
        let client = clients.block_on(owner.reconnecting_client()).unwrap();
        test(&owner, client, clients).unwrap();
    });
}

#[test]
fn a_runtime_that_makes_one_call_and_then_stands_still_holds_up_nobody() {
    with_client(|owner, client, main| {
        let side = runtime(Builder::new_current_thread());
        let own = side.block_on(owner.directory.open_lock("ledger"))?;
        for lock in [block_on(client.open_lock("ledger"))?, own] {
            let lock = lock.with_lease(ms(3_600_000))?;
            drop(side.block_on(lock.lock())?);
            main.block_on(async { lock.lock().await?.unlock().await })?;
        }
        let ids = block_on(Sequencer::leased(
            block_on(client.open_counter("orders"))?,
            2,
        ))?;
        assert_eq!(side.block_on(ids.next_id())?, 0);
        assert_eq!(main.block_on(ids.next_range(3))?, 1..4);
        Ok(())
    });
}

#[test]
fn plain_threads_contend_and_reconnect() {
    with_client(|owner, client, _main| {
        let (orders, lock) = (
            block_on(client.open_counter("orders"))?,
            block_on(client.open_lock("ledger"))?,
        );
        block_on(client.connection().close())?;
        let work = async || {
            for _ in 0..25 {
                orders.fetch_update(|old| Some(old + 1)).await?.unwrap();
            }
            lock.lock().await?.unlock().await
        };
        thread::scope(|scope| {
            let threads = [(); 4].map(|()| scope.spawn(|| block_on(work())));
            threads
                .into_iter()
                .try_for_each(|thread| thread.join().unwrap())
        })?;
        assert_eq!(block_on(orders.load())?, 100);
        block_on(owner.directory.publish_counter("late", 7))?;
        block_on(owner.directory.withdraw("orders"))
    });
}

#[test]
fn every_wait_ends_when_the_clients_runtime_has_gone() {
    with_client(|_, client, main| {
        let orders = block_on(client.open_counter("orders"))?;
        let ids = block_on(Sequencer::leased(orders.clone(), 1))?;
        let lock = block_on(client.open_lock("ledger"))?.with_lease(ms(3_600_000))?;
        let guard = block_on(lock.lock())?;
        let (lost, queued) = (block_on(start(guard.lost())), block_on(start(lock.lock())));
        drop(main);

        assert_error(&block_on(lost), ErrorKind::LeaseLost, &["runtime"]);
        for result in [
            block_on(queued).map(drop),
            block_on(lock.lock()).map(drop),
            block_on(orders.load()).map(drop),
            block_on(ids.next_id()).map(drop),
            block_on(client.list()).map(drop),
        ] {
            assert_fails(result, ErrorKind::Closed, &["runtime"]);
        }
        Ok(())
    });
}
