//! A queue and its sibling.

use super::*;

/// The first, whose card is prompt, and the sibling of worker 0. Only the main drivers run.
fn family() -> (Rig, Rig) {
    let setup = Setup {
        running_tasks: 1,
        ..LANES
    };
    let first = Rig::with(setup, Card::prompt(), 2);
    let sibling = Rig::with(setup, Card::default(), 2);
    first.queue.add_sibling(0, &sibling.queue);
    work_as(0);
    (first, sibling)
}

/// It takes the shared lane, whose driver runs.
async fn load(queue: &Queue) -> Result<u64, Outcome> {
    let (remote, addend) = (Remote::default(), 0);
    let load = Operation::bare(Opcode::FetchAdd { remote, addend });
    queue.execute(load).await.result
}

#[test]
fn the_first_waits_for_an_add_that_was_dropped_on_its_sibling_and_then_goes_on() {
    check_with(1, || {
        let (first, sibling) = family();
        assert!(add(&first.queue, 1).now_or_never().is_none());
        assert_eq!(sibling.card.state().posted, 1);
        let (card, queue) = (Arc::clone(&sibling.card), Arc::clone(&sibling.queue));
        let answering = spawn(move || {
            card.step();
            queue.shard().reap_all();
        });
        assert_eq!(block_on(load(&first.queue)), Ok(0));
        assert_eq!(sibling.card.state().word, 1);
        answering.join().unwrap();
        assert!(add(&first.queue, 1).now_or_never().is_none());
        assert_eq!(sibling.card.state().posted, 2);
        sibling.dismiss();
        first.end();
    });
}

#[test]
fn a_sibling_that_fails_stops_all_others_before_its_own_operations_end() {
    check_with(1, || {
        let (first, sibling) = family();
        let idle = Setup {
            running_tasks: 0,
            ..LANES
        };
        let other = Rig::with(idle, Card::prompt(), 2);
        first.queue.add_sibling(1, &other.queue);
        {
            let mut adding = pin!(add(&first.queue, 1));
            assert!((&mut adding).now_or_never().is_none());
            let failing = sibling.on_queue(|queue| {
                queue.stop(explain::port_down());
                queue.tear_down(drop);
            });
            assert_eq!(block_on(adding), Err(Outcome::Unknown));
            assert_eq!(first.queue.cause().kind(), explain::port_down().kind());
            assert!(!other.queue.is_open());
            failing.join().unwrap();
        }
        sibling.dismiss();
        other.end();
        first.end();
    });
}

#[test]
fn a_sibling_with_fewer_lanes_takes_the_adds_of_any_worker() {
    check_with(0, || {
        let setup = Setup {
            running_tasks: 1,
            ..LANES
        };
        let first = Rig::with(setup, Card::prompt(), 2);
        let sibling = Rig::with(Setup { lanes: 1, ..setup }, Card::prompt(), 2);
        first.queue.add_sibling(1, &sibling.queue);
        work_as(1);
        assert!(add(&first.queue, 1).now_or_never().is_none());
        assert_eq!(sibling.card.state().word, 1);
        sibling.dismiss();
        first.end();
    });
}
