//! What the tests of byte streams share, on a real fabric and on a simulated one.

use std::io::{self, IoSlice};
use std::time::Duration;

use futures::future::try_join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_rdma::stream::{OwnedReadHalf, OwnedWriteHalf, RdmaListener, RdmaStream};
use tokio_rdma::{Endpoint, Error, Options, Result};

use crate::common::pattern;

/// The connecting and the accepting end of a new stream.
pub async fn stream_pair(
    client: &Endpoint,
    server: &Endpoint,
    options: &Options,
) -> Result<(RdmaStream, RdmaStream)> {
    let listener = RdmaListener::bind_with(server, (server.local_ip()?, 0), options).await?;
    let connected = RdmaStream::connect_with(client, listener.local_addr(), options).await?;
    Ok((connected, listener.accept().await?.0))
}

/// The library's error inside an error of a stream.
#[track_caller]
pub fn cause_of<T: std::fmt::Debug>(result: io::Result<T>) -> Error {
    result.unwrap_err().downcast().unwrap()
}

/// Writes `bytes` until the peer's buffer of `size` bytes is full.
pub async fn fill(stream: &mut RdmaStream, size: usize) -> Vec<u8> {
    let bytes = pattern(1, size);
    stream.write_all(&bytes).await.unwrap();
    assert!(futures::FutureExt::now_or_never(stream.write(&[0])).is_none());
    bytes
}

/// One direction's bytes, and the sizes and pauses with which one task moves them.
struct Traffic {
    /// Two periods of the bytes. A period is a prime, so it lines up with no buffer.
    periods: Vec<u8>,
    rng: fastrand::Rng,
    longest: usize,
    position: usize,
}

impl Traffic {
    const PERIOD: usize = 262_147;

    fn new(content: u64, seed: u64, longest: usize) -> Self {
        Self {
            periods: pattern(content, Self::PERIOD).repeat(2),
            rng: fastrand::Rng::with_seed(seed),
            longest,
            position: 0,
        }
    }

    /// The size of the next call, perhaps after a pause. All orders of magnitude come up.
    async fn next_size(&mut self) -> usize {
        match self.rng.u8(..) {
            0..2 => tokio::time::sleep(Duration::from_millis(self.rng.u64(1..4))).await,
            2..32 => tokio::task::yield_now().await,
            _ => {}
        }
        let most = self.longest >> self.rng.u32(..self.longest.ilog2());
        self.rng.usize(1..=most)
    }

    fn next_bytes(&self, len: usize) -> &[u8] {
        &self.periods[self.position % Self::PERIOD..][..len]
    }

    async fn write(mut self, mut writer: OwnedWriteHalf, total: usize) -> io::Result<()> {
        while self.position < total {
            let len = self.next_size().await.min(total - self.position);
            let (middle, flushes) = (self.rng.usize(..=len), self.rng.bool());
            let (first, second) = self.next_bytes(len).split_at(middle);
            let slices = [first, second].map(IoSlice::new);
            self.position += writer.write_vectored(&slices).await?;
            if flushes {
                writer.flush().await?;
            }
        }
        writer.shutdown().await
    }

    async fn verify(mut self, mut reader: OwnedReadHalf, total: usize) -> io::Result<()> {
        let mut buffer = vec![0; self.longest];
        loop {
            let most = self.next_size().await;
            let len = reader.read(&mut buffer[..most]).await?;
            let position = self.position;
            assert!(buffer[..len] == *self.next_bytes(len), "at {position}");
            if len == 0 {
                assert_eq!(position, total);
                return Ok(());
            }
            self.position += len;
        }
    }
}

/// Sends `total` bytes each way at once, in calls of up to `longest` bytes with random pauses, and
/// compares every byte. Each half has a task of its own.
pub async fn exchange(ends: (RdmaStream, RdmaStream), total: usize, longest: usize, seed: u64) {
    let mut tasks = Vec::new();
    for (side, end) in [(0, ends.0), (1, ends.1)] {
        let (reader, writer) = end.into_split();
        let outgoing = Traffic::new(side, 4 * seed + side, longest);
        let incoming = Traffic::new(1 - side, 4 * seed + side + 2, longest);
        tasks.push(tokio::spawn(outgoing.write(writer, total)));
        tasks.push(tokio::spawn(incoming.verify(reader, total)));
    }
    for result in try_join_all(tasks).await.unwrap() {
        result.unwrap();
    }
}
