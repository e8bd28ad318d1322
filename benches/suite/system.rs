//! What the C library and the kernel know about this process.
#![expect(unsafe_code, reason = "std has none of these calls")]

use std::mem::MaybeUninit;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};
use std::{fs, io};

/// What is allocated with `malloc`: by Rust code, libibverbs and librdmacm.
#[cfg(target_env = "gnu")]
pub fn heap_kib() -> f64 {
    // SAFETY: it has no preconditions.
    let info = unsafe { libc::mallinfo2() };
    (info.uordblks + info.hblkhd) as f64 / 1024.0
}

/// Only glibc can tell.
#[cfg(not(target_env = "gnu"))]
pub fn heap_kib() -> f64 {
    f64::NAN
}

/// The scheduler's account of the thread that opened it, which alone may read it.
pub struct ThreadClock(fs::File);

/// One moment in a thread's life. Time that it neither ran nor queued for a CPU, it slept.
#[derive(Clone, Copy)]
pub struct Reading {
    pub at: Instant,
    pub ran: Duration,
    pub queued: Duration,
    /// How often it has gone to sleep.
    pub sleeps: u64,
}

impl ThreadClock {
    pub fn open() -> io::Result<Self> {
        fs::File::open("/proc/thread-self/schedstat").map(Self)
    }

    pub fn read(&self) -> Reading {
        loop {
            let queued = self.queued();
            let (mut time, mut usage) = (MaybeUninit::zeroed(), MaybeUninit::zeroed());
            // SAFETY: each call writes only to its struct, for which zeros are valid too.
            let (time, usage) = unsafe {
                libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, time.as_mut_ptr());
                libc::getrusage(libc::RUSAGE_THREAD, usage.as_mut_ptr());
                (time.assume_init(), usage.assume_init())
            };
            let reading = Reading {
                at: Instant::now(),
                ran: Duration::new(time.tv_sec as u64, time.tv_nsec as u32),
                queued,
                sleeps: usage.ru_nvcsw as u64,
            };
            // If the thread lost its CPU meanwhile, these are not of one moment.
            if self.queued() == queued {
                return reading;
            }
        }
    }

    fn queued(&self) -> Duration {
        let mut line = [0; 80];
        let len = self.0.read_at(&mut line, 0).unwrap_or(0);
        let line = String::from_utf8_lossy(&line[..len]);
        let nanos = line.split(' ').nth(1).and_then(|field| field.parse().ok());
        Duration::from_nanos(nanos.expect("schedstat has three numbers"))
    }
}
