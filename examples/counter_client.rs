//! Adds to the counter of a `counter_server`, from many tasks on one connection.

use std::error::Error;
use std::io::{self, BufWriter, Write};
use std::net::IpAddr;
use std::num::{NonZeroU64, NonZeroUsize};
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use tokio::runtime;
use tokio::task::JoinSet;
use tokio_rdma::{Endpoint, Fabric, Options, Outcome, Polling, RemoteAtomicU64};

/// Adds to the counter of a counter_server.
#[derive(Parser)]
struct Args {
    /// The server, as HOST:PORT
    addr: String,
    /// How many adds to do in all
    #[arg(long, value_name = "N", default_value_t = 10)]
    adds: u64,
    /// How many tasks share them
    #[arg(long, value_name = "T", default_value = "1")]
    tasks: NonZeroU64,
    /// Run them on this many worker threads, and not on the current-thread scheduler
    #[arg(long, value_name = "W")]
    workers: Option<NonZeroUsize>,
    /// The local address to connect from
    #[arg(long, value_name = "IP")]
    bind: Option<IpAddr>,
    /// Print each prior value on a line of its own
    #[arg(long)]
    print_priors: bool,
    /// Post every add by itself
    #[arg(long)]
    no_combine: bool,
    /// adaptive, events or busy
    #[arg(long, value_name = "MODE", default_value = "adaptive")]
    poll: Polling,
    /// auto, verbs or soft
    #[arg(long, default_value = "auto")]
    fabric: Fabric,
}

fn main() -> ExitCode {
    if let Err(error) = start(Args::parse()) {
        eprintln!("error: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn start(args: Args) -> Result<(), Box<dyn Error>> {
    let runtime = match args.workers {
        None => runtime::Builder::new_current_thread().enable_all().build(),
        Some(workers) => runtime::Builder::new_multi_thread()
            .worker_threads(workers.get())
            .enable_all()
            .build(),
    };
    runtime?.block_on(run(args))
}

async fn run(args: Args) -> Result<(), Box<dyn Error>> {
    let endpoint = Endpoint::builder()
        .fabric(args.fabric)
        .polling(args.poll)
        .build()?;
    eprintln!("fabric: {}", endpoint.fabric());
    match args.workers {
        None => eprintln!("scheduler: current-thread"),
        Some(workers) => eprintln!("scheduler: multi-thread, workers = {workers}"),
    }

    let options = Options::new().combine(!args.no_combine);
    let options = args.bind.into_iter().fold(options, Options::source);
    let connection = endpoint.connect_with(&args.addr, &options).await?;
    let counter = connection.offered_region()?.atomic_u64(0)?;

    let (adds, tasks) = (args.adds, args.tasks.get().min(args.adds));
    let start = Instant::now();
    let shares = (0..tasks).map(|task| adds / tasks + u64::from(task < adds % tasks));
    let counting = shares.map(|share| count(counter.clone(), share, args.print_priors));
    let results = JoinSet::from_iter(counting).join_all().await;
    let elapsed = start.elapsed();

    let mut out = BufWriter::new(io::stdout());
    for prior in results.iter().flat_map(|(priors, _)| priors) {
        writeln!(out, "{prior}")?;
    }
    out.flush()?;

    // An add whose outcome is unknown may be in the counter, so that error matters most.
    let errors = results.into_iter().filter_map(|(_, error)| error);
    if let Some(error) = errors.max_by_key(|error| error.outcome() == Outcome::Unknown) {
        return Err(error.into());
    }
    connection.close().await?;
    writeln!(
        out,
        "adds = {adds}, ops/s = {:.0}",
        adds as f64 / elapsed.as_secs_f64().max(1e-9)
    )?;
    Ok(out.flush()?)
}

/// Gives the prior values if they are to be kept, and the error that stopped it early.
async fn count(
    counter: RemoteAtomicU64,
    adds: u64,
    keep: bool,
) -> (Vec<u64>, Option<tokio_rdma::Error>) {
    let mut priors = Vec::new();
    for _ in 0..adds {
        match counter.fetch_add(1).await {
            Ok(prior) if keep => priors.push(prior),
            Ok(_) => {}
            Err(error) => return (priors, Some(error)),
        }
    }
    (priors, None)
}
