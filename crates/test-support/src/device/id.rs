//! Ids of the connection manager.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_rdma_device::{CmEvent, CmId, EventSink, Greeting, Provider};

use crate::PATIENCE;

/// An id and its events.
#[derive(Debug)]
pub struct Id {
    pub cm: Arc<dyn CmId>,
    pub events: mpsc::UnboundedReceiver<CmEvent>,
}

impl Id {
    pub async fn new(provider: &dyn Provider) -> Self {
        let (sink, events) = Self::channel();
        let cm = provider.create_id(sink).await.unwrap();
        Self { cm, events }
    }

    fn channel() -> (EventSink, mpsc::UnboundedReceiver<CmEvent>) {
        let (sender, events) = mpsc::unbounded_channel();
        (Arc::new(move |event| drop(sender.send(event))), events)
    }

    pub async fn event(&mut self) -> CmEvent {
        self.event_within(PATIENCE).await.expect("no event came")
    }

    pub async fn event_within(&mut self, time: Duration) -> Option<CmEvent> {
        timeout(time, self.events.recv()).await.ok().flatten()
    }

    /// Takes the next event, which must print as `expected` does.
    pub async fn expect(&mut self, expected: CmEvent) {
        assert_eq!(format!("{:?}", self.event().await), format!("{expected:?}"));
    }

    pub async fn request(&mut self) -> (Id, Greeting) {
        match self.event().await {
            CmEvent::ConnectRequest { id: cm, greeting } => {
                let (sink, events) = Self::channel();
                cm.set_sink(sink);
                (Id { cm, events }, greeting)
            }
            other => panic!("{other:?} is not a request"),
        }
    }

    pub async fn established(&mut self) -> Greeting {
        match self.event().await {
            CmEvent::Established { greeting } => greeting,
            other => panic!("{other:?} is not ESTABLISHED"),
        }
    }

    pub async fn rejected(&mut self) -> (i32, Vec<u8>) {
        match self.event().await {
            CmEvent::Rejected {
                status,
                private_data,
            } => (status, private_data),
            other => panic!("{other:?} is not REJECTED"),
        }
    }

    pub async fn disconnected(&mut self) {
        self.expect(CmEvent::Disconnected { status: 0 }).await;
    }
}
