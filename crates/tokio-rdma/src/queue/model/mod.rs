//! The real queue, shard and driver under loom, which tries their interleavings and reports a lost
//! wake-up as a deadlock. `cargo xtask loom` runs these.

mod card;
mod siblings;

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, join};
use loom::future::block_on;
use loom::thread::{self, JoinHandle};
use tokio_rdma_device::{Engine, Memory, Opcode, QueueSizes, Remote};

use self::card::{Card, Pair};
use super::cq::shard::Executor;
use super::self_poll::Thread;
use super::*;
use crate::base::error::{ErrorKind, explain};
use crate::memory::Buffer;

loom::thread_local!(pub(super) static THREAD: Thread = Thread::new());

/// A clock by which any wait is long, so that a caller yields, polls once, and gives up.
#[derive(Clone, Copy, Debug)]
pub(super) struct Uptime;

impl Uptime {
    pub(super) fn now() -> Self {
        Self
    }
}

impl std::ops::Sub for Uptime {
    type Output = Duration;

    fn sub(self, _: Self) -> Duration {
        Duration::MAX
    }
}

/// Gives the calling thread of the model its lane.
fn work_as(worker: usize) {
    THREAD.with(|thread| thread.number.set(Some(worker)));
}

/// Bugs that need more preemptions than this are rare, and each one more takes ten times as long.
const PREEMPTIONS: usize = 2;

struct Rig {
    card: Arc<Card>,
    queue: Arc<Queue>,
    reservation: CqReservation,
    /// A thread for each task that the shard has spawned.
    tasks: Arc<std::sync::Mutex<Vec<JoinHandle<()>>>>,
    unspawned: Arc<std::sync::Mutex<Vec<BoxFuture<'static, ()>>>>,
}

/// Which paths a model takes.
#[derive(Clone, Copy)]
struct Setup {
    engine: Engine,
    /// Whether workers have lanes and drivers of their own.
    is_parallel: bool,
    lanes: usize,
    /// The tasks after this many get no thread, of which loom has few.
    running_tasks: usize,
}

const PLAIN: Setup = Setup {
    engine: Engine::Simulated,
    is_parallel: false,
    lanes: 2,
    running_tasks: usize::MAX,
};
const LANES: Setup = Setup {
    is_parallel: true,
    ..PLAIN
};
const CALLERS_HELP: Setup = Setup {
    engine: Engine::Hardware,
    ..PLAIN
};

impl Rig {
    fn new(card: Card, depth: u32) -> Self {
        Self::with(PLAIN, card, depth)
    }

    fn with(setup: Setup, card: Card, depth: u32) -> Self {
        let tasks = Arc::new(std::sync::Mutex::new(Vec::new()));
        let unspawned = Arc::new(std::sync::Mutex::new(Vec::new()));
        let (threads, others) = (Arc::clone(&tasks), Arc::clone(&unspawned));
        let run = move |task: BoxFuture<'static, ()>| {
            if threads.lock().unwrap().len() >= setup.running_tasks {
                return others.lock().unwrap().push(task);
            }
            let thread = spawn(|| block_on(task));
            threads.lock().unwrap().push(thread);
        };
        let executor = Executor {
            spawn: Box::new(run),
            metrics: None,
            is_parallel: setup.is_parallel,
            lanes: setup.lanes,
            is_crowded: false,
        };
        let card = Arc::new(card);
        let shard = Shard::new(card.clone(), 8, Polling::Adaptive, setup.engine, executor);
        let reservation = shard.reserve(depth + 1).unwrap();
        let sizes = QueueSizes {
            send: depth,
            receive: 1,
            segments: 1,
            inline: 0,
        };
        let piece = PieceLimits {
            bytes: 64,
            segments: 1,
            read_segments: 1,
        };
        let queue = reservation.attach(QueueParts {
            pair: Box::new(Pair(Arc::clone(&card), sizes)),
            shared: None,
            limits: SendLimits {
                depth,
                piece,
                inline: 0,
                combine: true,
                completes_in_order: true,
                checks_reads: false,
                pipeline_bytes: usize::MAX,
            },
            cells: Cells {
                memory: Arc::new(Memory::zeroed(Cells::size(depth)).unwrap()),
                lkey: 0,
            },
            receive_depth: 1,
            supply: None,
        });
        queue.limit_fetches(u32::MAX);
        shard.start();
        Self {
            card,
            queue,
            reservation,
            tasks,
            unspawned,
        }
    }

    fn on_card<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Card) -> T + Send + 'static,
    ) -> JoinHandle<T> {
        let card = Arc::clone(&self.card);
        spawn(move || work(&card))
    }

    fn on_queue<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Arc<Queue>) -> T + Send + 'static,
    ) -> JoinHandle<T> {
        let queue = Arc::clone(&self.queue);
        spawn(move || work(&queue))
    }

    /// Tears the connection down, and checks that its tasks then end.
    fn end(self) {
        self.queue.stop(explain::closed());
        self.queue.tear_down(|destroyed| assert!(destroyed));
        drop(self.reservation);
        self.unspawned.lock().unwrap().clear();
        let threads = std::mem::take(&mut *self.tasks.lock().unwrap());
        threads
            .into_iter()
            .for_each(|thread| thread.join().unwrap());
    }

    /// Ends a model that is not about teardown, without trying that in every order.
    fn dismiss(self) {
        loom::skip_branch();
        self.end();
    }
}

