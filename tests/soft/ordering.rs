//! The in-memory fabric reorders all that it may and nothing else, and replays from its seed.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use test_support::device::*;
use tokio::task::yield_now;
use tokio::time::{Instant, sleep};
use tokio_rdma_device::*;
use tokio_rdma_soft::sim::{Network, Profile};

use crate::carriers::*;

const SEEDS: u64 = 40;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Write,
    Read,
    Atomic,
}

/// Whether the second of two requests on one word ever takes effect before the first.
async fn overtakes(profile: &Profile, first: Kind, second: Kind, flags: SendFlags) -> bool {
    let mut seen = false;
    for seed in 0..SEEDS {
        let network = Network::new(seed);
        let rig = in_memory(
            &network.host_with(profile.clone()),
            &network.host_with(profile.clone()),
        );
        let (mut client, server) = rig.connect().await;
        let (word, cells) = (server.shared(&[0; 8]).await, client.shared(&[0; 16]).await);
        let work = |kind, value, cell| match kind {
            Kind::Write => Work::write(word.remote(0), &[cell]),
            Kind::Read => Work::read(word.remote(0), &[cell]),
            Kind::Atomic => Work::add(word.remote(0), value, cell),
        };
        cells.set_word(0, 1);
        cells.set_word(8, 2);
        client.post([
            work(first, 1, cells.part(0, 8)).id(0),
            work(second, 2, cells.part(8, 8)).id(1).with(flags),
        ]);
        for id in 0..2 {
            assert_eq!(
                client.completion().await,
                Completion {
                    id,
                    ..Completion::default()
                }
            );
        }
        let mut model = 0;
        let in_order = [(first, 1), (second, 2)].map(|(kind, value)| {
            let prior = model;
            model = match kind {
                Kind::Write => value,
                Kind::Read => prior,
                Kind::Atomic => prior + value,
            };
            if kind == Kind::Write { value } else { prior }
        });
        seen |= ([cells.word(0), cells.word(8)], word.word(0)) != (in_order, model);
    }
    seen
}

