//! A handle's part in waiting on a counter or a table: look, ask for a notice, and look again.
//!
//! A notice only ends a wait. What the caller gets comes from the look, so it never goes back in time.

use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{BoxFuture, Either, Shared, select};
use futures::stream::{self, BoxStream};
use futures::{FutureExt, Stream, StreamExt, TryStreamExt};
use tokio::sync::watch;

use super::binding::{Binding, Urgency};
use super::handle::Handle;
use super::{Counter, Kind};
use crate::base::error::{Error, Result};

/// The pause between two looks, if the owner sends no notices.
const POLLING_PAUSE: Duration = Duration::from_millis(10);

impl Counter {
    /// Waits until the value meets `condition`, and gives that value.
    ///
    /// It sees the present value and then the latest after each change, as [`watch`](Self::watch)
    /// does. So prefer a condition that stays true, such as `>=`, to one that a value may pass by.
    ///
    /// ```
    #[doc = doc_directory!()]
    /// let orders = client.open_counter("orders").await?;
    /// let (seen, _) = tokio::try_join!(orders.wait_for(|n| n >= 3), orders.fetch_add(5))?;
    /// assert_eq!(seen, 5);
    /// # Ok(()) }
    /// ```
    ///
    /// # Cancel safety
    ///
    /// Dropping the future changes nothing.
    pub async fn wait_for(&self, mut condition: impl FnMut(u64) -> bool) -> Result<u64> {
        let mut values = self.watch();
        loop {
            let value = values.try_next().await?;
            let value = value.expect("it ends only after an error");
            if condition(value) {
                return Ok(value);
            }
        }
    }

    /// The present value, and then the latest after each change, whoever has made that.
    ///
    /// It may skip values, and never gives the same one twice in a row. The owner tells it of a
    /// change, so it sends nothing while it waits. It polls every 10 ms instead if the owner runs
    /// version 0.1.0, or if this is the word of a [`Region`](super::Region).
    ///
    /// It goes on across [reconnects](super::ClientBuilder::reconnect). An error ends it, unless the
    /// client reconnects and the error [can pass](Error::is_retryable), as when no owner has been found
    /// in time. Dropping the future of `next` loses nothing.
    pub fn watch(&self) -> impl Stream<Item = Result<u64>> + Send + Unpin + use<> {
        let counter = self.clone();
        follow(self.handle(), move |_, seen| {
            let counter = counter.clone();
            async move {
                let number = counter.load().await?;
                Ok(Look {
                    number,
                    news: Vec::from_iter((seen != Some(number)).then_some(number)),
                    has_more: false,
                })
            }
        })
    }
}

/// What one look at an object has found.
pub(super) struct Look<T> {
    /// The owner sends a notice once the object's number is another.
    pub(super) number: u64,
    pub(super) news: Vec<T>,
    /// Whether to look again without waiting.
    pub(super) has_more: bool,
}

/// The news of one look after another. `look` is given the number of the one before, and must change
/// nothing, since it is repeated if the connection ends under it.
pub(super) fn follow<T, F>(
    handle: &Arc<Handle>,
    look: impl Fn(Arc<Binding>, Option<u64>) -> F + Send + Sync + 'static,
) -> BoxStream<'static, Result<T>>
where
    T: Send + 'static,
    F: Future<Output = Result<Look<T>>> + Send,
{
    let follower = Follower {
        handle: Arc::clone(handle),
        seen: None,
        is_behind: true,
        subscription: None,
    };
    let looks = stream::unfold(Some((follower, look)), |state| async {
        let (mut follower, look) = state?;
        let (items, goes_on) = match follower.next(&look).await {
            Ok(news) => (news.into_iter().map(Ok).collect(), true),
            Err(error) => {
                let goes_on = follower.can_pass(&error);
                (vec![Err(follower.handle.fail(error).await)], goes_on)
            }
        };
        Some((stream::iter(items), goes_on.then_some((follower, look))))
    });
    looks.flatten().fuse().boxed()
}

struct Follower {
    handle: Arc<Handle>,
    /// The number of the latest look.
    seen: Option<u64>,
    /// Whether the next look is due without a notice.
    is_behind: bool,
    subscription: Option<Subscription>,
}

