//! The server for rdma-core's `rping -c`: a peer that knows nothing of this crate.
//!
//! In each round the client names a source, which the server READs, and then a sink, to which the
//! server WRITEs the same text. The server acknowledges each step with a SEND.

use std::error::Error;
use std::process::ExitCode;

use clap::Parser;
use futures::TryStreamExt;
use tokio_rdma::{
    Access, Connection, Descriptor, Endpoint, Fabric, Options, RemoteRegion, Request,
};

/// The length of each of rping's messages.
const MESSAGE: usize = 16;
/// rping's own limit, so that no client can ask for more memory.
const LONGEST_PING: u32 = 64 << 10;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// Serves rdma-core's `rping -c`.
#[derive(Parser)]
struct Args {
    /// Where to listen [default: 0.0.0.0:7174 on verbs, 127.0.0.1:7174 on soft]
    #[arg(long, value_name = "ADDR")]
    listen: Option<String>,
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

async fn run(args: Args) -> Result<()> {
    let options = Options::new().receive_pool(2, MESSAGE);
    let endpoint = Endpoint::builder()
        .fabric(args.fabric)
        .options(options)
        .build()?;
    eprintln!("fabric: {}", endpoint.fabric());
    let default = if endpoint.fabric() == Fabric::Soft {
        "127.0.0.1:7174"
    } else {
        "0.0.0.0:7174"
    };
    let mut listener = endpoint
        .listen(args.listen.as_deref().unwrap_or(default))
        .await?;
    println!("listening on {}", listener.local_addr());

    while let Some(request) = listener.try_next().await? {
        tokio::spawn(async move {
            let peer = request.peer_addr();
            match serve(request).await {
                Ok(rounds) => eprintln!("{peer}: {rounds} rounds"),
                Err(error) => eprintln!("{peer}: {error}"),
            }
        });
    }
    Ok(())
}

async fn serve(request: Request) -> Result<u64> {
    let connection = request.accept().await?;
    let mut messages = connection.messages();
    let mut rounds = 0;
    while let Some(message) = messages.try_next().await? {
        let source = named_region(&connection, &message, Access::READ)?;
        let mut text = source.read(0, connection.buffer(source.len())?).await?;
        connection.send_slice(&[0; MESSAGE]).await?;

        let Some(message) = messages.try_next().await? else {
            break;
        };
        let sink = named_region(&connection, &message, Access::WRITE)?;
        text.truncate(sink.len());
        let go_ahead = connection.buffer(MESSAGE)?;
        connection
            .batch()
            .write(&sink, 0, text)
            .send(go_ahead)
            .run()
            .await?;
        rounds += 1;
    }
    Ok(rounds)
}

/// Reads rping's descriptor, big-endian: address (8 bytes), rkey (4) and size (4).
fn named_region(connection: &Connection, message: &[u8], access: Access) -> Result<RemoteRegion> {
    let message: [u8; MESSAGE] = message
        .try_into()
        .map_err(|_| "the client is not an rping")?;
    let fields = u128::from_be_bytes(message);
    let (addr, rkey, size) = ((fields >> 64) as u64, (fields >> 32) as u32, fields as u32);
    if size > LONGEST_PING {
        return Err(format!("a ping of {size} bytes is over the limit of {LONGEST_PING}").into());
    }
    Ok(connection.remote_region(Descriptor::new(addr, size.into(), rkey, access))?)
}
