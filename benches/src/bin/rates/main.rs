//! `rates [--rounds N] [FILTER]...`: the library beside tuned C, both on the fake ConnectX.
//!
//! `cargo xtask compare --fake` runs it. The filters `curve`, `messages` and `blocks` name a table
//! each, and any other names cases of the main one.

mod curve;
mod load;

use std::env;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::num::NonZeroUsize;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use benches::blocks::{self, Blocks};
use benches::{Tuned, median};
use tokio_rdma_load::Scheduler;

use crate::load::Work::{self, *};

const DURATION: Duration = Duration::from_millis(200);
/// The fake's own server, which offers a region to a process that has none.
const OWNER: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(203, 0, 113, 1)), 7471);
const QUIRK: &str = "FAKE_MLX5_QUIRK";

/// What a case is measured against.
#[derive(Clone, Copy)]
enum Peer {
    /// Tuned C, with its window and its number of words.
    Tuned(usize, usize),
    /// Other work of ours, with the same tasks and scheduler.
    Ours(Work),
}

const LONE: (&str, Peer) = ("C, alone", Peer::Tuned(1, 1));
const SPREAD: (&str, Peer) = ("C, spread", Peer::Tuned(64, 64));
const HOT: (&str, Peer) = ("C, hot", Peer::Tuned(16, 1));
const COUNTER: (&str, Peer) = ("`Counter`", Peer::Ours(Counter));
const READ: (&str, Peer) = ("`read`", Peer::Ours(Read));

/// The name, the work, the number of tasks, and the peer.
type Case = (&'static str, Work, usize, (&'static str, Peer));

#[rustfmt::skip]
const BY_MESSAGE: &[Case] = &[
    ("1 task",                Add,          1,   LONE),
    ("64 tasks on 64 words",  AddToOwnWord, 64,  SPREAD),
    ("256 tasks on one word", Add,          256, HOT),
];

#[rustfmt::skip]
const CASES: &[Case] = &[
    ("1 task",                                   Add,             1,   LONE),
    ("Awaited in `main` itself",                 AddInMain,       1,   LONE),
    ("1 task beside a busy one",                 AddBesideOther,  1,   LONE),
    ("64 tasks on 64 words",                     AddToOwnWord,    64,  SPREAD),
    ("1 task, `join_all` of 8 words",            JoinAll,         1,   SPREAD),
    ("1 task, `buffer_unordered` on 64 words",   Unordered,       1,   SPREAD),
    ("1 task, pipelines of 1,024",               Pipeline,        1,   SPREAD),
    ("256 tasks on one word",                    Add,             256, HOT),
    ("256 tasks with 1 µs of work for each add", SpinAndAdd,      256, HOT),
    ("4 tasks that spawn each add",              SpawnAndAdd,     4,   HOT),
    ("256 tasks on a `Counter`",                 Counter,         256, HOT),
    ("256 tasks on `Sequencer::strict`",         Strict,          256, HOT),
    ("256 tasks on `Sequencer::leased(1024)`",   Leased,          256, HOT),
    ("4 tasks in `fetch_update`",                FetchUpdate,     4,   HOT),
    ("64 tasks in `fetch_update`",               FetchUpdate,     64,  HOT),
    ("64 tasks in `fetch_max`",                  FetchMax,        64,  HOT),
    ("Tokio alone: 256 tasks that only yield",   Yield,           256, HOT),
    ("Round trips of 64 bytes on a stream",      Echo,            1,   LONE),
    ("1 task on a durable sequence",             Sequence,        1,   COUNTER),
    ("256 tasks on a durable sequence",          Sequence,        256, COUNTER),
    ("1 task in `read_slice`",                   ReadSlice,       1,   READ),
    ("64 tasks in `read_slice`",                 ReadSlice,       64,  READ),
    ("1 task in `Table::read`",                  ReadTable,       1,   READ),
    ("64 tasks in `Table::read`",                ReadTable,       64,  READ),
];

