//! A name costs an operation no allocation, and neither does a leased id.
#![expect(unsafe_code, reason = "a global allocator that counts")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use tokio_rdma::Result;
use tokio_rdma::sync::Sequencer;

use crate::support::*;

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: each call goes to the system's allocator unchanged, and counting allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are those that `System` needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        // SAFETY: `ptr` came from `System`, with this layout.
        unsafe { System.dealloc(ptr, layout) }
    }
}

/// The fewest allocations in a hundred operations, since lists grow at moments that timing decides.
async fn fewest<F: Future<Output = Result<T>>, T>(operation: impl Fn() -> F) -> Result<u64> {
    let mut fewest = u64::MAX;
    for _ in 0..5 {
        let before = ALLOCATIONS.get();
        for _ in 0..100 {
            operation().await?;
        }
        fewest = fewest.min(ALLOCATIONS.get() - before);
    }
    Ok(fewest)
}

#[test]
fn counting_allocates_nothing_before_or_after_a_reconnection() {
    run(async {
        let owner = Owner::start().await?;
        let client = owner.reconnecting_client().await?;
        let orders = client.open_counter("orders").await?;
        assert_eq!(fewest(|| orders.fetch_add(1)).await?, 0);
        client.connection().close().await?;
        assert_eq!(fewest(|| orders.fetch_add(1)).await?, 0);

        let ids = Sequencer::leased(orders, 1 << 20).await?;
        assert_eq!(fewest(|| ids.next_id()).await?, 0);
        assert!(fewest(|| async { Ok(std::hint::black_box(Box::new(1))) }).await? >= 100);
        Ok(())
    });
}