/// Loom's own stacks are too small for a poll's batch of completions.
fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    thread::Builder::new()
        .stack_size(1 << 14)
        .spawn(work)
        .unwrap()
}

fn check(model: fn()) {
    check_with(PREEMPTIONS, model);
}

/// For the models with more threads or locks, which would take minutes with two preemptions.
fn check_with(preemptions: usize, model: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(preemptions);
    builder.check(move || spawn(model).join().unwrap());
}

/// For the models that have too many runs even with one preemption. It tries all runs that have
/// none, and the first few thousand that have one, or as many as `LOOM_MAX_PERMUTATIONS` says.
fn check_in_part(model: fn()) {
    check_with(0, model);
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(1);
    builder.max_permutations.get_or_insert(3000);
    builder.checkpoint_interval = 1000;
    builder.check(move || spawn(model).join().unwrap());
}

async fn add(queue: &Queue, addend: u64) -> Result<u64, Outcome> {
    let opcode = Opcode::FetchAdd {
        remote: Remote::default(),
        addend,
    };
    let mut atomic = Atomic::new(queue);
    poll_fn(|cx| atomic.poll(opcode, cx)).await
}

#[test]
fn no_completion_is_missed_between_polling_arming_and_sleeping() {
    check(|| {
        let rig = Rig::new(Card::default(), 1);
        let card = rig.on_card(Card::work);
        assert_eq!(block_on(add(&rig.queue, 1)), Ok(0));
        rig.dismiss();
        card.join().unwrap();
    });
}

#[test]
fn adds_of_two_threads_get_through_a_full_queue_and_are_linearisable() {
    check_with(1, || {
        let rig = Rig::new(Card::prompt(), 1);
        let other = rig.on_queue(|queue| block_on(add(queue, 4)));
        let (one, two) = block_on(join(add(&rig.queue, 1), add(&rig.queue, 2)));
        let mut adds = [
            (one.unwrap(), 1),
            (two.unwrap(), 2),
            (other.join().unwrap().unwrap(), 4),
        ];
        adds.sort_unstable();
        let total = adds.iter().try_fold(0, |sum, &(prior, addend)| {
            (prior == sum).then_some(sum + addend)
        });
        assert_eq!(total, Some(7), "{adds:?}");
        rig.dismiss();
    });
}

#[test]
fn a_future_that_is_never_polled_again_holds_nobody_up() {
    check(|| {
        let rig = Rig::new(Card::prompt(), 2);
        {
            let mut neglected = pin!(add(&rig.queue, 1));
            assert!((&mut neglected).now_or_never().is_none());
            assert_eq!(block_on(add(&rig.queue, 1)), Ok(1));
            assert_eq!(block_on(add(&rig.queue, 1)), Ok(2));
        }
        rig.dismiss();
    });
}

#[test]
fn a_cancelled_add_is_applied_only_if_posted_and_gives_its_slot_back() {
    check(|| {
        let rig = Rig::new(Card::prompt(), 1);
        assert!(add(&rig.queue, 1).now_or_never().is_none());
        assert!(add(&rig.queue, 2).now_or_never().is_none());
        let prior = block_on(add(&rig.queue, 4)).unwrap();
        let word = rig.card.state().word;
        let posted = rig.card.state().posted;
        assert!(
            matches!((prior, word, posted), (1, 5, 2) | (3, 7, 3)),
            "{prior} {word} {posted}"
        );
        rig.dismiss();
    });
}

/// Memory that notes when it is freed.
struct Watched([u8; 8], Arc<AtomicBool>);

