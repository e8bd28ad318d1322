//! Seeded runs of mixed atomics on one word, with cancellations and faults.
//!
//! `TOKIO_RDMA_SEEDS=100000` runs more seeds, and `TOKIO_RDMA_SEEDS=42..43` replays one.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use fastrand::Rng;
use futures::future::try_join_all;
use tokio::task::yield_now;
use tokio::time::sleep;
use tokio_rdma::testing::{Host, Network, Profile};
use tokio_rdma::{Access, Connection, Options, Outcome, RemoteAtomicU64, Result, SharedRegion};
use tokio_rdma_device::{Opcode, Status};

use crate::history::{Ending, History, Record, Set};
use crate::support::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Add,
    Sub,
    Load,
    Exchange,
    Update,
    Batch,
}

/// How the word's value and the set of applied operations translate.
#[derive(Clone, Copy)]
struct Code {
    /// Random, so that values wrap around.
    base: u64,
    /// The operations that subtract. Their bits start as ones.
    subtracting: Set,
}

impl Code {
    fn initial(self) -> u64 {
        self.base.wrapping_add(self.subtracting)
    }

    fn applied(self, value: u64) -> Set {
        value.wrapping_sub(self.base) ^ self.subtracting
    }

    /// The operations that a request carries.
    fn carried(self, request: Opcode) -> Set {
        match request {
            Opcode::FetchAdd { addend, .. } => self.applied(self.initial().wrapping_add(addend)),
            Opcode::CompareSwap { expected, new, .. } => new.wrapping_sub(expected),
            _ => 0,
        }
    }
}

/// Lets a random number of scheduler turns pass, and now and then some time.
async fn dawdle(rng: &mut Rng) {
    for _ in 0..rng.u8(..16) >> rng.u8(..5) {
        yield_now().await;
    }
    if rng.u8(..8) == 0 {
        sleep(MILLISECOND * (rng.u32(..2048) >> rng.u8(..12))).await;
    }
}

/// Gives the prior value, and whether the operation changed it.
async fn perform(word: &RemoteAtomicU64, kind: Kind, bit: u64, guess: u64) -> Result<(u64, bool)> {
    let changed = |result: Result<u64, u64>| (result.unwrap_or_else(|prior| prior), result.is_ok());
    Ok(match kind {
        Kind::Add => (word.fetch_add(bit).await?, true),
        Kind::Sub => (word.fetch_sub(bit).await?, true),
        Kind::Load => (word.load().await?, false),
        Kind::Exchange => changed(
            word.compare_exchange(guess, guess.wrapping_add(bit))
                .await?,
        ),
        Kind::Update => changed(word.fetch_update(|old| Some(old.wrapping_add(bit))).await?),
        Kind::Batch => {
            let outputs = word.connection().batch().fetch_add(word, bit).run().await?;
            (outputs[0].prior().unwrap(), true)
        }
    })
}

/// One task's operations, one after another.
async fn work(
    word: RemoteAtomicU64,
    plan: Vec<(u64, Kind)>,
    code: Code,
    clock: Arc<AtomicU64>,
    mut rng: Rng,
) -> Vec<Record> {
    let (mut records, mut guess) = (Vec::new(), code.initial());
    for (bit, kind) in plan {
        if rng.bool() {
            dawdle(&mut rng).await;
        }
        let (called, was_closed) = (
            clock.fetch_add(1, Ordering::Relaxed),
            word.connection().is_closed(),
        );
        let impatient = rng.u8(..6) == 0;
        let result = tokio::select! {
            biased;
            result = perform(&word, kind, bit, guess) => Some(result),
            () = dawdle(&mut rng), if impatient => None,
        };
        let ending = match result {
            Some(Ok((prior, applied))) => {
                assert!(kind != Kind::Exchange || applied == (prior == guess));
                guess = prior;
                Ending::Saw {
                    prior: code.applied(prior),
                    applied,
                }
            }
            Some(Err(error)) => {
                assert!(error.to_string().contains(&error.outcome().to_string()));
                assert!(
                    !was_closed || error.outcome() == Outcome::NotApplied,
                    "{error}"
                );
                Ending::Failed(error.outcome())
            }
            None => Ending::Dropped,
        };
        let span = (called, clock.fetch_add(1, Ordering::Relaxed));
        records.push(Record {
            bit,
            span,
            ending,
            posted: None,
        });
    }
    records
}

/// All that faults can hit. The first host is the server.
struct Scene {
    network: Network,
    hosts: Vec<Host>,
    connections: Vec<Connection>,
    region: SharedRegion,
}

impl Scene {
    async fn strike(&self, rng: &mut Rng) {
        let (server, host) = (&self.hosts[0], &self.hosts[rng.usize(..self.hosts.len())]);
        let client = &self.hosts[rng.usize(1..self.hosts.len())];
        let delay = MILLISECOND * (rng.u32(..8192) >> rng.u8(..13));
        match rng.u8(..18) {
            0 => client.lose_next_request(),
            1 | 2 => client.lose_next_reply(),
            3 => host.set_delay(delay),
            4 => self.network.partition(client, server),
            5 => self.network.heal(client, server),
            6 => host.crash(),
            7 => host.remove_device(0),
            8 => host.set_port_up(false),
            9 => host.fail_completion_queues(),
            10 => client.rig().fail_post_after(rng.usize(..6)),
            11 => client
                .rig()
                .inject_status(rng.usize(..6), Status(rng.u32(1..22))),
            12 => drop(self.region.revoke().await),
            13 | 14 => client.delay_next_request(delay),
            15 | 16 => client.delay_next_reply(delay),
            _ => {
                let connection = self.connections[rng.usize(..self.connections.len())].clone();
                tokio::spawn(async move { connection.close().await });
            }
        }
    }
}

