//! A shared region, and read-only memory, as the local end of a transfer.
#![expect(unsafe_code, reason = "it maps a file of its own")]

use std::fs::{self, File};
use std::process::Command;

use memmap2::{Mmap, MmapMut};
use tokio_rdma::{Access, Buffer, Fabric, Output};

use crate::support::*;

const LEN: usize = 64 << 10;

#[test]
fn ranges_of_any_size_move_both_ways_before_and_after_the_region_is_shared() {
    run(async {
        let pair = pair_sharing(LEN, Access::READ | Access::WRITE).await?;
        let local = endpoint().share(LEN, Access::READ)?;
        for seed in 0..2 {
            for len in [0, 1, 7, 8, 129, 4099, LEN / 2 - 3] {
                let bytes = pattern(seed, len);
                local.write_slice(0, &vec![0; LEN])?;
                local.write_slice(3, &bytes)?;
                pair.remote.write_from(5, &local, 3..3 + len).await?;
                let mut pipeline = pair.client.pipeline();
                pipeline.read_into(&pair.remote, 5, &local, LEN - len..LEN);
                assert!(matches!(pipeline.run().await[..], [Ok(Output::Done)]));
                let zeros = vec![0; LEN - 2 * len - 3];
                assert!(contents(&local) == [&[0; 3][..], &bytes, &zeros, &bytes].concat());
            }
            pair.client.share(&local).await?;
        }
        Ok(())
    });
}

#[test]
fn a_wrong_range_is_refused_and_costs_no_connection() {
    run(async {
        let pair = pair().await?;
        let local = endpoint().share_owned(vec![0u8; 8], Access::READ | Access::WRITE)?;
        let write = |offset, start, end| pair.remote.write_from(offset, &local, start..end);
        assert_fails(
            write(0, 1, 9).await,
            OutOfBounds,
            &["local range", "8 bytes"],
        );
        assert_fails(write(0, 2, 1).await, OutOfBounds, &["ends before"]);
        assert_fails(write(4090, 0, 8).await, OutOfBounds, &["4096 bytes"]);

        let mut pipeline = pair.client.pipeline();
        pipeline.write_from(&pair.remote, 8, &local, 0..8);
        assert_fails(
            local.take_owner::<Vec<u8>>().await,
            InvalidInput,
            &["await it"],
        );
        pipeline.run().await.remove(0)?;
        assert_eq!(local.take_owner::<Vec<u8>>().await?, [0; 8]);
        assert_fails(write(0, 0, 8).await, Revoked, &[]);
        pair.assert_works().await;
        Ok(())
    });
}

/// A file in the build folder that holds `bytes`, and whether that folder is on a disk.
fn file_of(name: &str, bytes: &[u8]) -> (File, bool) {
    // A guest cannot write the build folder.
    let folder = match fabric() {
        Fabric::Soft => env!("CARGO_TARGET_TMPDIR"),
        _ => "/dev/shm",
    };
    let path = format!("{folder}/{name}-{}", std::process::id());
    fs::write(&path, bytes).unwrap();
    let file = File::options().read(true).write(true).open(&path).unwrap();
    fs::remove_file(path).unwrap();
    let kind = Command::new("stat").args(["-fc%T", folder]).output();
    // The guest's /dev/shm is in memory too, though an overlay hides that.
    let is_in_memory = folder == "/dev/shm" || kind.unwrap().stdout == b"tmpfs\n";
    (file, !is_in_memory)
}

#[test]
fn a_read_only_mapping_is_a_source_and_a_region_and_nothing_writes_it() {
    run(async {
        let (pair, bytes) = (pair().await?, pattern(1, 4096));
        // SAFETY: the file has no name, and nothing else has it open.
        let mapping = unsafe { Mmap::map(&file_of("read-only", &bytes).0) }.unwrap();
        let local = endpoint().share_read_only(mapping)?;
        pair.remote.write_from(0, &local, 0..4096).await?;
        let read = pair.remote.read(0, pair.client.buffer(4096)?).await?;
        assert!(read[..] == bytes);
        let theirs = pair.share(&local).await?;
        assert!(theirs.read(0, pair.client.buffer(4096)?).await?[..] == bytes);
        assert_eq!(local.load_u64(8)?.to_ne_bytes(), bytes[8..16]);

        assert_fails(theirs.write_slice(0, b"x").await, AccessDenied, &["WRITE"]);
        assert_fails(local.write_slice(0, b"x"), AccessDenied, &["read-only"]);
        let filling = pair.remote.read_into(0, &local, 0..8);
        assert_fails(filling.await, AccessDenied, &["read-only"]);
        let words = endpoint().share(8, Access::ATOMIC)?;
        let filling = pair.remote.read_into(0, &words, 0..8);
        assert_fails(filling.await, AccessDenied, &["atomic"]);
        assert!(local.take_owner::<Mmap>().await?[..] == bytes);
        assert_fails(endpoint().share_read_only(""), InvalidInput, &["0 bytes"]);
        Ok(())
    });
}

#[test]
fn a_writable_mapping_is_refused_if_its_file_is_on_a_disk() {
    run(async {
        let (pair, (file, is_on_disk)) = (pair().await?, file_of("writable", &[7; 4096]));
        // SAFETY: the file has no name, and nothing else has it open.
        let mapping = unsafe { MmapMut::map_mut(&file) }.unwrap();
        let written = pair.remote.write(0, Buffer::from_owner(mapping)).await;
        assert_eq!(written.is_err(), is_on_disk);
        let buffer = written.unwrap_or_else(|failed| {
            assert_error(
                failed.error(),
                InvalidInput,
                &["on disk", "share_read_only"],
            );
            failed.into_parts().1
        });
        assert_eq!(buffer[..], [7; 4096]);
        let anonymous = Buffer::from_owner(MmapMut::map_anon(4096).unwrap());
        Ok(pair.remote.write(0, anonymous).await.map(drop)?)
    });
}
