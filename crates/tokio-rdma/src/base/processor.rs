//! Which processor a thread runs on.

/// A number that tells the calling thread's processor from the others. Those that the first caller
/// may run on are numbered from 0 without gaps.
#[cfg(target_os = "linux")]
pub(crate) fn processor_number() -> usize {
    use std::sync::LazyLock;

    use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu};

    static ALLOWED: LazyLock<Vec<usize>> = LazyLock::new(|| {
        let allowed = sched_getaffinity(None).unwrap_or_default();
        Vec::from_iter((0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)))
    });
    let cpu = sched_getcpu();
    ALLOWED.binary_search(&cpu).unwrap_or(cpu)
}

/// Only Linux has cards, and elsewhere it makes no difference.
#[cfg(not(target_os = "linux"))]
pub(crate) fn processor_number() -> usize {
    0
}