/// Gives the history of one run, and how many adds were combined in it.
async fn run(seed: u64) -> Result<(History, u64)> {
    const KINDS: [Kind; 9] = {
        use Kind::*;
        [Add, Add, Add, Sub, Sub, Load, Exchange, Update, Batch]
    };
    let mut rng = Rng::with_seed(seed);
    let kinds: Vec<_> = (0..rng.usize(8..=64))
        .map(|_| rng.choice(KINDS).unwrap())
        .collect();
    let plan = kinds
        .iter()
        .enumerate()
        .map(|(number, &kind)| (1u64 << number, kind));
    let subtracting = plan
        .clone()
        .filter(|&(_, kind)| kind == Kind::Sub)
        .map(|(bit, _)| bit)
        .sum();
    let code = Code {
        base: rng.u64(..),
        subtracting,
    };

    let network = Network::new(seed);
    let mut new_host = || {
        let depths = [(); 2].map(|()| rng.choice([1, 2, 3, 16, 128]).unwrap());
        let host = network.host_with(Profile::default().max_depths(depths[0], depths[1]));
        host.rig().keep_journal();
        host
    };
    let hosts: Vec<_> = (0..2 + seed % 3).map(|_| new_host()).collect();
    let owner = hosts[0].endpoint();
    let region = owner.share(8, Access::ATOMIC)?;
    region.write_slice(0, &code.initial().to_ne_bytes())?;
    let (mut listener, mut words, mut connections) =
        (listen(&owner).await?, Vec::new(), Vec::new());
    for host in &hosts[1..] {
        let asking = Options::new()
            .combine(rng.u8(..3) > 0)
            .initiator_depth(rng.u8(1..20))
            .send_queue_depth(rng.choice([1, 2, 5, 128]).unwrap())
            .close_timeout(SECOND * rng.u32(..3));
        let pair = Pair::connect(
            &host.endpoint(),
            &asking,
            &mut listener,
            &Options::new(),
            &region,
        )
        .await?;
        words.push(pair.word());
        connections.extend([pair.client, pair.server]);
    }
    if rng.u8(..4) == 0 {
        words.push(region.atomic_u64(0).await?);
    }

    let (clock, task_count) = (Arc::default(), rng.usize(1..=16));
    let spawn = |task: usize| {
        let (word, plan) = (
            words[task % words.len()].clone(),
            plan.clone().skip(task).step_by(task_count),
        );
        tokio::spawn(work(
            word,
            plan.collect(),
            code,
            Arc::clone(&clock),
            rng.fork(),
        ))
    };
    let tasks: Vec<_> = (0..task_count).map(spawn).collect();
    let scene = Scene {
        network,
        hosts: hosts.clone(),
        connections,
        region,
    };
    for _ in 0..rng.u8(..4) {
        dawdle(&mut rng).await;
        scene.strike(&mut rng).await;
    }
    let mut records = try_join_all(tasks).await.unwrap().concat();
    let combined = words
        .iter()
        .map(|word| word.connection().stats().combined)
        .sum();

    // Whatever is still on its way gets the time to arrive.
    sleep(10 * SECOND).await;
    let Scene {
        region,
        network: _network,
        connections,
        ..
    } = scene;
    drop((words, connections, listener, owner));
    sleep(30 * SECOND).await;
    let last = code.applied(region.load_u64(0)?);
    drop(region);
    assert_nothing_is_left(&hosts).await;

    let requests = hosts.iter().flat_map(|host| host.rig().journal().requests);
    let posted = requests.fold(0, |set, request| set | code.carried(request));
    for record in &mut records {
        let was_posted = posted & record.bit != 0;
        record.posted = match kinds[record.bit.ilog2() as usize] {
            Kind::Load => None,
            // An update may have posted tries that lost, and changed nothing.
            Kind::Update if was_posted => None,
            _ => Some(was_posted),
        };
    }
    let history = History { records, last };
    assert_eq!(history.check(), Ok(()), "{history:#x?}");
    Ok((history, combined))
}

#[test]
fn under_faults_successes_are_linearisable_and_no_outcome_is_wrong() {
    let seeds = seeds(2000);
    let runs = seeds.clone().count() as u32;
    within(DEADLINE * runs.div_ceil(2000), move || {
        let mut seen = BTreeMap::<_, u64>::new();
        for seed in seeds {
            let (history, combined) = on_paused_clock(run(seed));
            *seen.entry("combined").or_default() += combined;
            for record in &history.records {
                let class = match (record.ending, history.last & record.bit != 0) {
                    (Ending::Saw { .. }, _) => "succeeded",
                    (Ending::Failed(Outcome::NotApplied), _) => "not applied",
                    (Ending::Failed(Outcome::Unknown), true) => "unknown, and applied",
                    (Ending::Failed(Outcome::Unknown), false) => "unknown, and not applied",
                    (Ending::Dropped, true) => "dropped, and applied",
                    (Ending::Dropped, false) => "dropped, and not applied",
                };
                *seen.entry(class).or_default() += 1;
            }
        }
        println!("{runs} runs: {seen:#?}");
        let is_varied = seen.len() == 7 && seen.values().all(|&count| count >= 100);
        assert!(
            is_varied || runs < 1000,
            "the runs have stopped reaching some case"
        );
    });
}

#[test]
fn a_seed_replays_its_run() {
    within(DEADLINE, || {
        for seed in 0..100 {
            assert_eq!(
                on_paused_clock(run(seed)),
                on_paused_clock(run(seed)),
                "seed {seed}"
            );
        }
    });
}
