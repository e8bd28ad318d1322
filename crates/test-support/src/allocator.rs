//! Counting what a program allocates.
#![expect(unsafe_code, reason = "an allocator is unsafe to implement")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

static HEAP_BYTES: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

/// The system's allocator, with counts. A program makes it its `#[global_allocator]`.
#[derive(Debug)]
pub struct Counting;

// SAFETY: each call goes to `System` unchanged, and counting neither allocates nor unwinds.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        HEAP_BYTES.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promises are those that `System` needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        HEAP_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the block came from `alloc`, and so from `System`, with this layout.
        unsafe { System.dealloc(block, layout) }
    }
}

/// How many times this thread has allocated or reallocated.
#[track_caller]
pub fn allocations() -> u64 {
    assert_installed();
    ALLOCATIONS.get()
}

/// How many bytes the whole process has allocated and not yet freed.
#[track_caller]
pub fn heap_bytes() -> usize {
    assert_installed();
    HEAP_BYTES.load(Relaxed)
}

/// Without the allocator every count would be 0, and every check of it would pass.
#[track_caller]
fn assert_installed() {
    let installed = HEAP_BYTES.load(Relaxed) > 0;
    assert!(installed, "make `Counting` the `#[global_allocator]`");
}

#[cfg(test)]
#[test]
#[should_panic = "#[global_allocator]"]
fn counting_without_the_allocator_is_refused() {
    allocations();
}
