//! Offers one 8-byte counter to every client. Their adds are run by the device, not by this code.

use std::error::Error;
use std::process::ExitCode;

use clap::Parser;
use futures::TryStreamExt;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio_rdma::{Access, Endpoint, Fabric, Listener, SharedRegion};

/// Offers one 8-byte counter to every client.
#[derive(Parser)]
struct Args {
    /// Where to listen [default: 0.0.0.0:7471 on verbs, 127.0.0.1:7471 on soft]
    #[arg(long, value_name = "ADDR")]
    listen: Option<String>,
    /// The counter's first value
    #[arg(long, value_name = "N", default_value_t = 0)]
    initial: u64,
    /// auto, verbs or soft
    #[arg(long, default_value = "auto")]
    fabric: Fabric,
}

#[tokio::main(flavor = "current_thread")]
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

    // The CPU may write the word only until it is first offered.
    let counter = endpoint.share(8, Access::ATOMIC)?;
    counter.write_slice(0, &args.initial.to_ne_bytes())?;

    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let default = if endpoint.fabric() == Fabric::Soft {
        "127.0.0.1:7471"
    } else {
        "0.0.0.0:7471"
    };
    let listener = endpoint
        .listen(args.listen.as_deref().unwrap_or(default))
        .await?;
    println!("listening on {}", listener.local_addr());

    let stop = watch::Sender::new(());
    tokio::select! {
        result = serve(listener, &counter, stop.subscribe()) => result?,
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
    }
    // The connections end first, so that clients see a disconnect and not a refused key.
    stop.send_replace(());
    stop.closed().await;
    // Once it is revoked no client can add, so the value is final.
    counter.revoke().await?;
    println!("counter = {}", counter.load_u64(0)?);
    Ok(())
}

async fn serve(
    mut listener: Listener,
    counter: &SharedRegion,
    stop: watch::Receiver<()>,
) -> tokio_rdma::Result<()> {
    while let Some(request) = listener.try_next().await? {
        let (accepting, mut stop) = (request.accept().offer(counter), stop.clone());
        // In a task of its own, one client's slow or failed handshake holds up no other.
        tokio::spawn(async move {
            let accepted = tokio::select! {
                accepted = accepting => accepted,
                _ = stop.changed() => return,
            };
            match accepted {
                Ok(connection) => tokio::select! {
                    _ = connection.closed() => {}
                    _ = stop.changed() => drop(connection.close().await),
                },
                Err(error) => eprintln!("{error}"),
            }
        });
    }
    Ok(())
}
