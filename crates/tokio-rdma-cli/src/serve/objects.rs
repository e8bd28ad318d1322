//! What `serve` publishes.

use std::collections::HashSet;

use tokio_rdma::Endpoint;
use tokio_rdma::names::Directory;

use crate::exit::Failure;
use crate::parse;

#[derive(Debug, clap::Args)]
pub struct Objects {
    /// Publish a sequence, whose ids never repeat and start at FIRST, or at 1. It needs --state or --etcd. Can be repeated
    #[arg(long, value_name = "NAME[=FIRST]", value_parser = parse::sequence, requires = "store")]
    sequence: Vec<(String, u64)>,
    /// Publish a counter that starts at N, or at 0. Can be repeated
    #[arg(long, value_name = "NAME[=N]", value_parser = parse::counter)]
    counter: Vec<(String, u64)>,
    /// Publish a lock. Can be repeated
    #[arg(long, value_name = "NAME")]
    lock: Vec<String>,
}

impl Objects {
    /// Tries the names on a directory that nobody sees, since a store keeps what it is given.
    pub async fn check_names(&self, endpoint: &Endpoint) -> Result<(), Failure> {
        let (trial, mut seen) = (Directory::new(endpoint)?, HashSet::new());
        let valued = self.sequence.iter().chain(&self.counter);
        for name in valued.map(|(name, _)| name).chain(&self.lock) {
            if !seen.insert(name) {
                return Err(Failure::new(format_args!(
                    "the name {name:?} is given twice"
                )));
            }
            trial.publish_counter(name, 0).await?;
        }
        Ok(())
    }

    pub async fn publish(&self, directory: &Directory) -> tokio_rdma::Result<()> {
        for (name, first) in &self.sequence {
            directory.publish_sequence(name, *first).await?;
        }
        for (name, initial) in &self.counter {
            directory.publish_counter(name, *initial).await?;
        }
        for name in &self.lock {
            directory.publish_lock(name).await?;
        }
        Ok(())
    }
}
