//! What the peers' counter clients share: their arguments, and their last line.

use std::error::Error;
use std::net::SocketAddr;
use std::time::Instant;

pub type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// `ADDR WORD RKEY TASKS ADDS`. Neither library shows an accept's private data, so the word's
/// address and key come from the command line.
#[derive(Clone, Copy)]
pub struct Job {
    pub server: SocketAddr,
    pub word: u64,
    pub rkey: u32,
    pub tasks: u64,
    /// How many operations each task does.
    pub each: u64,
}

impl Job {
    pub fn parse(args: &[&str]) -> Result<Self> {
        let [server, word, rkey, tasks, adds] = args else {
            return Err("give ADDR WORD RKEY TASKS ADDS".into());
        };
        let tasks = tasks.parse()?;
        Ok(Self {
            server: server.parse()?,
            word: word.parse()?,
            rkey: rkey.parse()?,
            tasks,
            each: u64::checked_div(adds.parse()?, tasks).ok_or("TASKS is 0")?,
        })
    }

    /// Prints the rate and exits, so that the library's teardown has no part in the verdict.
    pub fn finish(self, start: Instant) -> ! {
        let adds = self.tasks * self.each;
        let rate = adds as f64 / start.elapsed().as_secs_f64();
        println!("adds = {adds}, ops/s = {rate:.0}");
        std::process::exit(0)
    }
}
