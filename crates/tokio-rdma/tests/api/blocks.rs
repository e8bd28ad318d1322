//! Parts of a buffer, pools of blocks, and pipelines that move them.

use std::{iter, mem};

use futures::FutureExt;
use test_support::allocations;
use tokio_rdma::{Access, BlockPool, Buffer, Options, Outcome};

use crate::support::*;

const BLOCK: usize = 512;

/// A pair whose server receives notices, and offers `len` bytes.
async fn cache(len: usize) -> tokio_rdma::Result<Pair> {
    let access = Access::READ | Access::WRITE;
    let receiving = Options::new().receive_pool(4, 64);
    pair_on(&endpoint(), len, access, Options::new(), receiving).await
}

#[test]
fn parts_that_are_cut_at_random_join_up_again_in_place() {
    run(async {
        let mut rng = fastrand::Rng::with_seed(1);
        for len in [0, 1, 2, 100, 1000] {
            let bytes = pattern(1, len);
            let owner = bytes.clone();
            let start = owner.as_ptr().addr();
            let mut parts = vec![Buffer::from_owner(owner)];
            for _ in 0..30 {
                let index = rng.usize(..parts.len());
                let at = rng.usize(..=parts[index].len());
                let (place, part) = match rng.bool() {
                    true => (index, parts[index].split_to(at)?),
                    false => (index + 1, parts[index].split_off(at)?),
                };
                parts.insert(place, part);
                assert!(parts.iter().flat_map(|part| part.iter()).eq(&bytes));
            }
            while parts.len() > 1 {
                let index = rng.usize(1..parts.len());
                let back = parts.remove(index);
                parts[index - 1].unsplit(back)?;
            }
            let owner: Vec<u8> = parts.remove(0).into_owner().await?;
            assert_eq!((owner.as_ptr().addr(), owner), (start, bytes));
        }
        Ok(())
    });
}

#[test]
fn a_wrong_cut_or_join_is_refused_and_loses_nothing() {
    run(async {
        let mut first = Buffer::from_owner(b"aabbcc".to_vec());
        assert_fails(first.split_to(7), OutOfBounds, &["length is 6"]);
        assert_fails(first.split_off(usize::MAX), OutOfBounds, &["capacity is 6"]);
        let third = first.split_off(4)?;
        let second = first.split_off(2)?;
        let refused = |front: &mut Buffer, back, phrase| {
            let (error, back) = front.unsplit(back).unwrap_err().into_parts();
            assert_error(&error, InvalidInput, &[phrase]);
            back
        };
        let third = refused(&mut first, third, "not neighbours");
        refused(&mut first, Buffer::from_owner([0; 2]), "not cut from one");
        first.truncate(1);
        let second = refused(&mut first, second, "truncated");
        // The caller's bytes are still there.
        first.resize(2)?;
        first.unsplit(second)?;

        let (error, mut first) = first
            .into_owner::<Vec<u8>>()
            .await
            .unwrap_err()
            .into_parts();
        assert_error(&error, InvalidInput, &["other parts"]);
        first.unsplit(third)?;
        // What is left behind the last part is empty, and so takes any.
        let mut rest = endpoint().buffer(1)?;
        let part = rest.split_to(1)?;
        rest.unsplit(part)?;
        assert_eq!(rest[..], [0]);
        assert_eq!(first.into_owner::<Vec<u8>>().await?, b"aabbcc");
        Ok(())
    });
}

#[test]
fn a_block_goes_back_whole_with_its_last_part_to_the_first_who_waits() {
    run(async {
        for (len, size) in [(0, 1), (8, 0), (8, 3)] {
            let refused = BlockPool::new(Buffer::from_owner(vec![7; len]), size);
            let (error, buffer) = refused.unwrap_err().into_parts();
            assert_error(&error, InvalidInput, &["whole blocks"]);
            assert_eq!(buffer.len(), len);
        }
        let pool = BlockPool::new(Buffer::from_owner(*b"aaabbb"), 3)?;
        let (mut first, second) = (pool.take().await, pool.take().await);
        let (_, _second) = first.unsplit(second).unwrap_err().into_parts();
        let head = first.split_to(1)?;
        let mut waiting = start(pool.take()).await;
        drop(first);
        assert!((&mut waiting).now_or_never().is_none());
        drop(head);
        assert!(pool.try_take().is_none());
        assert_eq!(&waiting.await[..], b"aaa");
        Ok(())
    });
}

