//! Where the events of one id go, or wait until it has a sink.

use std::collections::VecDeque;
use std::sync::Mutex;

use tokio_rdma_device::{CmEvent, EventSink};

use crate::linux::util::{catch_panic, lock};

/// Only the control thread delivers, which keeps the events in order.
#[derive(Default)]
pub(super) struct Mailbox(Mutex<State>);

#[derive(Default)]
struct State {
    sink: Option<EventSink>,
    waiting: VecDeque<CmEvent>,
}

impl Mailbox {
    /// Says whether events are waiting, and so need a [`flush`](Self::flush).
    pub fn set_sink(&self, sink: EventSink) -> bool {
        let mut state = lock(&self.0);
        let old = state.sink.replace(sink);
        let waiting = !state.waiting.is_empty();
        drop(state);
        drop(old);
        waiting
    }

    pub fn deliver(&self, event: CmEvent) {
        let mut state = lock(&self.0);
        match state.sink.clone() {
            Some(sink) if state.waiting.is_empty() => {
                drop(state);
                catch_panic(move || sink(event));
            }
            // Setting a sink queues a job that flushes these.
            _ => state.waiting.push_back(event),
        }
    }

    pub fn flush(&self) {
        while let Some((sink, event)) = self.next() {
            catch_panic(move || sink(event));
        }
    }

    fn next(&self) -> Option<(EventSink, CmEvent)> {
        let mut state = lock(&self.0);
        Some((state.sink.clone()?, state.waiting.pop_front()?))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, mpsc};

    use super::*;

    fn event(code: u32) -> CmEvent {
        CmEvent::Other { code, status: 0 }
    }

    fn recorder() -> (EventSink, mpsc::Receiver<u32>) {
        let (sender, codes) = mpsc::channel();
        let sink = move |event| match event {
            CmEvent::Other {
                code: code @ 1.., ..
            } => sender.send(code).unwrap(),
            _ => panic!("a faulty sink"),
        };
        (Arc::new(sink), codes)
    }

    #[test]
    fn early_events_keep_their_order_and_outlast_a_panic() {
        let (mailbox, (sink, codes)) = (Mailbox::default(), recorder());
        mailbox.deliver(event(1));
        mailbox.deliver(event(0));
        assert!(mailbox.set_sink(sink));
        mailbox.deliver(event(2));
        mailbox.flush();
        mailbox.deliver(event(0));
        mailbox.deliver(event(3));
        assert_eq!(codes.try_iter().collect::<Vec<_>>(), [1, 2, 3]);
    }

    #[test]
    fn a_sink_can_replace_itself() {
        let (mailbox, (second, codes)) = (Arc::new(Mailbox::default()), recorder());
        let inner = Arc::clone(&mailbox);
        let first = move |_| assert!(!inner.set_sink(Arc::clone(&second)));
        assert!(!mailbox.set_sink(Arc::new(first)));
        mailbox.deliver(event(1));
        mailbox.deliver(event(2));
        assert_eq!(codes.try_iter().collect::<Vec<_>>(), [2]);
    }
}
