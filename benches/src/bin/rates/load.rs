//! Runs one load with the default settings, with its owner in this process, and checks every value.

use std::future::poll_fn;
use std::iter::repeat_n;
use std::net::SocketAddr;
use std::task::Poll;
use std::time::{Duration, Instant};
use std::{hint, mem, thread};

use anyhow::{Result, ensure};
use benches::curve::{STRIDE, WORDS};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::oneshot;
use tokio_rdma::names::{Client, Counter, Directory, Table};
use tokio_rdma::stream::{RdmaListener, RdmaStream};
use tokio_rdma::sync::Sequencer;
use tokio_rdma::testing::Storage;
use tokio_rdma::{
    Access, AtomicCap, Buffer, Endpoint, RemoteAtomicU64, RemoteRegion, SharedRegion,
};
use tokio_rdma_load::{Error, Load, Operation, Priors, Scheduler};

const PIPELINE: usize = 1024;
const JOINED: usize = 8;
/// What the READs get.
const VALUE: [u8; 256] = [7; 256];

#[derive(Clone, Copy, PartialEq)]
pub enum Work {
    Add,
    AddInMain,
    AddBesideOther,
    AddToOwnWord,
    SpinAndAdd,
    /// Each add has a task of its own, which the caller joins.
    SpawnAndAdd,
    JoinAll,
    Unordered,
    Pipeline,
    Counter,
    Strict,
    Leased,
    Sequence,
    FetchUpdate,
    FetchMax,
    Read,
    ReadSlice,
    ReadTable,
    Echo,
    /// No operation at all, which shows what the scheduler leaves for the library on this CPU.
    Yield,
}

