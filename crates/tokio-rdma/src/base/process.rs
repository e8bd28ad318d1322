//! What a process has once: its clocks, and what it remembers from one endpoint to the next. Each
//! simulated host has its own.

use std::cell::Cell;
use std::fmt::Debug;
use std::hash::{BuildHasher, RandomState};
use std::ops::{Add, Sub};
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, SystemTime};

use super::type_map::TypeMap;

#[derive(Debug, Default)]
pub(crate) struct Process {
    pub(crate) simulation: Option<Box<dyn Simulation>>,
    pub(crate) memory: TypeMap,
}

/// What a simulated host has in place of the system's clocks and randomness.
pub(crate) trait Simulation: Debug + Send + Sync {
    fn uptime(&self) -> Uptime;
    fn wall_time(&self) -> Duration;
    fn seed(&self) -> u64;
}

/// A reading, in nanoseconds, of a clock that runs through a suspend. Tokio's clock does not, so it
/// may time a wait that must not be too short, but never a lease.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Uptime(pub(crate) u64);

/// A thread's last reading of a clock, which calls that run together share. Threads share none, as
/// passing a cache line between them costs more than the clock does.
#[derive(Clone, Copy)]
struct Reading {
    /// A thread counts its readings up, and starts a new [`BLOCK`] when one is full.
    number: u64,
    /// The [clock](Process::clock) that it read, since simulated hosts share a thread.
    clock: usize,
    time: Uptime,
}

/// A thread numbers its readings in blocks of this many. Each block belongs to one thread, and is at
/// least this far from any other, and from 0.
const BLOCK: u64 = 1 << 20;

thread_local! {
    static LAST_READING: Cell<Reading> = const {
        Cell::new(Reading { number: 0, clock: 0, time: Uptime(0) })
    };
}

/// A moment in a thread's work, which takes no reading of a clock.
#[derive(Clone, Copy)]
pub(crate) struct Moment {
    last_reading: u64,
}

impl Moment {
    #[inline]
    pub(crate) fn now() -> Self {
        let last_reading = LAST_READING.get().number;
        Self { last_reading }
    }
}

impl Uptime {
    /// Reads the system's clock. A thread that does so while it waits for a card spares its calls
    /// a reading afterwards: see [`Process::reading_since`].
    #[inline]
    pub(crate) fn now() -> Self {
        system_uptime().noted(0)
    }

    #[inline]
    fn noted(self, clock: usize) -> Self {
        static NEXT_BLOCK: AtomicU64 = AtomicU64::new(2 * BLOCK);
        let (mut last, time) = (LAST_READING.get().number, self);
        if last.is_multiple_of(BLOCK) {
            last = NEXT_BLOCK.fetch_add(2 * BLOCK, Relaxed);
        }
        let number = last + 1;
        LAST_READING.set(Reading {
            number,
            clock,
            time,
        });
        self
    }
}

impl Process {
    /// The one that this code runs in.
    pub(crate) fn real() -> Arc<Self> {
        static REAL: LazyLock<Arc<Process>> = LazyLock::new(Arc::default);
        Arc::clone(&REAL)
    }

    #[inline]
    pub(crate) fn uptime(&self) -> Uptime {
        match &self.simulation {
            Some(simulation) => simulation.uptime().noted(self.clock()),
            None => Uptime::now(),
        }
    }

    /// A reading of its uptime that this thread has taken after `moment`, if there is one.
    #[inline]
    pub(crate) fn reading_since(&self, moment: Moment) -> Option<Uptime> {
        let last = LAST_READING.get();
        let is_since = (1..BLOCK).contains(&last.number.wrapping_sub(moment.last_reading));
        (is_since && last.clock == self.clock()).then_some(last.time)
    }

    /// Tells its clock from others. The system's is 0.
    #[inline]
    fn clock(&self) -> usize {
        let simulation = self.simulation.as_deref();
        simulation.map_or(0, |it| ptr::from_ref(it).addr())
    }

    /// The time since 1970. It can jump, and hosts differ in it.
    pub(crate) fn wall_time(&self) -> Duration {
        match &self.simulation {
            Some(simulation) => simulation.wall_time(),
            None => SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
        }
    }

    /// A seed for random pauses. Each is another, and a seeded run repeats them.
    pub(crate) fn seed(&self) -> u64 {
        match &self.simulation {
            Some(simulation) => simulation.seed(),
            None => RandomState::new().hash_one(()),
        }
    }
}

#[cfg(target_os = "linux")]
#[inline]
fn system_uptime() -> Uptime {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Boottime);
    Uptime(now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64)
}

#[cfg(not(target_os = "linux"))]
fn system_uptime() -> Uptime {
    static START: LazyLock<std::time::Instant> = LazyLock::new(std::time::Instant::now);
    Uptime(0) + START.elapsed()
}

impl Add<Duration> for Uptime {
    type Output = Self;

    fn add(self, time: Duration) -> Self {
        let nanos = u64::try_from(time.as_nanos()).unwrap_or(u64::MAX);
        Self(self.0.saturating_add(nanos))
    }
}

/// Gives zero if `earlier` is later.
impl Sub for Uptime {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn no_reading_of_another_thread_passes_for_a_later_one_even_at_the_edges_of_blocks() {
        let process = Process::real();
        let read = |count| {
            for _ in 0..count {
                Uptime(1).noted(0);
            }
            Moment::now()
        };
        let moments = [0, 1, BLOCK - 1, BLOCK, BLOCK + 1]
            .map(|count| thread::scope(|it| it.spawn(|| read(count)).join().unwrap()));
        for count in [0, 1, BLOCK - 1, 1] {
            let own = read(count);
            for moment in moments.into_iter().chain([own]) {
                assert_eq!(process.reading_since(moment), None);
            }
        }
        let own = Moment::now();
        read(1);
        assert_eq!(process.reading_since(own), Some(Uptime(1)));
    }
}
