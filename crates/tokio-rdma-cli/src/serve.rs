//! `serve`: the owner of counters and locks.

use futures::TryStreamExt;
use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};
use serde_json::json;
use tokio_rdma::names::Directory;
use tokio_rdma::{Endpoint, ErrorKind, Fabric, Options, Request};

use crate::exit::{Failure, Status};
use crate::signals::Signals;
use crate::{Format, bench, fabric, output, parse};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// HOST:PORT, or :PORT for every address. Port 0 picks a free one. Whoever can connect can use every object
    #[arg(long, value_name = "ADDR")]
    listen: String,
    /// Publish a counter that starts at N, or at 0. Can be repeated
    #[arg(long, value_name = "NAME[=N]", value_parser = parse::counter)]
    counter: Vec<(String, u64)>,
    /// Publish a lock. Can be repeated
    #[arg(long, value_name = "NAME")]
    lock: Vec<String>,
    #[command(flatten)]
    format: Format,
}

pub async fn run(fabric: Fabric, args: Args) -> Result<Status, Failure> {
    let mut stop = Signals::catch([Signal::INT, Signal::TERM])?;
    // The software device takes a descriptor for each client. If this fails, the old limit holds.
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    let current = maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current, maximum });
    tokio::select! {
        _ = stop.next() => Ok(Status::SUCCESS),
        ended = serve(fabric, args) => ended,
    }
}

async fn serve(fabric: Fabric, args: Args) -> Result<Status, Failure> {
    let endpoint = fabric::open(fabric, Options::new())?;
    output::note_warnings();
    let mut listener = endpoint.listen(&*args.listen).await?;
    let directory = Directory::new(&endpoint)?;
    let twice = |name: &str, error: tokio_rdma::Error| match error.kind() {
        ErrorKind::AlreadyExists => Failure::new(format_args!("the name {name:?} is given twice")),
        _ => error.into(),
    };
    for (name, initial) in &args.counter {
        let published = directory.publish_counter(name, *initial).await;
        published.map_err(|error| twice(name, error))?;
    }
    for name in &args.lock {
        let published = directory.publish_lock(name).await;
        published.map_err(|error| twice(name, error))?;
    }
    let addr = listener.local_addr();
    let value = json!({ "listening": addr, "fabric": endpoint.fabric().to_string() });
    output::data(
        args.format.json,
        &value,
        format_args!("listening on {addr}"),
    )?;

    while let Some(request) = listener.try_next().await? {
        tokio::spawn(attend(endpoint.clone(), directory.clone(), request));
    }
    Err(Failure::new("the listener has ended"))
}

async fn attend(endpoint: Endpoint, directory: Directory, request: Request) {
    let peer = request.peer_addr();
    let served = if bench::is_asked_for(&request) {
        bench::serve(&endpoint, request).await
    } else {
        directory.serve_one(request).await
    };
    // A stranger, such as `doctor`, has been told why it was refused.
    if let Err(error) = served
        && error.kind() != ErrorKind::InvalidData
    {
        output::note(format_args!("client {peer}: {error}"));
    }
}
