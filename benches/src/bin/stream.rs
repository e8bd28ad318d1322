//! Byte streams under the load of librdmacm's `rstream`, for `cargo xtask compare --streams`.

use std::net::SocketAddr;
use std::time::Instant;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use clap::{Parser, Subcommand};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::{self, Runtime};
use tokio_rdma::stream::{RdmaListener, RdmaStream};
use tokio_rdma::{Endpoint, Options};

/// Each end has a current-thread runtime.
#[derive(Parser)]
struct Args {
    #[command(subcommand)]
    role: Role,
    /// `Options::stream_buffer`
    #[arg(long, global = true, value_name = "BYTES")]
    buffer: Option<usize>,
}

#[derive(Subcommand)]
enum Role {
    /// Answers one client after the other
    Server {
        addr: SocketAddr,
        #[command(flatten)]
        job: Job,
    },
    /// Prints the writes of both ends, for each second
    Client {
        addr: SocketAddr,
        #[command(flatten)]
        job: Job,
    },
    /// A server and a client, on two threads
    Both(Job),
    /// Prints the memory of one end of an idle stream that has been used
    Idle,
}

/// In each round the client writes `count` times `size` bytes, and then the server does.
#[derive(Clone, Copy, clap::Args)]
struct Job {
    size: usize,
    count: usize,
    rounds: usize,
}

fn current_thread() -> Result<Runtime> {
    Ok(runtime::Builder::new_current_thread()
        .enable_all()
        .build()?)
}

fn main() -> Result<()> {
    let Args { role, buffer } = Args::parse();
    let options = (buffer.into_iter()).fold(Options::new(), Options::stream_buffer);
    let endpoint = Endpoint::builder().options(options).build()?;
    let runtime = current_thread()?;
    match role {
        Role::Server { addr, job } => runtime.block_on(async {
            let listener = RdmaListener::bind(&endpoint, addr).await?;
            println!("listening on {}", listener.local_addr());
            serve(listener, job).await
        }),
        Role::Client { addr, job } => runtime.block_on(measure(&endpoint, addr, job)),
        Role::Both(job) => {
            let listener = RdmaListener::bind(&endpoint, (endpoint.local_ip()?, 0));
            let listener = runtime.block_on(listener)?;
            let addr = listener.local_addr();
            thread::spawn(move || runtime.block_on(serve(listener, job)));
            current_thread()?.block_on(measure(&endpoint, addr, job))
        }
        Role::Idle => runtime.block_on(print_idle_memory(&endpoint)),
    }
}

async fn serve(listener: RdmaListener, job: Job) -> Result<()> {
    loop {
        let (mut stream, _) = listener.accept().await?;
        job.run(&mut stream, false).await?;
    }
}

async fn measure(endpoint: &Endpoint, addr: SocketAddr, job: Job) -> Result<()> {
    let mut stream = RdmaStream::connect(endpoint, addr).await?;
    let rate = job.run(&mut stream, true).await?;
    ensure!(stream.read(&mut [0]).await? == 0, "there are more bytes");
    println!("ops/s = {rate:.0}");
    Ok(())
}

impl Job {
    /// Like `rstream`, it starts the clock after 16 bytes have gone each way.
    async fn run(self, stream: &mut RdmaStream, is_client: bool) -> Result<f64> {
        let mut buffer = vec![0; self.size];
        round(stream, is_client, &mut [0; 16], 1).await?;
        let start = Instant::now();
        for _ in 0..self.rounds {
            round(stream, is_client, &mut buffer, self.count).await?;
        }
        Ok((2 * self.count * self.rounds) as f64 / start.elapsed().as_secs_f64())
    }
}

/// Each write ends in its number, which the reader checks.
async fn round(
    stream: &mut RdmaStream,
    is_client: bool,
    buffer: &mut [u8],
    count: usize,
) -> Result<()> {
    let last = buffer.len().checked_sub(1).context("the size is 0")?;
    for is_writing in [is_client, !is_client] {
        for number in (1..=count).map(|number| number as u8) {
            if is_writing {
                buffer[last] = number;
                stream.write_all(buffer).await?;
            } else {
                buffer[last] = !number;
                stream.read_exact(buffer).await?;
                ensure!(buffer[last] == number, "a wrong byte has arrived");
            }
        }
    }
    Ok(())
}

/// What further streams add to the process, once the first ones have made all that streams share.
async fn print_idle_memory(endpoint: &Endpoint) -> Result<()> {
    const PAIRS: u64 = 50;
    let listener = RdmaListener::bind(endpoint, (endpoint.local_ip()?, 0)).await?;
    let (mut streams, mut sizes) = (Vec::new(), Vec::new());
    for pairs in [5, PAIRS] {
        for _ in 0..pairs {
            let mut client = RdmaStream::connect(endpoint, listener.local_addr()).await?;
            let (mut server, _) = listener.accept().await?;
            let [there, back] = &mut [[0; 64]; 2];
            tokio::try_join!(
                round(&mut client, true, there, 1),
                round(&mut server, false, back, 1)
            )?;
            streams.push((client, server));
        }
        sizes.push([kibibytes("VmPin:")?, kibibytes("RssAnon:")?]);
    }
    let [locked, resident] = [0, 1].map(|at| sizes[1][at].saturating_sub(sizes[0][at]));
    let [locked, resident] = [locked, resident].map(|size| size / (2 * PAIRS));
    println!("{locked} KiB locked, {resident} KiB resident");
    Ok(())
}

fn kibibytes(field: &str) -> Result<u64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix(field));
    let number = line.and_then(|line| line.split_whitespace().next());
    Ok(number.with_context(|| format!("no {field}"))?.parse()?)
}