#[tokio::test(start_paused = true)]
async fn infiniband_follows_its_ordering_table() {
    let profile = Profile::default();
    let kinds = [Kind::Write, Kind::Read, Kind::Atomic];
    for (first, second) in kinds
        .into_iter()
        .flat_map(|first| kinds.map(|second| (first, second)))
    {
        let needs_fence = first != Kind::Write && (first, second) != (Kind::Read, Kind::Read);
        assert_eq!(
            overtakes(&profile, first, second, SendFlags::empty()).await,
            needs_fence,
            "{first:?}, {second:?}"
        );
        assert!(
            !overtakes(&profile, first, second, SendFlags::FENCE).await,
            "{first:?}, {second:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn iwarp_follows_its_ordering_table() {
    let profile = Profile::iwarp();
    assert!(overtakes(&profile, Kind::Write, Kind::Write, SendFlags::FENCE).await);
    assert!(!overtakes(&profile, Kind::Write, Kind::Read, SendFlags::empty()).await);
    assert!(overtakes(&profile, Kind::Read, Kind::Write, SendFlags::empty()).await);
    assert!(!overtakes(&profile, Kind::Read, Kind::Write, SendFlags::FENCE).await);

    for seed in 0..SEEDS {
        let network = Network::new(seed);
        let rig = in_memory(
            &network.host_with(profile.clone()),
            &network.host_with(profile.clone()),
        );
        let (mut client, mut server) = rig.connect().await;
        let (word, cell) = (server.shared(&[0; 16]).await, client.private(&[0; 8]).await);
        cell.set_word(0, 1);
        server.receive(0, word.part(8, 8));
        client.post([
            Work::write(word.remote(0), &[cell.whole()]).unsignalled(),
            Work::send(&[]),
        ]);
        server.completion().await;
        assert_eq!((word.word(0), client.status().await), (1, Status::SUCCESS));
    }
}

#[tokio::test(start_paused = true)]
async fn an_ignored_fence_shows() {
    let mut late_reads = [0; 2];
    for (seed, ignored) in (0..SEEDS).flat_map(|seed| [(seed, 0), (seed, 1)]) {
        let network = Network::new(seed);
        let host = network.host();
        let (mut client, server) = in_memory(&host, &network.host()).connect().await;
        let (word, cells) = (server.shared(&[0; 8]).await, client.private(&[0; 16]).await);
        cells.set_word(8, 1);
        host.ignore_fence(ignored);
        client.post([
            Work::read(word.remote(0), &[cells.part(0, 8)]).unsignalled(),
            Work::write(word.remote(0), &[cells.part(8, 8)]).with(SendFlags::FENCE),
        ]);
        client.completion().await;
        late_reads[ignored] += cells.word(0);
        let counters = host.counters();
        assert_eq!(
            (
                counters.posts,
                counters.requests,
                counters.fenced,
                counters.signalled
            ),
            (1, 2, 1, 1)
        );
    }
    assert!(
        late_reads[0] > SEEDS / 2 && late_reads[1] == 0,
        "{late_reads:?}"
    );
}

#[derive(Clone, Copy)]
enum Rival {
    SameDevice,
    OtherDevice,
    Cpu,
}

/// Whether any add is lost while a rival adds to the same word.
async fn loses_adds(atomic_cap: AtomicCap, rival: Rival) -> bool {
    let mut lost = false;
    for seed in 0..SEEDS {
        let network = Network::new(seed);
        let owner = network.host_with(Profile {
            devices: 2,
            atomic_cap,
            ..Profile::default()
        });
        let rig = in_memory(&network.host(), &owner);
        let (mut first, server) = rig.connect().await;
        let ip = owner.ips()[usize::from(matches!(rival, Rival::OtherDevice))];
        let (mut second, other_server) = Rig { ip, ..rig }.connect().await;
        let word = server.shared(&[0; 8]).await;
        let same_word = other_server
            .register(word.memory.clone(), Access::all())
            .await;
        let cells = [first.private(&[0; 8]).await, second.private(&[0; 8]).await];
        for _ in 0..10 {
            first.post([Work::add(word.remote(0), 1, cells[0].whole())]);
            if let Rival::Cpu = rival {
                yield_now().await;
                yield_now().await;
                word.memory.word(0).unwrap().fetch_add(1, SeqCst);
            } else {
                second
                    .run(Work::add(same_word.remote(0), 1, cells[1].whole()))
                    .await;
            }
            first.completion().await;
        }
        lost |= word.word(0) != 20;
    }
    lost
}

#[tokio::test(start_paused = true)]
async fn atomics_are_atomic_as_far_as_atomic_cap_says() {
    assert!(!loses_adds(AtomicCap::Hca, Rival::SameDevice).await);
    assert!(loses_adds(AtomicCap::Hca, Rival::OtherDevice).await);
    assert!(loses_adds(AtomicCap::Hca, Rival::Cpu).await);
    assert!(!loses_adds(AtomicCap::Global, Rival::OtherDevice).await);
    assert!(!loses_adds(AtomicCap::Global, Rival::Cpu).await);
}

#[tokio::test(start_paused = true)]
async fn an_unlock_by_write_can_be_lost() {
    let mut lost = 0;
    for seed in 0..SEEDS {
        let network = Network::new(seed);
        let rig = in_memory(&network.host(), &network.host());
        let ((mut holder, server), (mut waiter, other_server)) =
            (rig.connect().await, rig.connect().await);
        let lock = server.shared(&[0; 8]).await;
        let same_lock = other_server
            .register(lock.memory.clone(), Access::all())
            .await;
        let (zero, cell) = (holder.private(&[0; 8]).await, waiter.private(&[0; 8]).await);
        lock.set_word(0, 1);
        waiter.post([Work::swap(same_lock.remote(0), 0, 2, cell.whole())]);
        yield_now().await;
        holder
            .run(Work::write(lock.remote(0), &[zero.whole()]))
            .await;
        waiter.completion().await;
        lost += u64::from(lock.word(0) == 1);
    }
    assert!(lost > 0);
}

/// The prior values that four clients see, and when the run ends.
fn history(seed: u64) -> (Vec<u64>, Duration) {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build();
    let network = Network::new(seed);
    runtime.unwrap().block_on(async {
        let (start, owner) = (Instant::now(), network.host());
        let memory = std::sync::Arc::new(Memory::zeroed(8).unwrap());
        let runs = (0..4).map(async |_| {
            let (mut client, server) = in_memory(&network.host(), &owner).connect().await;
            let (word, cell) = (
                server.register(memory.clone(), Access::all()).await,
                client.private(&[0; 8]).await,
            );
            let mut priors = Vec::new();
            for _ in 0..300 {
                client.run(Work::add(word.remote(0), 1, cell.whole())).await;
                priors.push(cell.word(0));
            }
            priors
        });
        (
            futures::future::join_all(runs).await.concat(),
            start.elapsed(),
        )
    })
}

#[test]
fn a_seed_gives_one_run_and_another_seed_another() {
    assert_eq!(history(1), history(1));
    assert_ne!(history(1).0, history(2).0);
}

#[tokio::test(start_paused = true)]
async fn a_task_that_spins_on_a_word_does_not_stop_a_paused_clock() {
    let network = Network::new(0);
    let (mut client, server) = in_memory(&network.host(), &network.host()).connect().await;
    let (word, cell) = (server.shared(&[0; 8]).await, client.private(&[0; 8]).await);
    let spin = async {
        while cell.word(0) == 0 {
            client
                .run(Work::read(word.remote(0), &[cell.whole()]))
                .await;
        }
    };
    tokio::join!(spin, async {
        sleep(Duration::from_millis(10)).await;
        word.set_word(0, 1);
    });
    assert_eq!(cell.word(0), 1);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn adds_from_many_threads_are_exact_on_a_running_clock() {
    let network = Network::new(0);
    let (owner, memory) = (
        network.host(),
        std::sync::Arc::new(Memory::zeroed(8).unwrap()),
    );
    // An `End` is not `Sync`, so each runs on a thread of its own while the workers run the fabric.
    let runtime = tokio::runtime::Handle::current();
    let tasks = (0..8).map(|_| {
        let (rig, memory) = (in_memory(&network.host(), &owner), memory.clone());
        let adds = async move || {
            let (mut client, server) = rig.connect().await;
            let (word, cell) = (
                server.register(memory, Access::all()).await,
                client.private(&[0; 8]).await,
            );
            for _ in 0..1000 {
                assert_eq!(
                    client.run(Work::add(word.remote(0), 1, cell.whole())).await,
                    Status::SUCCESS
                );
            }
        };
        let runtime = runtime.clone();
        tokio::task::spawn_blocking(move || runtime.block_on(adds()))
    });
    futures::future::try_join_all(tasks).await.unwrap();
    assert_eq!(memory.word(0).unwrap().load(SeqCst), 8000);
}
