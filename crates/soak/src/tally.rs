//! What this process has done.

use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, ensure};

#[derive(Clone, Copy, Debug)]
pub enum Count {
    Adds,
    Bytes,
    Messages,
    Connects,
    Accepts,
    Cancellations,
    Grants,
    AbandonedWaits,
    Kills,
    AbandonedHandshakes,
    Broken,
    NotApplied,
    Unknown,
    Impairments,
    MissingResults,
    UnexplainedFlushes,
    ShortReads,
}

const NAMES: [&str; 17] = [
    "adds, each with a prior value of its own",
    "bytes written and read back",
    "messages echoed",
    "connections made",
    "connections accepted",
    "operations dropped",
    "grants of the lock, each to one holder",
    "waits for the lock given up",
    "peers killed",
    "handshakes dropped",
    "connections and handshakes that a fault broke",
    "adds not applied",
    "adds with an unknown outcome",
    "spells of netem",
    "operations failed because Soft-RoCE gave an atomic no result",
    "operations failed because Soft-RoCE flushed them without a reason",
    "READs that Soft-RoCE completed without their last packets",
];

#[derive(Debug)]
pub struct Tally([AtomicU64; NAMES.len()]);

pub static TALLY: Tally = Tally([const { AtomicU64::new(0) }; NAMES.len()]);

impl Tally {
    pub fn add(&self, count: Count, amount: u64) {
        self.0[count as usize].fetch_add(amount, Relaxed);
    }

    /// Fails a run that has passed by doing nothing. The later counts are up to chance.
    pub fn check_coverage(&self) -> Result<()> {
        for (count, name) in self.0.iter().zip(NAMES).take(Count::Kills as usize + 1) {
            ensure!(count.load(Relaxed) > 0, "there were no {name}");
        }
        Ok(())
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lines = self.0.iter().zip(NAMES);
        lines.try_for_each(|(count, name)| writeln!(f, "{:>14} {name}", count.load(Relaxed)))
    }
}
