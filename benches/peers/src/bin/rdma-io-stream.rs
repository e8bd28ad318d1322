//! rdma-io's byte streams under the load of `rstream`, with the arguments of our benchmark `stream`:
//! `server|client ADDR SIZE COUNT ROUNDS TRANSPORT`.

use std::env;
use std::net::SocketAddr;
use std::time::Instant;

use peers::Result;
use rdma_io::async_cm::AsyncCmListener;
use rdma_io::async_stream::AsyncRdmaStream;
use rdma_io::credit_ring_transport::CreditRingConfig;
use rdma_io::read_ring_transport::ReadRingConfig;
use rdma_io::send_recv_transport::SendRecvConfig;
use rdma_io::transport::{Transport, TransportBuilder};

const INLINE: u32 = 64;

#[derive(Clone, Copy)]
struct Job {
    is_client: bool,
    addr: SocketAddr,
    size: usize,
    count: usize,
    rounds: usize,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let args: Vec<String> = env::args().skip(1).collect();
    let [role, addr, size, count, rounds, transport] = &args[..] else {
        return Err("give server|client ADDR SIZE COUNT ROUNDS TRANSPORT".into());
    };
    let job = Job {
        is_client: role == "client",
        addr: addr.parse()?,
        size: size.parse()?,
        count: count.parse()?,
        rounds: rounds.parse()?,
    };
    // The rings have the best size of message that works. With longer ones the stream can end early.
    match transport.as_str() {
        "send-recv" => {
            let config = SendRecvConfig {
                max_inline_data: INLINE,
                ..SendRecvConfig::stream()
            };
            job.run(config).await
        }
        "credit-ring" => {
            let config = CreditRingConfig {
                max_inline_data: INLINE,
                ..CreditRingConfig::default()
            };
            job.run(config).await
        }
        "read-ring" => {
            let config = ReadRingConfig {
                max_message_size: job.size.clamp(1500, 8192),
                max_inline_data: INLINE,
                ..ReadRingConfig::default()
            };
            job.run(config).await
        }
        _ => Err("the transports are send-recv, credit-ring and read-ring".into()),
    }
}

impl Job {
    async fn run(self, config: impl TransportBuilder) -> Result<()> {
        if self.is_client {
            let mut stream = AsyncRdmaStream::new(config.connect(&self.addr).await?);
            println!("ops/s = {:.0}", self.measure(&mut stream).await?);
            // The library's teardown has no part in the verdict.
            std::process::exit(0);
        }
        let listener = AsyncCmListener::bind(&self.addr)?;
        println!(
            "listening on {}",
            listener.local_addr().ok_or("no address")?
        );
        let mut stream = AsyncRdmaStream::new(config.accept(&listener).await?);
        self.measure(&mut stream).await?;
        stream.read(&mut [0]).await?;
        Ok(())
    }

    async fn measure(self, stream: &mut AsyncRdmaStream<impl Transport>) -> Result<f64> {
        let mut buffer = vec![0; self.size];
        self.round(stream, &mut [0; 16], 1).await?;
        let start = Instant::now();
        for _ in 0..self.rounds {
            self.round(stream, &mut buffer, self.count).await?;
        }
        Ok((2 * self.count * self.rounds) as f64 / start.elapsed().as_secs_f64())
    }

    async fn round(
        self,
        stream: &mut AsyncRdmaStream<impl Transport>,
        buffer: &mut [u8],
        count: usize,
    ) -> Result<()> {
        for is_writing in [self.is_client, !self.is_client] {
            for _ in 0..count {
                let mut done = 0;
                while done < buffer.len() {
                    done += match is_writing {
                        true => stream.write(&buffer[done..]).await?,
                        false => match stream.read(&mut buffer[done..]).await? {
                            0 => return Err("the stream has ended early".into()),
                            len => len,
                        },
                    };
                }
            }
        }
        Ok(())
    }
}
