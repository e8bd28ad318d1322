//! A network that loses, duplicates, reorders and delays, and now and then is cut.

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::tally::{Count, TALLY};

/// Settings of netem, and the most milliseconds for which each holds. Some cuts outlast the retries.
const SPELLS: [(&str, u64); 6] = [
    ("", 2000),
    ("loss 0.5%", 1500),
    ("duplicate 5%", 1500),
    ("delay 1ms reorder 10%", 1000),
    ("delay 2ms", 1000),
    ("loss 100%", 6000),
];

/// The interfaces that may be impaired, if any.
#[derive(Debug)]
pub struct Network(Vec<String>);

impl Network {
    pub async fn new(interfaces: &[&str]) -> Result<Self> {
        let network = Self(interfaces.iter().map(|&name| name.into()).collect());
        network.set("").await?;
        Ok(network)
    }

    /// Goes through random spells for at least `length`, and ends in good order.
    pub async fn misbehave(&self, length: Duration) -> Result<()> {
        if self.0.is_empty() {
            sleep(length).await;
            return Ok(());
        }
        let began = Instant::now();
        while began.elapsed() < length {
            let (settings, longest) = SPELLS[fastrand::usize(..SPELLS.len())];
            self.set(settings).await?;
            TALLY.add(Count::Impairments, 1);
            sleep(Duration::from_millis(fastrand::u64(..longest))).await;
        }
        self.set("").await
    }

    /// Changes netem in place. While a qdisc is added or deleted the interface refuses packets, and
    /// for that Soft-RoCE fails a queue pair.
    async fn set(&self, settings: &str) -> Result<()> {
        for interface in &self.0 {
            let reorder = if settings.contains("reorder") {
                ""
            } else {
                "reorder 0%"
            };
            let args = format!(
                "qdisc replace dev {interface} root netem limit 100000 {reorder} {settings}"
            );
            let tc = move || Command::new("tc").args(args.split_whitespace()).status();
            ensure!(spawn_blocking(tc).await??.success(), "tc has failed");
        }
        Ok(())
    }
}
