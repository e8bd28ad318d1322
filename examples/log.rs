//! A log that several writers append to and a reader follows, with no help from its owner's CPU.
//!
//! The first word counts the bytes that are reserved. Each record is a header word and then its
//! bytes, padded to whole words. Writers finish in any order, so that count cannot say what is
//! ready. Each header does: it is 0 until its record is published, and then the record's size.
//!
//! The log does not wrap around, and a writer that dies before it publishes leaves a hole at
//! which readers wait. Give them a deadline.

use std::error::Error;
use std::time::Duration;

use futures::future::try_join_all;
use tokio::time;
use tokio_rdma::names::{Client, Directory};
use tokio_rdma::{Access, Endpoint, Fabric, RemoteRegion};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const WORD: usize = size_of::<u64>();
const WRITERS: usize = 4;
const RECORDS_EACH: usize = 50;

/// Appends a record. Once the log is full, this fails as `OutOfBounds`.
async fn append(log: &RemoteRegion, record: &[u8]) -> Result<()> {
    let size = WORD + record.len();

    // Reserve: no two writers get the same prior value.
    let reserved = log.atomic_u64(0)?;
    let prior = reserved
        .fetch_add(size.next_multiple_of(WORD) as u64)
        .await?;
    let slot = log.slice(WORD..)?.slice(usize::try_from(prior)?..)?;

    // Write, then publish: a batch runs in order, so whoever sees the header sees the bytes.
    let batch = log.connection().batch().write_slice(&slot, WORD, record);
    batch
        .fetch_add(&slot.atomic_u64(0)?, size as u64)
        .run()
        .await?;
    Ok(())
}

/// Waits for the record at the start of `unread`, and moves `unread` past it.
async fn follow(unread: &mut RemoteRegion) -> Result<Vec<u8>> {
    let header = unread.atomic_u64(0)?;
    let size = loop {
        match header.load().await? {
            // One-sided writes wake nobody, so a reader that has caught up polls.
            0 => time::sleep(Duration::from_millis(1)).await,
            size => break usize::try_from(size)?,
        }
    };
    // Slicing checks the writer's size before anything is allocated for it.
    let bytes = unread.slice(WORD..size)?;
    let mut record = vec![0; bytes.len()];
    bytes.read_slice(0, &mut record).await?;
    *unread = unread.slice(size.next_multiple_of(WORD)..)?;
    Ok(record)
}

/// What the demo's writers append. The lengths differ.
fn records(writer: usize) -> impl Iterator<Item = Vec<u8>> {
    (0..RECORDS_EACH).map(move |n| format!("{writer}: {n} {}", "#".repeat(n)).into_bytes())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let endpoint = Endpoint::builder().fabric(Fabric::Auto).build()?;
    eprintln!("fabric: {}", endpoint.fabric());

    let memory = endpoint.share(64 * 1024, Access::READ | Access::WRITE | Access::ATOMIC)?;
    let directory = Directory::new(&endpoint)?;
    directory.publish_region("log", &memory).await?;
    let listener = endpoint.listen((endpoint.local_ip()?, 0)).await?;
    let owner = listener.local_addr();
    tokio::spawn(directory.serve(listener));

    // Each writer and the reader has a connection of its own, and could be on any host.
    let open = async || {
        let client = Client::connect(&endpoint, owner).await?;
        client.open_region("log").await?.remote().await
    };
    let writers = try_join_all((0..WRITERS).map(async |writer| -> Result<()> {
        let log = open().await?;
        for record in records(writer) {
            append(&log, &record).await?;
        }
        Ok(())
    }));
    let reader = async {
        let mut unread = open().await?.slice(WORD..)?;
        let mut seen = Vec::new();
        while seen.len() < WRITERS * RECORDS_EACH {
            seen.push(time::timeout(Duration::from_secs(60), follow(&mut unread)).await??);
        }
        Ok(seen)
    };
    let (_, mut seen) = tokio::try_join!(writers, reader)?;

    // A stable sort by writer keeps the order in which each one's records were read.
    seen.sort_by_key(|record| record.first().copied());
    assert_eq!(seen, Vec::from_iter((0..WRITERS).flat_map(records)));
    println!(
        "{} records of {WRITERS} writers, whole and in order",
        seen.len()
    );
    Ok(())
}
