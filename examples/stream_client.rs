//! Copies standard input to a stream and then half-closes it, while it copies the stream to standard
//! output until that ends.

use std::process::ExitCode;

use clap::Parser;
use tokio::io::{self, AsyncWriteExt, BufReader};
use tokio::runtime::Runtime;
use tokio_rdma::stream::RdmaStream;
use tokio_rdma::{Endpoint, ErrorKind, Fabric};

const BUFFER: usize = 64 << 10;

/// Connects standard input and output to a byte stream.
#[derive(Parser)]
struct Args {
    /// The server, as HOST:PORT
    addr: String,
    /// auto, verbs or soft
    #[arg(long, default_value = "auto")]
    fabric: Fabric,
}

fn main() -> ExitCode {
    let args = Args::parse();
    let result = Runtime::new().and_then(|runtime| {
        let result = runtime.block_on(run(args));
        // A read of standard input cannot be cancelled, and an error is not to wait for one.
        runtime.shutdown_background();
        result
    });
    result.map(|()| ExitCode::SUCCESS).unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::FAILURE
    })
}

async fn run(args: Args) -> io::Result<()> {
    let endpoint = Endpoint::builder().fabric(args.fabric).build()?;
    let stream = RdmaStream::connect(&endpoint, args.addr).await?;
    let connection = stream.connection().clone();
    let (reader, mut writer) = stream.into_split();
    let upload = tokio::spawn(async move {
        let mut input = BufReader::with_capacity(BUFFER, io::stdin());
        io::copy_buf(&mut input, &mut writer).await?;
        writer.shutdown().await
    });
    let mut reader = BufReader::with_capacity(BUFFER, reader);
    io::copy_buf(&mut reader, &mut io::stdout()).await?;
    // A peer that has only half-closed still gets the rest of the input.
    tokio::select! {
        biased;
        uploaded = upload => uploaded??,
        cause = connection.closed() => if cause.kind() != ErrorKind::Disconnected {
            return Err(cause.into());
        },
    }
    // The peer is told before the process ends. All has been delivered, whatever this gives.
    let _ = connection.close().await;
    Ok(())
}