impl Follower {
    async fn next<T, F>(&mut self, look: impl Fn(Arc<Binding>, Option<u64>) -> F) -> Result<Vec<T>>
    where
        F: Future<Output = Result<Look<T>>>,
    {
        if let (Some(seen), false) = (self.seen, self.is_behind) {
            self.wait_for_change(seen).await?;
        }
        self.is_behind = true;
        loop {
            let binding = self.handle.connected_binding().await?;
            match look(Arc::clone(&binding), self.seen).await {
                Ok(found) => {
                    (self.seen, self.is_behind) = (Some(found.number), found.has_more);
                    return Ok(found.news);
                }
                Err(error) if binding.is_cut_off() && self.can_pass(&error) => {}
                Err(error) => return Err(error),
            }
        }
    }

    fn can_pass(&self, error: &Error) -> bool {
        error.is_retryable() && self.handle.reconnects()
    }

    /// Waits until the number may be another than `seen`, or the binding is of no more use.
    async fn wait_for_change(&mut self, seen: u64) -> Result<()> {
        let binding = self.handle.bound()?;
        if self.handle.kind != Kind::Region {
            self.subscription
                .take_if(|it| !Arc::ptr_eq(&it.0, &binding));
            let subscription =
                (self.subscription).get_or_insert_with(|| Subscription::new(&binding));
            let notified = pin!(subscription.ask(seen).notified());
            let Either::Left((false, _)) = select(notified, pin!(binding.interrupted())).await
            else {
                return Ok(());
            };
        }
        let pause = self.handle.runtime.timeout(POLLING_PAUSE, pending::<()>());
        pause.await.map(drop)
    }
}

/// The owner keeps one Watch for each connection and object, so their followers share it.
#[derive(Default)]
pub(super) struct SharedWatch {
    subscriptions: usize,
    latest: Option<Asked>,
}

/// A Watch that has been made.
#[derive(Clone)]
struct Asked {
    /// The numbers that its followers have seen. Two make sure of a notice, and none withdraw it.
    seen: Vec<u64>,
    /// From before it was made.
    notices: watch::Receiver<u64>,
    /// Whether the owner has agreed. The request is not sent if this is dropped first.
    answer: Option<Shared<BoxFuture<'static, bool>>>,
}

impl Asked {
    fn new(binding: &Binding, seen: Vec<u64>) -> Self {
        let notices = binding.notices.changed.subscribe();
        let answer = binding.watch(&seen, Urgency::InTurn).map(FutureExt::shared);
        Self {
            seen,
            notices,
            answer,
        }
    }

    /// Waits for the notice, or says that none will come.
    async fn notified(mut self) -> bool {
        let Some(answer) = self.answer else {
            return false;
        };
        answer.await && self.notices.changed().await.is_ok()
    }
}

/// One follower's share in a [`SharedWatch`]. The last to be dropped withdraws the Watch.
struct Subscription(Arc<Binding>);

impl Subscription {
    fn new(binding: &Arc<Binding>) -> Self {
        binding.notices.shared_watch.lock().subscriptions += 1;
        Self(Arc::clone(binding))
    }

    /// A Watch that earns a notice once the number is not `seen`, and still serves those who wait.
    fn ask(&self, seen: u64) -> Asked {
        let mut shared = self.0.notices.shared_watch.lock();
        let is_unanswered = |asked: &&Asked| matches!(asked.notices.has_changed(), Ok(false));
        let others = match shared.latest.as_ref().filter(is_unanswered) {
            Some(asked) if asked.seen.contains(&seen) || asked.seen.len() > 1 => {
                return asked.clone();
            }
            Some(asked) => &asked.seen[..],
            None => &[],
        };
        let asked = Asked::new(&self.0, [others, &[seen]].concat());
        shared.latest.insert(asked).clone()
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let mut shared = self.0.notices.shared_watch.lock();
        shared.subscriptions -= 1;
        if shared.subscriptions == 0 {
            shared.latest = Some(Asked::new(&self.0, Vec::new()));
        }
    }
}