fn main() -> Result<()> {
    let args = Vec::from_iter(env::args().skip(1));
    let (rounds, filters) = match &args[..] {
        [flag, rounds, filters @ ..] if flag == "--rounds" => {
            let rounds: NonZeroUsize = rounds.parse().context("--rounds")?;
            (rounds.get(), filters)
        }
        filters => (5, filters),
    };
    let tuned = &Tuned::build(OWNER, true)?;
    if env::var_os(QUIRK).is_some() {
        return print_cases(tuned, rounds, "By message", BY_MESSAGE);
    }
    let is_wanted = |name: &str| filters.is_empty() || filters.iter().any(|f| name.contains(f));
    let cases = Vec::from_iter(CASES.iter().filter(|case| is_wanted(case.0)).copied());
    let tables = ["curve", "messages", "blocks"].map(is_wanted);
    ensure!(
        !cases.is_empty() || tables.contains(&true),
        "no case matches {filters:?}"
    );
    if tables[0] {
        curve::print(tuned, rounds)?;
    }
    if tables[1] {
        // The fake reads its quirk when the process starts.
        let mut this = Command::new(env::current_exe()?);
        let status = this.args(&args).env(QUIRK, "no-atomics").status()?;
        ensure!(status.success(), "the run without atomics has failed");
    }
    if tables[2] {
        print_blocks(tuned, rounds)?;
    }
    if !cases.is_empty() {
        print_cases(tuned, rounds, "Ratio", &cases)?;
    }
    Ok(())
}

fn print_cases(tuned: &Tuned, rounds: usize, title: &str, cases: &[Case]) -> Result<()> {
    println!(
        "| {title} (millions a second) | To | Current-thread | 2 workers |\n|---|---|--:|--:|"
    );
    for &(name, work, tasks, (peer_name, peer)) in cases {
        print!("| {name} | {peer_name} |");
        for scheduler in [None, NonZeroUsize::new(2)].map(Scheduler) {
            let run = |work| load::run(work, tasks, scheduler, DURATION).context(name);
            // The two take turns, so that a slow moment slows both sides of a ratio.
            let mut runs = Vec::new();
            for _ in 0..rounds {
                let peer_rate = match peer {
                    Peer::Tuned(window, words) => tuned.best(window, words, "", DURATION / 4)?,
                    Peer::Ours(work) => run(work)?.rate,
                };
                runs.push((run(work)?, peer_rate));
            }
            let ratio = median(runs.iter().map(|(ours, peer_rate)| ours.rate / peer_rate));
            let rate = median(runs.iter().map(|(ours, _)| ours.rate / 1e6));
            print!(" {ratio:.2} ({rate:.2})");
            for (at, (what, _)) in runs[0].0.notes.iter().enumerate() {
                let value = median(runs.iter().map(|(ours, _)| ours.notes[at].1));
                print!(", {what} {value:.2}");
            }
            print!(" |");
        }
        println!();
    }
    println!();
    Ok(())
}

fn print_blocks(tuned: &Tuned, rounds: usize) -> Result<()> {
    println!(
        "| Blocks (thousands a second) | Tuned C | Kept | From a `BlockPool` |\n|---|--:|--:|--:|"
    );
    for (verb, size, count) in [
        ("READ", 4 << 10, 1000),
        ("WRITE", 4 << 10, 1000),
        ("READ", 64 << 10, 1000),
        ("WRITE", 64 << 10, 1000),
        ("READ", 4 << 10, 100),
        ("READ", 4 << 10, 10_000),
    ] {
        let ours = |is_pooled| {
            let is_read = verb == "READ";
            let blocks = Blocks {
                is_read,
                is_pooled,
                size,
                count,
            };
            Scheduler(None)
                .start()?
                .block_on(blocks::rate(blocks, Some(OWNER), DURATION))
        };
        let job = format!("{} {size}", verb.to_lowercase());
        let round = |_| {
            Ok([
                tuned.best(64, count, &job, DURATION / 4)?,
                ours(false)?,
                ours(true)?,
            ])
        };
        let runs: Vec<_> = (0..rounds).map(round).collect::<Result<_>>()?;
        let [peer, kept, pooled] = [0, 1, 2].map(|at| median(runs.iter().map(|it| it[at] / 1e3)));
        println!(
            "| {count} {verb}s of {} KiB | {peer:.0} | {:.2} ({kept:.0}) | {:.2} ({pooled:.0}) |",
            size >> 10,
            kept / peer,
            pooled / peer
        );
    }
    println!();
    Ok(())
}
