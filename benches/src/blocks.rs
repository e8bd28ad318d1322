//! Scattered blocks in pipelines.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tokio_rdma::{Access, BlockPool, Buffer, Endpoint, Pipeline, RemoteRegion};

/// A prime, so that steps of this many blocks visit all of a region, and never a neighbour next.
const STRIDE: usize = 7919;

/// What each pipeline moves.
#[derive(Clone, Copy, Debug)]
pub struct Blocks {
    /// Whether they are READs, or WRITEs.
    pub is_read: bool,
    /// Whether they go back to their pool after each pipeline. A C program would keep them.
    pub is_pooled: bool,
    /// The bytes of each.
    pub size: usize,
    /// How many they are.
    pub count: usize,
}

struct Mover<'a> {
    remote: &'a RemoteRegion,
    pipeline: Pipeline<'a>,
    /// For each block, where it is at the owner.
    offsets: Vec<usize>,
    blocks: Vec<Buffer>,
}

impl Mover<'_> {
    async fn transfer(&mut self, is_read: bool) -> Result<()> {
        for (block, &offset) in self.blocks.drain(..).zip(&self.offsets) {
            if is_read {
                self.pipeline.read(self.remote, offset, block);
            } else {
                self.pipeline.write(self.remote, offset, block);
            }
        }
        for result in self.pipeline.run().await {
            self.blocks.extend(result?.into_buffer());
        }
        Ok(())
    }

    async fn exchange_blocks(&mut self, pool: &BlockPool) -> Result<()> {
        // The pool lends out the last block first, so each comes back to its place.
        while self.blocks.pop().is_some() {}
        self.blocks = pool.take_many(self.offsets.len()).await?;
        Ok(())
    }

    /// Starts each block with its offset, plus `salt`.
    fn mark(&mut self, salt: usize) {
        for (block, offset) in self.blocks.iter_mut().zip(&self.offsets) {
            block[..8].copy_from_slice(&((offset + salt) as u64).to_ne_bytes());
        }
    }

    fn are_marked(&self, salt: usize) -> bool {
        let mark = |offset| ((offset + salt) as u64).to_ne_bytes();
        let marks = self.offsets.iter().map(mark);
        self.blocks.iter().map(|block| &block[..8]).eq(marks)
    }
}

/// The blocks a second. Without an `owner` that offers a region, this runtime is the owner too.
pub async fn rate(blocks: Blocks, owner: Option<SocketAddr>, time: Duration) -> Result<f64> {
    let Blocks {
        is_read,
        is_pooled,
        size,
        count,
    } = blocks;
    let endpoint = Endpoint::new()?;
    let pool = BlockPool::new(endpoint.buffer(size * count)?, size)?;
    let owner = match owner {
        Some(owner) => owner,
        None => {
            let region = endpoint.share(size * count, Access::READ | Access::WRITE)?;
            crate::offer(&endpoint, region).await?
        }
    };
    let connection = endpoint.connect(owner).await?;
    let remote = &connection.offered_region()?;
    let places = remote.len() / size;
    ensure!(
        size >= 8 && places > 0,
        "a block has from 8 bytes to the owner's whole region"
    );
    let mut mover = Mover {
        remote,
        pipeline: connection.pipeline(),
        offsets: Vec::from_iter((0..count).map(|index| index * STRIDE % places * size)),
        blocks: Vec::new(),
    };

    // The owner gets one mark and the blocks another, so the timed transfers have to change one side.
    mover.exchange_blocks(&pool).await?;
    mover.mark(1);
    mover.transfer(false).await?;
    mover.mark(2);
    let (start, mut done) = (Instant::now(), 0);
    while start.elapsed() < time {
        mover.transfer(is_read).await?;
        if is_pooled {
            mover.exchange_blocks(&pool).await?;
        }
        done += count;
    }
    let rate = done as f64 / start.elapsed().as_secs_f64();
    if !is_read {
        mover.mark(0);
        mover.transfer(true).await?;
    }
    ensure!(
        mover.are_marked(if is_read { 1 } else { 2 }),
        "a block is wrong"
    );
    Ok(rate)
}