#[test]
fn tasks_that_need_several_blocks_get_them_in_order_and_lose_none_if_they_give_up() {
    run(async {
        let pool = BlockPool::new(Buffer::from_owner([0; 4]), 1)?;
        let refusal = pool.take_many(5).await.unwrap_err();
        assert_error(&refusal, InvalidInput, &["5 blocks", "at most 4"]);
        let mut held = pool.take_many(3).await?;
        let quitter = start(pool.take_many(4)).await;
        let mut first = start(pool.take_many(3)).await;
        let mut second = start(pool.take()).await;
        held.pop();
        drop(quitter);
        assert!((&mut first).now_or_never().is_none() && pool.try_take().is_none());
        held.pop();
        assert!((&mut second).now_or_never().is_none());
        assert_eq!(first.await?.len(), 3);
        drop((second, held));
        assert_eq!(pool.available(), 4);
        assert_eq!(
            iter::from_fn(|| pool.try_take()).collect::<Vec<_>>().len(),
            4
        );
        Ok(())
    });
}

#[test]
fn threads_that_contend_for_a_pool_never_share_a_block_and_its_memory_ends_with_the_last() {
    run_on(multi_thread, async {
        let mut memory = Buffer::from_owner(vec![0_u8; 8]);
        let owner = memory.split_to(0)?;
        let pool = BlockPool::new(memory, 1)?;
        let tasks = Vec::from_iter((1..=6).map(|mark| {
            let pool = pool.clone();
            tokio::spawn(async move {
                let mut rng = fastrand::Rng::with_seed(mark.into());
                for _ in 0..2000 {
                    let mut blocks = match rng.u8(..4) {
                        0 => vec![pool.take().await],
                        1 => Vec::from_iter(pool.try_take()),
                        2 => pool.take_many(8).now_or_never().unwrap_or(Ok(vec![]))?,
                        _ => pool.take_many(rng.usize(..=8)).await?,
                    };
                    blocks.iter_mut().for_each(|block| block[0] = mark);
                    tokio::task::yield_now().await;
                    assert!(blocks.iter().all(|block| block[0] == mark));
                }
                Ok::<_, tokio_rdma::Error>(())
            })
        }));
        for task in tasks {
            task.await.unwrap()?;
        }
        assert_eq!(pool.available(), 8);
        let last = pool.take().await;
        drop(pool);
        let (_, owner) = owner
            .into_owner::<Vec<u8>>()
            .await
            .unwrap_err()
            .into_parts();
        drop(last);
        assert_eq!(owner.into_owner::<Vec<u8>>().await?.len(), 8);
        Ok(())
    });
}

#[test]
fn scattered_blocks_are_all_there_when_the_notice_arrives_and_read_back() {
    const COUNT: usize = 300;
    // The shorter blocks travel inline.
    for (runtime, size) in [(current_thread as fn() -> _, 24), (multi_thread, BLOCK)] {
        run_on(runtime, async move {
            let pair = cache(COUNT * size).await?;
            let pool = BlockPool::new(pair.client.buffer(COUNT * size)?, size)?;
            let mut places: Vec<_> = (0..COUNT).map(|index| index * size).collect();
            fastrand::Rng::with_seed(2).shuffle(&mut places);
            let mut pipeline = pair.client.pipeline();
            // In the first round the pool is not registered yet.
            for round in 0..2 {
                let bytes = pattern(round, COUNT * size);
                for &place in &places {
                    let mut block = pool.take().await;
                    block.copy_from_slice(&bytes[place..][..size]);
                    pipeline.write(&pair.remote, place, block);
                }
                pipeline.notify(buffer_of(&pair.client, b"done"));
                let hearing = pair.server.recv().map(|it| (it, contents(&pair.region)));
                let (results, (notice, seen)) = tokio::join!(pipeline.run(), hearing);
                assert!(&notice?[..] == b"done" && seen == bytes);
                assert_eq!(results.into_iter().flatten().count(), COUNT + 1);

                for &place in &places {
                    pipeline.read(&pair.remote, place, pool.take().await);
                }
                for (result, &place) in pipeline.run().await.into_iter().zip(&places) {
                    assert_eq!(bytes_of(&result?), &bytes[place..][..size]);
                }
            }
            Ok(())
        });
    }
}