impl AsMut<[u8]> for Watched {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        self.1.store(true, Ordering::SeqCst);
    }
}

#[test]
fn the_buffer_of_a_dropped_read_lives_until_the_device_is_done_and_no_longer() {
    check(|| {
        let rig = Rig::new(Card::default(), 1);
        let freed = Arc::new(AtomicBool::new(false));
        let mut read = Operation::bare(Opcode::Read {
            remote: Remote::default(),
        });
        read.payload = Payload::One(Buffer::from_owner(Watched([0; 8], Arc::clone(&freed))));
        let mut read = Box::pin(rig.queue.execute(read));
        assert!((&mut read).now_or_never().is_none());

        let seen = Arc::clone(&freed);
        let card = rig.on_card(move |card| {
            assert!(card.state().destroyed || !seen.load(Ordering::SeqCst));
            card.step();
        });
        drop(read);
        rig.end();
        card.join().unwrap();
        assert!(freed.load(Ordering::SeqCst));
    });
}

#[test]
fn teardown_ends_every_add_with_an_outcome_that_is_true() {
    check(|| {
        let rig = Rig::new(Card::default(), 1);
        let (state, card) = (Arc::clone(&rig.card), rig.on_card(Card::step));
        let adder = rig.on_queue(|queue| block_on(add(queue, 1)));
        rig.end();
        let result = adder.join().unwrap();
        card.join().unwrap();
        let state = state.state();
        match result {
            Ok(prior) => assert_eq!((prior, state.word), (0, 1)),
            Err(Outcome::Unknown) => assert_eq!(state.posted, 1),
            Err(Outcome::NotApplied) => assert_eq!(state.posted, 0),
        }
    });
}

#[test]
fn a_reader_gets_the_message_and_then_the_cause() {
    check(|| {
        let rig = Rig::new(Card::default(), 1);
        rig.queue.post_receive(Buffer::default()).unwrap();
        let card = rig.on_card(|card| card.deliver(7));
        let recv = |queue: &Queue| {
            let mut reader = Reader::new(queue);
            block_on(poll_fn(|cx| reader.poll_message(cx)))
        };
        assert_eq!(recv(&rig.queue).unwrap().immediate(), Some(7));
        card.join().unwrap();
        let reader = rig.on_queue(move |queue| recv(queue));
        rig.end();
        assert_eq!(
            reader.join().unwrap().unwrap_err().kind(),
            ErrorKind::Closed
        );
    });
}

#[test]
fn the_supervisor_hears_when_a_closing_queue_has_drained() {
    check(|| {
        let rig = Rig::new(Card::default(), 1);
        let card = rig.on_card(Card::work);
        assert!(add(&rig.queue, 1).now_or_never().is_none());
        rig.queue.close();
        assert_eq!(
            block_on(poll_fn(|cx| rig.queue.poll_event(true, false, cx))),
            QueueEvent::Drained
        );
        assert_eq!(rig.card.state().word, 1);
        rig.dismiss();
        card.join().unwrap();
    });
}

#[test]
fn the_main_driver_hears_of_the_reply_for_which_a_workers_driver_sleeps() {
    check_with(1, || {
        let rig = Rig::with(LANES, Card::default(), 1);
        let card = rig.on_card(Card::work);
        work_as(0);
        assert_eq!(block_on(add(&rig.queue, 1)), Ok(0));
        rig.dismiss();
        card.join().unwrap();
    });
}

#[test]
fn two_lanes_take_turns_at_a_full_queue() {
    check_in_part(|| {
        let rig = Rig::with(LANES, Card::prompt(), 1);
        let from = |worker, addend| {
            let queue = &rig.queue;
            async move {
                work_as(worker);
                add(queue, addend).await.unwrap()
            }
        };
        assert_eq!(block_on(join(from(0, 1), from(1, 2))), (0, 1));
        rig.dismiss();
    });
}

#[test]
fn a_sweep_serves_the_lane_of_a_driver_that_never_runs() {
    check(|| {
        let setup = Setup {
            running_tasks: 1,
            ..LANES
        };
        let rig = Rig::with(setup, Card::prompt(), 2);
        work_as(0);
        {
            let mut both = pin!(join(add(&rig.queue, 1), add(&rig.queue, 2)));
            assert!((&mut both).now_or_never().is_none());
            for _ in 0..3 {
                Deferred::around(|deferred| rig.queue.shard().sweep(deferred));
            }
            assert_eq!(both.now_or_never(), Some((Ok(0), Ok(1))));
        }
        rig.dismiss();
    });
}

