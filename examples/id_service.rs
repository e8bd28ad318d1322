//! An HTTP service that hands out unique ids. Any number of copies can share one counter.
//!
//! ```sh
//! id_service                                   # owns the counter, and prints where
//! id_service --owner ADDR --http 127.0.0.1:0   # each further copy
//! curl -X POST 127.0.0.1:8080/ids
//! ```

use std::error::Error;
use std::process::ExitCode;

use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::post;
use clap::Parser;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;
use tokio::time::{Duration, timeout};
use tokio_rdma::names::{Client, Directory};
use tokio_rdma::sync::Sequencer;
use tokio_rdma::{Endpoint, Fabric};

/// How long requests that are under way get to finish at shutdown.
const GRACE: Duration = Duration::from_secs(5);

/// Answers each `POST /ids` with an id that no copy of this service has given out before.
#[derive(Parser)]
struct Args {
    /// Where to serve HTTP
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8080")]
    http: String,
    /// The owner of the counter [default: this process, which then serves it to other copies]
    #[arg(long, value_name = "ADDR")]
    owner: Option<String>,
    /// The counter's name
    #[arg(long, value_name = "NAME", default_value = "ids")]
    counter: String,
    /// How many ids to take from the counter at a time
    #[arg(long, value_name = "N", default_value_t = 1024)]
    block: u64,
    /// auto, verbs or soft
    #[arg(long, default_value = "auto")]
    fabric: Fabric,
}

#[tokio::main]
async fn main() -> ExitCode {
    run(Args::parse())
        .await
        .map(|()| ExitCode::SUCCESS)
        .unwrap_or_else(|error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        })
}

async fn run(args: Args) -> Result<(), Box<dyn Error>> {
    let endpoint = Endpoint::builder().fabric(args.fabric).build()?;
    eprintln!("fabric: {}", endpoint.fabric());
    let client = match &args.owner {
        Some(owner) => {
            Client::builder(&endpoint)
                .reconnect(true)
                .connect(owner)
                .await?
        }
        None => own_counter(&endpoint, &args.counter).await?,
    };
    // If the owner restarts, its counter does too. This then fails for good, and repeats no id.
    let ids = Sequencer::leased(client.open_counter(&args.counter).await?, args.block).await?;

    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let listener = TcpListener::bind(&args.http).await;
    let listener = listener.map_err(|error| format!("cannot listen on {}: {error}", args.http))?;
    println!("listening on {}", listener.local_addr()?);
    println!("counter at {}", client.connection().peer_addr());

    let (stop, stopped) = oneshot::channel::<()>();
    let app = Router::new().route("/ids", post(next_id)).with_state(ids);
    let serving = axum::serve(listener, app).with_graceful_shutdown(async { _ = stopped.await });
    let serving = tokio::spawn(serving.into_future());
    tokio::select! {
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
    }

    // Requests first, and then the connection that they may still need.
    drop(stop);
    match timeout(GRACE, serving).await {
        Ok(served) => served??,
        Err(_) => eprintln!("some requests have not finished after {GRACE:?}"),
    }
    if let Err(error) = client.close().await {
        eprintln!("{error}");
    }
    println!("stopped");
    Ok(())
}

/// Publishes the counter in this process, and connects to it like any other copy.
async fn own_counter(endpoint: &Endpoint, name: &str) -> tokio_rdma::Result<Client> {
    let listener = endpoint.listen((endpoint.local_ip()?, 0)).await?;
    let addr = listener.local_addr();
    let directory = Directory::new(endpoint)?;
    directory.publish_counter(name, 1).await?;
    tokio::spawn(directory.serve(listener));
    Client::builder(endpoint)
        .reconnect(true)
        .connect(addr)
        .await
}

async fn next_id(State(ids): State<Sequencer>) -> (StatusCode, String) {
    match ids.next_id().await {
        Ok(id) => (StatusCode::OK, format!("{id}\n")),
        Err(error) => (StatusCode::SERVICE_UNAVAILABLE, format!("{error}\n")),
    }
}