#[test]
fn no_notice_follows_a_write_that_failed() {
    run(async {
        let pair = cache(BLOCK).await?;
        let buffer = |bytes: &[u8]| buffer_of(&pair.client, bytes);
        let mut pipeline = pair.client.pipeline();
        pipeline.notify(buffer(b"wrong"));
        pipeline.write(&pair.remote, 0, buffer(b"in"));
        pipeline.write(&pair.remote, BLOCK, buffer(b"out"));
        let [notice, inside, outside] = pipeline.run().await.try_into().unwrap();
        assert_eq!(bytes_of(&inside?), b"in");
        for (result, bytes, phrase) in [(outside, "out", "bounds"), (notice, "wrong", "withheld")] {
            let error = assert_gives_back(result, Outcome::NotApplied, bytes.as_bytes());
            assert_error(&error, OutOfBounds, &[phrase, "operation 2"]);
        }
        pair.client.send_slice(b"next").await?;
        assert_eq!(&pair.server.recv().await?[..], b"next");
        Ok(())
    });
}

#[test]
fn blocks_are_dropped_forgotten_and_cancelled_while_their_neighbours_are_in_flight() {
    const COUNT: usize = 96;
    run(async {
        let pair = cache(COUNT * BLOCK).await?;
        let bytes = pattern(3, COUNT * BLOCK);
        pair.region.write_slice(0, &bytes)?;
        let mut memory = Buffer::from_owner(vec![0; COUNT * BLOCK]);
        pair.client.register(&mut memory).await?;
        let pool = BlockPool::new(memory, BLOCK)?;
        let mut kept = Vec::new();
        for place in (0..COUNT).map(|index| index * BLOCK) {
            let mut back = pool.take().await;
            let front = back.split_to(BLOCK / 2)?;
            let reading = submit(pair.remote.read(place, front)).await;
            back.fill(1);
            match place / BLOCK % 3 {
                0 => drop(reading),
                1 => kept.push((place, reading)),
                _ => {
                    let mut pipeline = pair.client.pipeline();
                    pipeline.read(&pair.remote, place, back);
                    drop(submit(pipeline.run()).await);
                }
            }
        }
        // Leaked through a static, where a memory checker can tell it from a leak of the library's.
        static FORGOTTEN: std::sync::Mutex<Vec<mem::ManuallyDrop<Buffer>>> =
            std::sync::Mutex::new(Vec::new());
        let mut block = pool.take().await;
        let part = mem::ManuallyDrop::new(block.split_to(1)?);
        FORGOTTEN.lock().unwrap().push(part);
        drop(block);
        for (place, reading) in kept {
            assert_eq!(reading.await?[..], bytes[place..][..BLOCK / 2]);
        }
        until(|| pool.available() == COUNT - 1).await;
        Ok(())
    });
}

#[test]
fn the_last_part_keeps_the_memory_while_the_device_has_it() {
    run(async {
        let pair = cache(2 * BLOCK).await?;
        let mut back = Buffer::from_owner(vec![9; 2 * BLOCK]);
        pair.client.register(&mut back).await?;
        let front = back.split_to(BLOCK)?;
        let writing = submit(pair.remote.write(0, front)).await;
        drop((back, submit(pair.remote.read(0, Buffer::default())).await));
        drop(writing.await?);
        let read = pair.remote.read(0, pair.client.buffer(BLOCK)?).await?;
        assert_eq!(read[..], [9; BLOCK]);
        Ok(())
    });
}

#[test]
fn a_pipeline_allocates_nothing_for_a_block() {
    const COUNT: usize = 1000;
    run(async {
        let pair = cache(BLOCK).await?;
        let pool = BlockPool::new(pair.client.buffer(COUNT * BLOCK)?, BLOCK)?;
        let shared = endpoint().share(BLOCK, Access::READ)?;
        let mut pipeline = pair.client.pipeline();
        let mut fewest = u64::MAX;
        for _ in 0..3 {
            let before = allocations();
            for _ in 0..COUNT {
                pipeline.write(&pair.remote, 0, pool.take().await);
                pipeline.write_from(&pair.remote, 0, &shared, 0..BLOCK);
            }
            assert_eq!(pipeline.run().await.iter().flatten().count(), 2 * COUNT);
            fewest = fewest.min((allocations() - before) as u64);
        }
        // Its few lists double as they grow.
        assert!(fewest < 50, "{fewest} allocations");
        Ok(())
    });
}