#[test]
fn a_caller_that_polls_for_itself_gets_its_result_whoever_sees_it_first() {
    check(|| {
        let rig = Rig::with(CALLERS_HELP, Card::default(), 1);
        // With a receive posted, the driver polls and arms the same completion queue.
        rig.queue.post_receive(Buffer::default()).unwrap();
        let card = rig.on_card(Card::work);
        assert_eq!(block_on(add(&rig.queue, 1)), Ok(0));
        rig.dismiss();
        card.join().unwrap();
    });
}

#[test]
fn adds_that_overlap_on_a_card_are_applied_or_refused_whenever_the_queue_closes() {
    check(|| {
        let rig = Rig::with(CALLERS_HELP, Card::prompt(), 2);
        THREAD.with(|thread| thread.streak_to_go.set(u8::MAX));
        let closing = rig.on_queue(|queue| queue.close());
        let results = block_on(join(add(&rig.queue, 1), add(&rig.queue, 2)));
        closing.join().unwrap();
        let word = rig.card.state().word;
        let refused = Err(Outcome::NotApplied);
        let possible = [
            ((Ok(0), Ok(1)), 3),
            ((Ok(0), refused), 1),
            ((refused, refused), 0),
        ];
        assert!(possible.contains(&(results, word)), "{results:?} {word}");
        rig.dismiss();
    });
}

#[test]
fn a_task_that_polls_after_its_own_post_loses_no_result_to_its_driver() {
    check_in_part(|| {
        let setup = Setup {
            engine: Engine::Hardware,
            ..LANES
        };
        let rig = Rig::with(setup, Card::prompt(), 2);
        // No driver's thread has this number, so the driver takes the task for a rival.
        work_as(usize::MAX);
        THREAD.with(|thread| thread.streak_to_go.set(u8::MAX));
        // Callers outside a task all count as the same, and so does a new lane's last one.
        let second = async {
            let mut lane = rig.queue.lane_of_thread().lock();
            (lane.chain_length, lane.chain_target) = (2, 2);
            drop(lane);
            add(&rig.queue, 2).await
        };
        assert_eq!(block_on(join(add(&rig.queue, 1), second)), (Ok(0), Ok(1)));
        rig.dismiss();
    });
}

#[test]
fn a_caller_that_is_parked_while_it_polls_for_itself_holds_up_neither_others_nor_a_close() {
    check(|| {
        let rig = Rig::with(CALLERS_HELP, Card::prompt(), 1);
        {
            let mut parked = pin!(add(&rig.queue, 1));
            assert!((&mut parked).now_or_never().is_none());
            assert_eq!(block_on(add(&rig.queue, 2)), Ok(1));
            THREAD.with(|thread| thread.streak_to_go.set(0));
            let mut parked = pin!(add(&rig.queue, 4));
            assert!((&mut parked).now_or_never().is_none());
            rig.queue.close();
            let event = block_on(poll_fn(|cx| rig.queue.poll_event(true, false, cx)));
            assert_eq!(event, QueueEvent::Drained);
        }
        rig.dismiss();
    });
}

#[test]
fn updates_of_two_threads_each_take_effect_once() {
    type Tasks = std::sync::Mutex<Vec<BoxFuture<'static, ()>>>;
    /// The thread that spawns the word's task also runs it.
    fn increase(queue: &Arc<Queue>, unspawned: &Tasks, addend: u64) -> u64 {
        let (mut update, mut tasks) = (Update::new(queue, Remote::default(), 0), Vec::new());
        let updated = block_on(poll_fn(|cx| {
            let polled = update.poll(&mut |n| Some(n + addend), cx);
            tasks.append(&mut unspawned.lock().unwrap());
            tasks.retain_mut(|task| task.poll_unpin(cx).is_pending());
            polled
        }));
        tasks.into_iter().for_each(block_on);
        updated.unwrap().unwrap()
    }
    check_in_part(|| {
        let setup = Setup {
            running_tasks: 1,
            ..PLAIN
        };
        let rig = Rig::with(setup, Card::prompt(), 2);
        let unspawned = Arc::clone(&rig.unspawned);
        let other = rig.on_queue(move |queue| increase(queue, &unspawned, 2));
        let priors = (
            increase(&rig.queue, &rig.unspawned, 1),
            other.join().unwrap(),
        );
        assert!(matches!(priors, (0, 1) | (2, 0)), "{priors:?}");
        assert_eq!(rig.card.state().word, 3);
        rig.dismiss();
    });
}
