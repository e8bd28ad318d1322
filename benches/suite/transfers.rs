//! READ, WRITE and SEND, by size.

use anyhow::{Result, ensure};
use tokio_rdma::{Buffer, Options, RemoteRegion};
use tokio_rdma_load::{Error, Operation};

use crate::harness::{Harness, figures};
use crate::server::{self, DATA, LARGEST_MESSAGE, LARGEST_TRANSFER};

const TASKS: usize = 16;
/// The most memory in the tasks' buffers, so that the usual `ulimit -l` of 8 MiB is enough.
const LOCKED_BYTES: usize = 4 << 20;
/// How many bytes at each end of a transfer are checked every time. All are checked in the end.
const END: usize = 4;

#[derive(Clone, Copy, PartialEq)]
enum Verb {
    Read,
    Write,
    Send,
}

pub async fn run(harness: &mut Harness) -> Result<()> {
    for (verb, word, largest) in [
        (Verb::Read, "read", LARGEST_TRANSFER),
        (Verb::Write, "write", LARGEST_TRANSFER),
        (Verb::Send, "send", LARGEST_MESSAGE),
    ] {
        if let Some(name) = harness.case(format!("latency/{word}")) {
            transfer(harness, &name, verb, 8, 1).await?;
        }
        if let Some(name) = harness.case(format!("serial/{word}/65536")) {
            transfer(harness, &name, verb, 1 << 16, 1).await?;
        }
        let sizes = [64, 4096, 1 << 16, 1 << 20];
        for size in sizes.into_iter().filter(|&size| size <= largest) {
            if let Some(name) = harness.case(format!("{word}/{size}")) {
                transfer(harness, &name, verb, size, TASKS.min(LOCKED_BYTES / size)).await?;
            }
        }
    }
    Ok(())
}

async fn transfer(
    harness: &mut Harness,
    name: &str,
    verb: Verb,
    size: usize,
    count: usize,
) -> Result<()> {
    let options = match verb {
        Verb::Send => server::sender_options(size),
        Verb::Read | Verb::Write => Options::new(),
    };
    let connection = harness.connect(options).await?;
    let remote = connection.offered_region()?.slice(DATA..)?;
    let mut pattern = Vec::from_iter((0..size).map(|at| (at % 251 + 1) as u8));
    pattern.copy_within(..END, size - END);

    // The source has the pattern, and the target has zeros.
    let zeros = vec![0; size];
    let (here, there) = match verb {
        Verb::Read => (&zeros, &pattern),
        Verb::Write | Verb::Send => (&pattern, &zeros),
    };
    remote.write_slice(0, there).await?;
    let mut tasks = Vec::new();
    for _ in 0..count {
        let mut buffer = connection.buffer(size)?;
        buffer.copy_from_slice(here);
        connection.register(&mut buffer).await?;
        tasks.push(Transfer {
            verb,
            remote: remote.clone(),
            buffer: Some(buffer),
            end: pattern[..END].try_into()?,
        });
    }

    let mut report = harness.measure(name, tasks).await?;
    let arrived = match verb {
        Verb::Read => {
            let mut tasks = report.tasks.iter();
            tasks.all(|task| task.buffer.as_deref() == Some(&pattern))
        }
        Verb::Write => {
            report.tasks.clear();
            *remote.read(0, connection.buffer(size)?).await? == pattern
        }
        Verb::Send => server::messages_received(&connection).await? == report.operations,
    };
    ensure!(arrived, "{name}: what arrived is not what left");
    let mut figures = figures(&report);
    if count > 1 {
        figures.push(("MB/s", report.rate() * size as f64 / 1e6));
    }
    harness.results.add(name, figures);
    Ok(())
}

struct Transfer {
    verb: Verb,
    remote: RemoteRegion,
    /// Absent while the device has it.
    buffer: Option<Buffer>,
    /// What the data starts and ends with.
    end: [u8; END],
}

impl Operation for Transfer {
    async fn run(&mut self) -> Result<(), Error> {
        let mut buffer = self.buffer.take().expect("a load ends at its first error");
        let last = buffer.len() - END;
        let buffer = match self.verb {
            Verb::Read => {
                buffer[..END].fill(0);
                buffer[last..].fill(0);
                self.remote.read(0, buffer).await?
            }
            Verb::Write => self.remote.write(0, buffer).await?,
            Verb::Send => self.remote.connection().send(buffer).await?,
        };
        if buffer[..END] != self.end || buffer[last..] != self.end {
            return Err(Error::Wrong("a buffer came back with other bytes".into()));
        }
        self.buffer = Some(buffer);
        Ok(())
    }
}
