//! The system's allocator, with counters. Every program that links this crate gets it.
#![expect(unsafe_code, reason = "an allocator is unsafe to implement")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

#[global_allocator]
static ALLOCATOR: Counting = Counting;
static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

/// How many times this thread has allocated or reallocated.
pub fn allocations() -> u64 {
    ALLOCATIONS.get()
}

/// The bytes that the Rust code of all threads now holds.
pub fn live_bytes() -> usize {
    LIVE_BYTES.load(Relaxed)
}

struct Counting;

// SAFETY: each call goes to `System` unchanged, and the counters neither allocate nor unwind.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        LIVE_BYTES.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller vouches for the layout.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        LIVE_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the block came from `alloc`, and so from `System`, with this layout.
        unsafe { System.dealloc(block, layout) }
    }
}