pub struct Sample {
    pub rate: f64,
    /// Further figures, each with its name.
    pub notes: Vec<(&'static str, f64)>,
}

/// Runs a task for each of `$states`, of `$type`, which repeats `$operation`. Gives their rate, and
/// the values that each has noted in its `$priors`. An async closure would do, if its future could
/// be required to be `Send`.
macro_rules! repeat {
    ($duration:expr, $priors:pat, for $state:pat in $states:expr => $type:ty $operation:block) => {{
        struct Task($type, Priors);
        impl Operation for Task {
            async fn run(&mut self) -> Result<(), Error> {
                let Self($state, $priors) = self;
                $operation
            }
        }
        let tasks = $states.map(|state| Task(state, Priors::default()));
        let report = Load::lasting($duration).run(tasks, drop).await?;
        (
            report.rate(),
            Vec::from_iter(report.tasks.iter().map(|task| task.1)),
        )
    }};
}

pub fn run(work: Work, tasks: usize, scheduler: Scheduler, time: Duration) -> Result<Sample> {
    scheduler.start()?.block_on(measure(work, tasks, time))
}

async fn measure(work: Work, tasks: usize, time: Duration) -> Result<Sample> {
    let endpoint = Endpoint::new()?;
    let shared = endpoint.share(WORDS * STRIDE, Access::ATOMIC)?;
    let (_keeps_owner, owner) = match endpoint.devices()[0].atomic_cap() != AtomicCap::None {
        true => (None, benches::offer(&endpoint, shared).await?),
        false => offer_on_thread(&endpoint, shared)
            .await
            .map(|(keeper, owner)| (Some(keeper), owner))?,
    };
    let region = endpoint.connect(owner).await?.offered_region()?;
    let words = (0..WORDS).map(|index| region.atomic_u64(index * STRIDE));
    let words: Vec<_> = words.collect::<Result<_, _>>()?;
    let one_word = repeat_n(words[0].clone(), tasks);
    let client = connect_by_name(&endpoint, work == Work::Sequence).await?;
    let counter = client.open_counter("n").await?;
    let value = client.open_region("value").await?.remote().await?;

    let (stop, stopped) = oneshot::channel::<()>();
    let other = (work == Work::AddBesideOther).then(|| tokio::spawn(time_turns(stopped)));
    let (rate, priors) = match work {
        Work::Add | Work::AddBesideOther | Work::AddToOwnWord => {
            let spread = if work == Work::AddToOwnWord { WORDS } else { 1 };
            let words = words[..spread].iter().cycle().take(tasks).cloned();
            repeat!(time, priors, for word in words => RemoteAtomicU64 {
                priors.note(word.fetch_add(1).await?)
            })
        }
        Work::AddInMain => {
            let (start, mut priors) = (Instant::now(), Priors::default());
            while priors.count() % 256 != 0 || start.elapsed() < time {
                priors.note(words[0].fetch_add(1).await?)?;
            }
            let rate = priors.count() as f64 / start.elapsed().as_secs_f64();
            (rate, vec![priors])
        }
        Work::SpinAndAdd => repeat!(time, priors, for word in one_word => RemoteAtomicU64 {
            spin(Duration::from_micros(1));
            priors.note(word.fetch_add(1).await?)
        }),
        Work::SpawnAndAdd => repeat!(time, priors, for word in one_word => RemoteAtomicU64 {
            let word = word.clone();
            let add = tokio::spawn(async move { word.fetch_add(1).await });
            priors.note(add.await.expect("it neither panics nor is aborted")?)
        }),
        Work::JoinAll => (tokio::spawn(joins(words, time)).await??, Vec::new()),
        Work::Unordered => (tokio::spawn(unordered(words, time)).await??, Vec::new()),
        Work::Pipeline => (tokio::spawn(pipelines(words, time)).await??, Vec::new()),
        Work::Counter => repeat!(time, priors, for counter in repeat_n(counter, tasks) => Counter {
            priors.note(counter.fetch_add(1).await?)
        }),
        Work::Strict | Work::Leased | Work::Sequence => {
            let ids = match work {
                Work::Strict => Sequencer::strict(counter).await?,
                Work::Leased => Sequencer::leased(counter, 1024).await?,
                _ => client.open_sequence("ids").await?,
            };
            repeat!(time, priors, for ids in repeat_n(ids, tasks) => Sequencer {
                priors.note(ids.next_id().await?)
            })
        }
        Work::FetchUpdate => repeat!(time, priors, for word in one_word => RemoteAtomicU64 {
            let (Ok(prior) | Err(prior)) = word.fetch_update(|n| Some(n + 1)).await?;
            priors.note(prior)
        }),
        // The time keeps ahead of the other tasks' offers, so most calls have to change the word.
        Work::FetchMax => {
            let start = Instant::now();
            let all = one_word.map(|word| (word, start, 0));
            repeat!(time, calls, for (word, start, offer) in all => (RemoteAtomicU64, Instant, u64) {
                let earlier = mem::replace(offer, start.elapsed().as_nanos() as u64);
                check(word.fetch_max(*offer).await? >= earlier)?;
                calls.note(calls.count())
            })
        }
        Work::Read => {
            let buffers = (0..tasks).map(|_| value.connection().buffer(VALUE.len()));
            let buffers: Vec<_> = buffers.collect::<Result<_, _>>()?;
            let all = repeat_n(value, tasks).zip(buffers);
            repeat!(time, _, for (value, buffer) in all => (RemoteRegion, Buffer) {
                *buffer = value.read(0, mem::take(buffer)).await?;
                check(buffer[..] == VALUE)
            })
        }
        Work::ReadSlice => repeat!(time, _, for value in repeat_n(value, tasks) => RemoteRegion {
            let mut bytes = [0; VALUE.len()];
            value.read_slice(0, &mut bytes).await?;
            check(bytes == VALUE)
        }),
        Work::ReadTable => {
            let table = client.open_table("table").await?;
            repeat!(time, _, for table in repeat_n(table, tasks) => Table {
                check(table.read(0).await?[..] == VALUE)
            })
        }
        Work::Echo => {
            let stream = connect_to_echo(&endpoint).await?;
            repeat!(time, _, for stream in [stream].into_iter() => RdmaStream {
                let mut bytes = [0; 64];
                check(stream.write_all(&VALUE[..64]).await.is_ok())?;
                check(stream.read_exact(&mut bytes).await.is_ok() && bytes == VALUE[..64])
            })
        }
        Work::Yield => repeat!(time, _, for () in repeat_n((), tasks) => () { wake_self().await }),
    };
    drop(stop);

    match work {
        Work::AddToOwnWord | Work::FetchMax => {
            let mut each = priors.iter();
            each.try_for_each(|&own| Priors::check_each_once(vec![own]))?;
        }
        _ => Priors::check_each_once(priors.clone())?,
    }
    let mut notes = Vec::new();
    if matches!(work, Work::FetchUpdate | Work::FetchMax) {
        let counts = priors.iter().map(|priors| priors.count() as f64);
        let mean = counts.clone().sum::<f64>() / tasks as f64;
        notes.push(("slowest", counts.fold(mean, f64::min) / mean));
    }
    if let Some(other) = other {
        notes.extend(other.await??);
    }
    Ok(Sample { rate, notes })
}

/// For atomics by message, which the owner's CPU applies. The thread ends with the sender.
async fn offer_on_thread(
    endpoint: &Endpoint,
    region: SharedRegion,
) -> Result<(oneshot::Sender<()>, SocketAddr)> {
    let (endpoint, runtime) = (endpoint.clone(), Scheduler(None).start()?);
    let owner = runtime.spawn(async move { benches::offer(&endpoint, region).await });
    let (keeper, dropped) = oneshot::channel();
    thread::spawn(move || runtime.block_on(dropped));
    Ok((keeper, owner.await??))
}

/// The adds go round the words, so each one's prior value is the number of its round.
async fn pipelines(words: Vec<RemoteAtomicU64>, time: Duration) -> Result<f64> {
    let mut pipeline = words[0].connection().pipeline();
    let (start, mut adds) = (Instant::now(), 0);
    while start.elapsed() < time {
        for word in words.iter().cycle().take(PIPELINE) {
            pipeline.fetch_add(word, 1);
        }
        for result in pipeline.run().await {
            check(result?.prior() == Some(adds / WORDS as u64))?;
            adds += 1;
        }
    }
    Ok(adds as f64 / start.elapsed().as_secs_f64())
}

async fn joins(words: Vec<RemoteAtomicU64>, time: Duration) -> Result<f64> {
    let (start, mut rounds) = (Instant::now(), 0);
    while start.elapsed() < time {
        let priors = try_join_all(words[..JOINED].iter().map(|word| word.fetch_add(1))).await?;
        check(priors == [rounds; JOINED])?;
        rounds += 1;
    }
    Ok((rounds * JOINED as u64) as f64 / start.elapsed().as_secs_f64())
}

async fn unordered(words: Vec<RemoteAtomicU64>, time: Duration) -> Result<f64> {
    let (start, words) = (Instant::now(), &words);
    let rounds = (0..).take_while(|_: &u64| start.elapsed() < time);
    let mut adds = stream::iter(rounds.flat_map(|_| 0..WORDS))
        .map(|at| words[at].fetch_add(1))
        .buffer_unordered(WORDS);
    // How many words have given each value.
    let mut seen = Vec::new();
    while let Some(prior) = adds.try_next().await? {
        seen.resize(seen.len().max(prior as usize + 1), 0);
        seen[prior as usize] += 1;
    }
    check(seen.iter().all(|&count| count == WORDS))?;
    Ok((seen.len() * WORDS) as f64 / start.elapsed().as_secs_f64())
}

fn check(is_right: bool) -> Result<(), Error> {
    is_right
        .then_some(())
        .ok_or_else(|| Error::Wrong("another value was due".into()))
}

/// A client of a directory with one object of each kind. Only a durable one has the sequence.
async fn connect_by_name(endpoint: &Endpoint, is_durable: bool) -> Result<Client> {
    let directory = if is_durable {
        let directory = Directory::with_store(endpoint, Storage::new().store()).await?;
        directory.publish_sequence("ids", 0).await?;
        directory
    } else {
        Directory::new(endpoint)?
    };
    directory.publish_counter("n", 0).await?;
    let value = endpoint.share(VALUE.len(), Access::READ)?;
    value.write_slice(0, &VALUE)?;
    directory.publish_region("value", &value).await?;
    let table = directory.publish_table("table", 1, VALUE.len(), Access::READ);
    table.await?.write(0, &VALUE)?;
    let listener = endpoint.listen((endpoint.local_ip()?, 0)).await?;
    let owner = listener.local_addr();
    tokio::spawn(directory.serve(listener));
    Ok(Client::connect(endpoint, owner).await?)
}

async fn connect_to_echo(endpoint: &Endpoint) -> Result<RdmaStream> {
    let listener = RdmaListener::bind(endpoint, (endpoint.local_ip()?, 0)).await?;
    let connecting = RdmaStream::connect(endpoint, listener.local_addr());
    let (client, (mut server, _)) = tokio::try_join!(connecting, listener.accept())?;
    tokio::spawn(async move {
        let mut bytes = [0; 64];
        while server.read_exact(&mut bytes).await.is_ok() && server.write_all(&bytes).await.is_ok()
        {
        }
    });
    Ok(client)
}

fn spin(time: Duration) {
    let start = Instant::now();
    while start.elapsed() < time {
        hint::spin_loop();
    }
}

/// Goes to the back of the run queue, which is the least that awaiting anything costs.
async fn wake_self() -> Result<(), Error> {
    let mut is_first = true;
    poll_fn(|cx| {
        if !mem::take(&mut is_first) {
            return Poll::Ready(Ok(()));
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await
}

/// A task that is always ready to run, and notes how long it waits for each turn.
async fn time_turns(mut stopped: oneshot::Receiver<()>) -> Result<[(&'static str, f64); 2]> {
    let mut waits = Vec::new();
    while stopped.try_recv() == Err(oneshot::error::TryRecvError::Empty) {
        let start = Instant::now();
        tokio::task::yield_now().await;
        waits.push(start.elapsed());
    }
    ensure!(!waits.is_empty(), "the other task never ran");
    waits.sort_unstable();
    let micros =
        |percent| -> f64 { Duration::as_secs_f64(&waits[waits.len() * percent / 100]) * 1e6 };
    Ok([("µs wait", micros(50)), ("p99", micros(99))])
}
