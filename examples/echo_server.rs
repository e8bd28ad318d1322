//! Sends every client's bytes back to it, until that client has shut its writing down.

use std::io;
use std::process::ExitCode;

use clap::Parser;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio_rdma::stream::{RdmaListener, RdmaStream};
use tokio_rdma::{Endpoint, Fabric};

/// Echoes byte streams, for any number of clients.
#[derive(Parser)]
struct Args {
    /// Where to listen [default: 0.0.0.0:7471 on verbs, 127.0.0.1:7471 on soft]
    #[arg(long, value_name = "ADDR")]
    listen: Option<String>,
    /// auto, verbs or soft
    #[arg(long, default_value = "auto")]
    fabric: Fabric,
}

#[tokio::main]
async fn main() -> ExitCode {
    let Err(error) = run(Args::parse()).await;
    eprintln!("error: {error}");
    ExitCode::FAILURE
}

async fn run(args: Args) -> tokio_rdma::Result<std::convert::Infallible> {
    let endpoint = Endpoint::builder().fabric(args.fabric).build()?;
    eprintln!("fabric: {}", endpoint.fabric());
    let default = match endpoint.fabric() {
        Fabric::Soft => "127.0.0.1:7471",
        _ => "0.0.0.0:7471",
    };
    let listener = RdmaListener::bind(&endpoint, args.listen.as_deref().unwrap_or(default)).await?;
    println!("listening on {}", listener.local_addr());
    loop {
        let (stream, peer) = listener.accept().await?;
        tokio::spawn(async move {
            if let Err(error) = echo(stream).await {
                eprintln!("{peer}: {error}");
            }
        });
    }
}

async fn echo(stream: RdmaStream) -> io::Result<()> {
    let (reader, mut writer) = stream.into_split();
    tokio::io::copy_buf(&mut BufReader::with_capacity(64 << 10, reader), &mut writer).await?;
    writer.shutdown().await
}
