//! The event channel, as a stream.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use futures::channel::mpsc::{self, UnboundedReceiver, UnboundedSender};
use futures::{Stream, StreamExt};

use super::router::EventRouter;
use super::{Event, Id};
use crate::api::endpoint::Endpoint;
use crate::base::error::{Error, Result};

/// The events of the ids that it has made, and of the requests that they receive.
///
/// The stream never ends, and waiting on it is cancel-safe. Events are read from the device and
/// acknowledged whether or not it is polled. It holds no descriptor, so channels are cheap.
/// Dropping it rejects the requests that it holds, and later ones.
pub struct EventChannel {
    endpoint: Endpoint,
    sender: UnboundedSender<Event>,
    /// An id has a handful of events in its life, and the endpoint limits pending requests.
    receiver: UnboundedReceiver<Event>,
}

impl EventChannel {
    /// A channel whose ids use the devices, domain and limits of `endpoint`.
    pub fn new(endpoint: &Endpoint) -> Self {
        let (sender, receiver) = mpsc::unbounded();
        Self {
            endpoint: endpoint.clone(),
            sender,
            receiver,
        }
    }

    /// A new id that reports to this channel.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future destroys the id.
    pub async fn create_id(&self) -> Result<Id> {
        self.new_id().await
    }

    /// Like [`create_id`](Self::create_id), without borrowing the channel.
    pub(in crate::api) fn new_id(&self) -> impl Future<Output = Result<Id>> + use<> {
        let router = EventRouter::new(self.endpoint.clone(), Some(self.sender.clone()));
        let creating = self.endpoint.0.devices.provider.create_id(router.sink());
        async {
            Ok(Id::new(
                creating.await.map_err(Error::from_device)?,
                router,
                None,
            ))
        }
    }
}

impl fmt::Debug for EventChannel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EventChannel").finish_non_exhaustive()
    }
}

impl Stream for EventChannel {
    type Item = Event;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Event>> {
        self.receiver.poll_next_unpin(cx)
    }
}
