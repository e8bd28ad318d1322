//! The rows of the table.

use crate::load::Load::{self, *};
use crate::load::Scheduler::{self, *};

pub struct Case {
    pub name: &'static str,
    pub load: Load,
    pub scheduler: Scheduler,
    pub peer: Peer,
    /// The least ratio to the peer that we aim for.
    pub target: Option<f64>,
}

/// What a case is measured against.
#[derive(Clone, Copy)]
pub enum Peer {
    /// Tuned C, with its window, its chain and its number of words.
    Tuned { name: &'static str, args: [u32; 3] },
    /// Another of our loads, which runs just before the case.
    Ours {
        name: &'static str,
        load: Load,
        scheduler: Scheduler,
    },
}

impl Peer {
    pub fn name(self) -> &'static str {
        match self {
            Self::Tuned { name, .. } | Self::Ours { name, .. } => name,
        }
    }
}

const fn tuned(name: &'static str, args: [u32; 3]) -> Peer {
    Peer::Tuned { name, args }
}

const fn ours(name: &'static str, load: Load, scheduler: Scheduler) -> Peer {
    Peer::Ours {
        name,
        load,
        scheduler,
    }
}

const LONE: Peer = tuned("C, lone", [1, 1, 1]);
const SPREAD: Peer = tuned("C, spread", [64, 8, 64]);
const HOT: Peer = tuned("C, hot", [16, 4, 1]);
const ONE_THREAD: Peer = ours("current-thread", HotWithWork, CurrentThread);
const LONE_COUNTER: Peer = ours("`Counter`", LoneCounter, TwoWorkers);
const HOT_COUNTER: Peer = ours("`Counter`", Counter, TwoWorkers);

const fn case(
    name: &'static str,
    load: Load,
    scheduler: Scheduler,
    peer: Peer,
    target: Option<f64>,
) -> Case {
    Case {
        name,
        load,
        scheduler,
        peer,
        target,
    }
}

#[rustfmt::skip]
pub const CASES: &[Case] = &[
    case("One task, current-thread",                       Lone,           CurrentThread, LONE,   Some(0.90)),
    case("One task, 2 workers",                            Lone,           TwoWorkers,    LONE,   Some(0.85)),
    case("Awaited in `main`, 2 workers",                   LoneInMain,     TwoWorkers,    LONE,   Some(0.60)),
    case("One task on a sequence, 2 workers",              LoneSequence,   TwoWorkers,    LONE_COUNTER, Some(0.95)),
    case("One task and a neighbour, current-thread",       LoneAndNeighbour, CurrentThread, LONE, None),
    case("64 tasks on 64 words, current-thread",           Spread,         CurrentThread, SPREAD, Some(0.38)),
    case("64 tasks on 64 words, 2 workers",                Spread,         TwoWorkers,    SPREAD, Some(0.40)),
    case("One task, pipelines of 1,024, current-thread",   Pipeline(1024), CurrentThread, SPREAD, Some(0.85)),
    case("One task, pipelines of 1,024, 2 workers",        Pipeline(1024), TwoWorkers,    SPREAD, Some(0.85)),
    case("One task, pipelines of 64, current-thread",      Pipeline(64),   CurrentThread, SPREAD, None),
    case("256 tasks on one word, current-thread",          Hot,            CurrentThread, HOT,    Some(2.6)),
    case("256 tasks on one word, 2 workers",               Hot,            TwoWorkers,    HOT,    Some(3.5)),
    case("256 tasks through `Counter`, 2 workers",         Counter,        TwoWorkers,    HOT,    Some(3.0)),
    case("256 tasks, `Sequencer::strict`, 2 workers",      Strict,         TwoWorkers,    HOT,    Some(3.0)),
    case("256 tasks on a sequence, 2 workers",             Sequence,       TwoWorkers,    HOT_COUNTER, Some(0.95)),
    case("256 tasks, `Sequencer::leased`, 2 workers",      Leased,         TwoWorkers,    HOT,    Some(6.0)),
    case("64 tasks in `fetch_update`, current-thread",     FetchUpdate,    CurrentThread, HOT,    Some(1.0)),
    case("64 tasks in `fetch_update`, 2 workers",          FetchUpdate,    TwoWorkers,    HOT,    Some(1.0)),
    case("64 tasks in `fetch_max`, current-thread",        FetchMax,       CurrentThread, HOT,    Some(1.0)),
    case("64 tasks in `fetch_max`, 2 workers",             FetchMax,       TwoWorkers,    HOT,    Some(1.0)),
    case("256 tasks with 1 us of work, 2 workers",         HotWithWork,    TwoWorkers,    ONE_THREAD, Some(1.7)),
    case("Tokio alone: 256 tasks that only yield, current-thread", TokioAlone, CurrentThread, HOT, None),
];
