//! The result of work that a device does elsewhere.

use std::pin::Pin;
use std::task::{Context, Poll};

use futures::channel::oneshot;

use crate::{Error, ErrorKind, Result};

/// Work that has started. Dropping this drops the result and does not stop the work.
#[derive(Debug)]
pub struct Pending<T>(oneshot::Receiver<Result<T>>);

/// The device's end of a [`Pending`].
#[derive(Debug)]
pub struct Resolver<T>(oneshot::Sender<Result<T>>);

impl<T> Pending<T> {
    /// Work whose result the [`Resolver`] will give.
    pub fn channel() -> (Resolver<T>, Self) {
        let (sender, receiver) = oneshot::channel();
        (Resolver(sender), Self(receiver))
    }

    /// Work that is already done.
    pub fn ready(result: Result<T>) -> Self {
        let (resolver, pending) = Self::channel();
        resolver.resolve(result);
        pending
    }
}

impl<T> Resolver<T> {
    /// Gives the result, which is dropped here if nobody waits for it any more.
    pub fn resolve(self, result: Result<T>) {
        drop(self.0.send(result));
    }
}

impl<T> Future for Pending<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T>> {
        Pin::new(&mut self.0).poll(cx).map(|sent| {
            sent.unwrap_or_else(|oneshot::Canceled| {
                Err(Error::new(
                    ErrorKind::DeviceRemoved,
                    "the device stopped before it answered",
                ))
            })
        })
    }
}
