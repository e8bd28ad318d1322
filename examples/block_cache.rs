//! A cache of blocks, such as a model's attention keys, with a server and a client.
//!
//! The server only lends memory and keeps the index. The client moves many scattered blocks in one
//! call, and no CPU copies any. Each pool is registered once, however many blocks or peers use it.

use std::collections::HashMap;
use std::error::Error;

use tokio_rdma::{Access, BlockPool, Connection, Endpoint, Fabric, Listener, Options};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const BLOCK: usize = 4096;
const SLOTS: usize = 256;
const KEYS: usize = 100;

// A request is one of these and then keys, of a byte each. The answer has the slot of each key.
/// Asks for empty slots.
const RESERVE: u8 = 0;
/// Says that the slots are full, so that others may find them.
const COMMIT: u8 = 1;
/// Asks for full slots. The answer stops at the first key that has none.
const FIND: u8 = 2;

/// Serves one client after another, and never evicts.
async fn serve(endpoint: Endpoint, mut listener: Listener) -> Result<()> {
    let pool = endpoint.share(SLOTS * BLOCK, Access::READ | Access::WRITE)?;
    // For each key its slot, and whether that is full. There are as many slots as keys.
    let mut index: HashMap<u8, (u8, bool)> = HashMap::new();
    loop {
        let client = listener.next_request().await?.accept().offer(&pool).await?;
        while let Ok(request) = client.recv().await {
            let (&verb, keys) = request.split_first().ok_or("an empty request")?;
            let slots = keys.iter().map_while(|&key| {
                let next = index.len() as u8;
                let (slot, is_full) = index.entry(key).or_insert((next, false));
                *is_full |= verb == COMMIT;
                (*is_full || verb == RESERVE).then_some(*slot)
            });
            client.send_slice(&Vec::from_iter(slots)).await?;
        }
    }
}

/// The offsets of the slots of `keys`.
async fn ask(server: &Connection, verb: u8, keys: &[u8]) -> Result<Vec<usize>> {
    server.send_slice(&[&[verb], keys].concat()).await?;
    let slots = server.recv().await?;
    Ok(slots.iter().map(|&it| usize::from(it) * BLOCK).collect())
}

/// Stores a block for each key. They all return to `blocks`, even if this is cancelled.
async fn put(server: &Connection, blocks: &BlockPool, keys: &[u8]) -> Result<()> {
    let (cache, mut pipeline) = (server.offered_region()?, server.pipeline());
    let slots = keys.iter().zip(ask(server, RESERVE, keys).await?);
    for ((&key, offset), mut block) in slots.zip(blocks.take_many(keys.len()).await?) {
        block.fill(key);
        pipeline.write(&cache, offset, block);
    }
    let mut commit = server.buffer(1 + keys.len())?;
    commit[0] = COMMIT;
    commit[1..].copy_from_slice(keys);
    // The notice arrives after all the blocks, or not at all.
    for result in pipeline.notify(commit).run().await {
        result?;
    }
    Ok(server.recv().await.map(drop)?)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let options = Options::new().receive_pool(4, 1 + SLOTS);
    let builder = Endpoint::builder().fabric(Fabric::Auto);
    let endpoint = builder.options(options).build()?;
    eprintln!("fabric: {}", endpoint.fabric());
    let listener = endpoint.listen((endpoint.local_ip()?, 0)).await?;
    let addr = listener.local_addr();
    tokio::spawn(serve(endpoint.clone(), listener));

    // One allocation is cut in two: blocks to write from, and room to read into.
    let server = endpoint.connect(addr).await?;
    let mut room = endpoint.buffer(2 * KEYS * BLOCK)?;
    let blocks = BlockPool::new(room.split_to(KEYS * BLOCK)?, BLOCK)?;
    let mut keys = Vec::from_iter(0..KEYS as u8);
    put(&server, &blocks, &keys).await?;

    // Each block goes into a part of `room`, and into a pool that this host could offer in turn.
    keys.reverse();
    let second_tier = endpoint.share(KEYS * BLOCK, Access::READ)?;
    let (cache, mut pipeline) = (server.offered_region()?, server.pipeline());
    for (place, offset) in ask(&server, FIND, &keys).await?.into_iter().enumerate() {
        pipeline.read(&cache, offset, room.split_to(BLOCK)?);
        let range = place * BLOCK..(place + 1) * BLOCK;
        pipeline.read_into(&cache, offset, &second_tier, range);
    }
    for result in pipeline.run().await {
        room.unsplit(result?.into_buffer().unwrap_or_default())?;
    }

    let mut copy = vec![0; KEYS * BLOCK];
    second_tier.read_slice(0, &mut copy)?;
    assert!(copy == room[..] && copy.chunks(BLOCK).eq(keys.iter().map(|&key| [key; BLOCK])));
    println!("{KEYS} blocks of {BLOCK} bytes went in and came back");
    Ok(())
}
