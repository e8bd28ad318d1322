//! How a directory ends: by an orderly stop, or because another owner has taken over.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::future::{BoxFuture, Shared, ready};
use futures::{FutureExt, StreamExt, stream};
use tokio::time::timeout;

use super::{Directory, Kind};
use crate::base::error::{Error, ErrorKind, Result};

/// A store may make writes that overlap durable together.
const SAVES_AT_ONCE: usize = 64;

/// The task of an orderly stop, for all who await it.
pub(super) type Stopping = Shared<BoxFuture<'static, Result<BTreeMap<String, u64>>>>;

#[derive(Clone)]
pub(super) enum Phase {
    Serving,
    /// Clients are told to finish and leave.
    Draining,
    /// Those that are left are cut off, and the values are saved.
    Saving,
    Stopped,
    Deposed(Error),
}

impl Phase {
    /// Fails unless the directory serves.
    pub(super) fn check(&self) -> Result<()> {
        match self {
            Self::Serving => Ok(()),
            Self::Deposed(cause) => Err(cause.clone()),
            Self::Draining | Self::Saving | Self::Stopped => Err(stopped()),
        }
    }

    pub(super) fn is_serving(&self) -> bool {
        matches!(self, Self::Serving)
    }

    pub(super) fn is_cut_off(&self) -> bool {
        !matches!(self, Self::Serving | Self::Draining)
    }

    /// Says whether it has changed. A stop that has begun finds out from its own writes.
    pub(super) fn depose(&mut self, cause: &Error) -> bool {
        self.is_serving() && {
            *self = Self::Deposed(cause.clone());
            true
        }
    }
}

pub(super) fn stopped() -> Error {
    Error::new(ErrorKind::Closed, "the directory has been stopped")
}

impl Directory {
    /// Stops in order, and gives the final value of each counter and sequence.
    ///
    /// It takes no more clients, and tells those that it has. Each lets its pending operations finish
    /// and disconnects, so that none has an unknown outcome. Those that have not left after `grace`
    /// are cut off, as are clients of version 0.1.0. The owner's own handles end too.
    ///
    /// With a store, it then saves the counters and gives up the lead. Unless a lock is in use, the
    /// next life serves at once. Each counter that cannot be saved is logged with its value. A
    /// sequence goes on from its stored mark, and not from the value that this gives.
    ///
    /// Keep the future of [`serve`](Self::serve) until this has returned: dropping that cuts its
    /// clients off at once. All calls share one stop, and give the same result.
    ///
    /// ```
    #[doc = doc_directory!()]
    /// client.open_counter("orders").await?.fetch_add(3).await?;
    /// let values = directory.stop(std::time::Duration::from_secs(2)).await?;
    /// assert_eq!(values["orders"], 3);
    /// # Ok(()) }
    /// ```
    ///
    /// # Cancel safety
    ///
    /// Once the future has been polled, the stop goes on without it.
    pub async fn stop(&self, grace: Duration) -> Result<BTreeMap<String, u64>> {
        let runtime = self.0.words.runtime()?;
        let start = || {
            let task = runtime.spawn(self.clone().run_stop(grace));
            task.map(|joined| joined?).boxed().shared()
        };
        let stopping = self.0.stopping.lock().get_or_insert_with(start).clone();
        stopping.await
    }

    async fn run_stop(self, grace: Duration) -> Result<BTreeMap<String, u64>> {
        let (phase, sessions) = (&self.0.phase, &self.0.sessions);
        let mut serving = Ok(());
        phase.send_modify(|phase| {
            serving = phase.check();
            if serving.is_ok() {
                *phase = Phase::Draining;
            }
        });
        serving.map_err(|error| error.context("cannot stop in order"))?;
        tracing::info!(clients = sessions.receiver_count(), "stopping");
        if timeout(grace, sessions.closed()).await.is_err() {
            let clients = sessions.receiver_count();
            tracing::warn!(
                clients,
                ?grace,
                "cutting off the clients that have not left"
            );
        }
        phase.send_replace(Phase::Saving);
        sessions.closed().await;
        let mut saved = self.save().await;
        if let Some(life) = &self.0.life {
            let objects = self.0.table.lock().all();
            let may_hold = saved.is_err() || objects.values().any(|it| it.is_in_use());
            let ended = life.end(may_hold).await;
            saved = saved.and_then(|values| ended.map(|()| values));
        }
        phase.send_replace(Phase::Stopped);
        saved.map_err(|error| error.context("cannot stop in order"))
    }

    /// Puts the words out of everybody's reach, and saves as many counters as it can.
    async fn save(&self) -> Result<BTreeMap<String, u64>> {
        // A publication that is under way ends first.
        if let Some(life) = &self.0.life {
            drop(life.publications.lock().await);
        }
        self.0.words.close(stopped()).await;
        self.0.words.revoke().await?;
        let objects = self.0.table.lock().all();
        let (mut values, mut saves) = (BTreeMap::new(), Vec::new());
        for (name, object) in objects {
            let contents = &object.contents;
            let (Kind::Counter | Kind::Sequence, Some(word)) =
                (contents.kind, object.words().next())
            else {
                continue;
            };
            let value = word.peek()?;
            if let (Kind::Counter, Some(claim)) = (contents.kind, contents.claim.clone()) {
                let tried = format!("the counter {name:?} is not saved at its value of {value}");
                saves.push(async move {
                    let saved = claim.save(value).await.map_err(|it| it.context(tried));
                    saved.inspect_err(|error| tracing::warn!("{error}"))
                });
            }
            values.insert(name, value);
        }
        let saves = stream::iter(saves).buffer_unordered(SAVES_AT_ONCE);
        let saved = saves.fold(Ok(()), |all, one| ready(all.and(one))).await;
        saved.map(|()| values)
    }

    /// Waits until the phase is as `is_reached` wants it.
    pub(super) async fn reaches(&self, is_reached: impl FnMut(&Phase) -> bool) -> Phase {
        let mut phase = self.0.phase.subscribe();
        let reached = phase.wait_for(is_reached).await;
        reached.expect("`self` has the sender").clone()
    }

    /// Waits until an [orderly stop](Self::stop) is over. It fails as
    /// [`LeaseLost`](ErrorKind::LeaseLost) once the store says that this owner no longer leads. Either
    /// way the directory serves nobody any more.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future changes nothing.
    pub async fn ended(&self) -> Result<()> {
        let has_ended = |phase: &Phase| matches!(phase, Phase::Stopped | Phase::Deposed(_));
        match self.reaches(has_ended).await {
            Phase::Deposed(cause) => Err(cause),
            _ => Ok(()),
        }
    }
}
