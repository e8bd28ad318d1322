//! What all named handles share: a tie to one object, which moves to each new connection.

use std::fmt;
use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, Either, Shared, select};
use tokio::task::coop;
use tokio::time::Instant;

use super::binding::Binding;
use super::builder::DEFAULT_TIMEOUT;
use super::object::Object;
use super::session::Session;
use super::validity::Validity;
use super::wire::malformed;
use super::{Client, Kind, Refusal, quoted, withdrawn};
use crate::base::error::explain::runtime_gone;
use crate::base::error::{Error, ErrorKind, Outcome, Result};
use crate::base::mutex::Mutex;
use crate::base::runtime::Runtime;

pub(crate) struct Handle {
    pub(crate) name: String,
    /// Where its background tasks and timers go, whoever calls.
    pub(crate) runtime: Runtime,
    pub(crate) kind: Kind,
    opener: Opener,
    binding: Mutex<Arc<Binding>>,
    /// Why it will never work again, if that was found on a new connection.
    gone: OnceLock<Error>,
    reopening: Mutex<Option<Reopening>>,
}

/// Who opened a handle, and so can open it again.
pub(super) enum Opener {
    Client(Client),
    Owner(Arc<Object>),
}

/// The task that makes the next binding, for all callers that were cut off together.
struct Reopening {
    /// The generation of the client's connection that it uses. The owner's own handles have none.
    generation: Option<u64>,
    done: Shared<BoxFuture<'static, Result<()>>>,
}

/// Tells an object from all others that one client or directory can open: by its lineage if it
/// has one, and else by its owner's incarnation and its id.
pub(crate) type ObjectKey = ([u8; 16], u64);

/// Evaluates `$call` with what `$source.bound()` gives, and once more on a new connection if it was
/// certainly not applied. It is a macro because a closure's future cannot be shown to be `Send`, and
/// because each layer of `async fn` costs every operation time.
macro_rules! attempt {
    ($source:expr, |$bound:ident| $call:expr) => {{
        let (mut bound, mut is_first) = ($source.bound(), true);
        loop {
            let $bound = match bound {
                Ok(bound) => bound,
                Err(error) => break Err($source.fail(error).await),
            };
            match $call {
                // Boxed, to keep the futures of operations small.
                Err(error) if is_first => bound = Box::pin($source.recover(&$bound, error)).await,
                Err(error) => break Err($source.count(error)),
                result => break result,
            }
            is_first = false;
        }
    }};
}
pub(crate) use attempt;

/// Gives `error` back, and may yield first, so that a loop which ignores errors cannot hold up its
/// worker.
pub(crate) async fn after_yield(error: Error) -> Error {
    coop::consume_budget().await;
    error
}

impl Handle {
    pub(super) fn new(name: &str, kind: Kind, binding: Binding, opener: Opener) -> Arc<Self> {
        Arc::new(Self {
            name: name.into(),
            runtime: binding.connection().runtime().clone(),
            kind,
            opener,
            binding: Mutex::new(Arc::new(binding)),
            gone: OnceLock::new(),
            reopening: Mutex::new(None),
        })
    }

    pub(crate) fn key(&self) -> ObjectKey {
        let binding = self.binding.lock();
        let in_this_life = (binding.owner.incarnation, binding.id);
        (binding.stored).map_or(in_this_life, |stored| (stored.lineage, 0))
    }

    /// Whether one life of the owner has published its name again, as the object of `other`.
    pub(crate) fn is_republished_as(&self, other: &Self) -> bool {
        let [own, others] = [self, other].map(|handle| {
            let binding = handle.binding.lock();
            (binding.owner.incarnation, binding.id)
        });
        own.0 == others.0 && own.1 != others.1
    }

    /// The client that opened it, unless the owner did.
    pub(crate) fn client(&self) -> Option<&Client> {
        match &self.opener {
            Opener::Client(client) => Some(client),
            Opener::Owner(_) => None,
        }
    }

    /// Whether its object has a record in the owner's store.
    pub(crate) fn is_stored(&self) -> bool {
        self.binding.lock().stored.is_some()
    }

    /// Whether it moves to the next life of its owner by itself. A lock's does not, because a ticket
    /// must never meet the words of another life. That takes a [`successor`](Self::successor).
    pub(crate) fn follows_restarts(&self) -> bool {
        self.kind != Kind::Lock && self.is_stored()
    }

    /// The end of the validity of the life that it is bound to, if its owner has a store.
    pub(crate) fn valid_until(&self) -> Option<Instant> {
        (self.binding.lock().owner.validity.as_ref()).map(Validity::until)
    }

    /// How long a call may wait for the owner.
    pub(crate) fn patience(&self) -> Duration {
        self.client().map_or(DEFAULT_TIMEOUT, Client::timeout)
    }

    /// Counts an error that is on its way to a caller.
    #[cold]
    pub(crate) fn count(&self, error: Error) -> Error {
        let binding = Arc::clone(&self.binding.lock());
        binding.connection().count(error)
    }

    /// Like [`count`](Self::count), and may yield.
    pub(crate) async fn fail(&self, error: Error) -> Error {
        after_yield(self.count(error)).await
    }

    /// The binding for an operation to keep until it is done. Its connection may have ended.
    pub(crate) fn bound(&self) -> Result<Arc<Binding>> {
        if let Some(error) = self.gone.get() {
            return Err(error.clone());
        }
        let binding = Arc::clone(&self.binding.lock());
        match binding.notices.withdrawn.initialized() {
            true => Err(withdrawn(&self.name, self.kind)),
            false => Ok(binding),
        }
    }

    /// Fails if the object is known to be gone.
    pub(crate) fn check(&self) -> Result<()> {
        self.check_owner(&*self.bound()?)
    }

    /// Fails if the owner that `binding` reaches is known to have restarted.
    #[inline]
    pub(super) fn check_owner(&self, binding: &Binding) -> Result<()> {
        match binding.owner.has_restarted() {
            true => Err(self.restarted()),
            false => Ok(()),
        }
    }

    /// Waits up to `patience` until the owner vouches for the values before `end`, which `binding`
    /// has given. An owner without a store does so at once.
    pub(crate) async fn vouch(
        &self,
        binding: &Binding,
        end: u64,
        patience: Duration,
    ) -> Result<()> {
        let (vouched, interrupted) = (pin!(binding.vouched(end)), pin!(binding.interrupted()));
        let error = match (self.runtime.timeout(patience, select(vouched, interrupted))).await? {
            Some(Either::Left((Ok(()), _))) => return Ok(()),
            Some(Either::Left((Err(error), _))) => error.context("it has reached its stored limit"),
            Some(Either::Right(_)) if binding.notices.withdrawn.initialized() => {
                return Err(withdrawn(&self.name, self.kind));
            }
            Some(Either::Right(_)) => binding.connection().closed().await,
            None => {
                let message = format!(
                    "the owner has not vouched for it in {:?}: its program is stalled, or cannot \
                     reach its store",
                    self.patience()
                );
                Error::new(ErrorKind::TimedOut, message)
            }
        };
        Err(error.context(format_args!("cannot use the {} {:?}", self.kind, self.name)))
    }

    /// Has the owner answer `call` about the object, on the connection of `binding`.
    pub(super) async fn call(&self, binding: &Binding, call: Vec<u8>) -> Result<Vec<u8>> {
        let session = self.client().map(Client::session);
        let Some(session) = session.filter(|it| it.connection.is(binding.connection())) else {
            return Err(binding.connection().closed().await);
        };
        let answer = session.call(binding.id, call).await?;
        answer.map_err(|refusal| match refusal {
            Refusal::Failed(why) => {
                let message = format!("the owner says {}", quoted(&why, 255));
                Error::new(ErrorKind::Rejected, message)
            }
            other => other.into_error(&self.name, self.kind),
        })
    }

    /// Whether a new connection follows when the present one ends.
    pub(crate) fn reconnects(&self) -> bool {
        self.client().is_none_or(Client::reconnects)
    }

    /// The binding on which to try again what failed on `failed`, if that is safe and of any use.
    pub(super) async fn recover(
        self: &Arc<Self>,
        failed: &Binding,
        error: Error,
    ) -> Result<Arc<Binding>> {
        if error.outcome() == Outcome::NotApplied && failed.is_cut_off() && self.reconnects() {
            self.connected_binding().await
        } else {
            Err(error)
        }
    }

    /// Like [`bound`](Self::bound), but first replaces a binding whose connection has ended.
    pub(crate) async fn connected_binding(self: &Arc<Self>) -> Result<Arc<Binding>> {
        let old = self.bound()?;
        if !old.is_cut_off() {
            return Ok(old);
        }
        let reopened = match &self.opener {
            Opener::Client(client) => client.with_session(|session| self.reopen_on(session)).await,
            Opener::Owner(object) => {
                let binding = Binding::through_loopback(Arc::clone(object));
                self.rebind(None, binding).await
            }
        };
        if let Err(error) = &reopened
            && let ErrorKind::OwnerRestarted | ErrorKind::Withdrawn = error.kind()
        {
            self.gone.get_or_init(|| error.clone());
            old.mark_replaced();
        }
        reopened?;
        self.bound()
    }

    async fn reopen_on(self: &Arc<Self>, session: Arc<Session>) -> Result<()> {
        let (handle, old, generation) = (Arc::clone(self), self.bound()?, session.generation);
        if !self.follows_restarts() {
            self.check_owner(&old)?;
        }
        let binding = async move { handle.open_after(&old, &session).await };
        self.rebind(Some(generation), binding).await
    }

    /// A handle to the same stored object in the owner's present life.
    pub(crate) async fn successor(&self) -> Result<Arc<Self>> {
        let old = &Arc::clone(&self.binding.lock());
        let client = self.client().ok_or_else(|| self.restarted())?;
        let opening = |session: Arc<Session>| async move { self.open_after(old, &session).await };
        let (binding, opener) = (client.with_session(opening).await?, client.clone());
        Ok(Self::new(
            &self.name,
            self.kind,
            binding,
            Opener::Client(opener),
        ))
    }

    /// Opens on `session` what `old` stood for, which in another life only a stored object can be.
    async fn open_after(&self, old: &Binding, session: &Session) -> Result<Binding> {
        if session.owner.incarnation == old.owner.incarnation {
            return session.open(&self.name, self.kind, Some(old.id)).await;
        }
        let lineage = old.stored.ok_or_else(|| self.restarted())?.lineage;
        let new = session.open(&self.name, self.kind, None).await?;
        let stored = new.stored.filter(|stored| stored.lineage == lineage);
        let start = stored.ok_or_else(|| self.restarted())?.start;
        let limit = old.notices.limit.reserved().limit;
        if start < limit {
            let message = format!(
                "the {} {:?} starts at {start} in the owner's new life, and had reached {limit}: its \
                 store has gone back, so publish it from a higher value",
                self.kind, self.name
            );
            return Err(Error::new(ErrorKind::InvalidData, message));
        }
        Ok(new)
    }

    /// Replaces the binding with what `new` gives. That runs in a task, so a caller that stops
    /// polling holds up no other.
    async fn rebind(
        self: &Arc<Self>,
        generation: Option<u64>,
        new: impl Future<Output = Result<Binding>> + Send + 'static,
    ) -> Result<()> {
        let done = {
            let mut reopening = self.reopening.lock();
            let is_under_way =
                |known: &&Reopening| known.generation == generation && known.done.peek().is_none();
            if !self.bound()?.is_cut_off() {
                return Ok(());
            } else if let Some(known) = reopening.as_ref().filter(is_under_way) {
                known.done.clone()
            } else {
                let (sender, done) = futures::channel::oneshot::channel();
                let done = done.map(|done| done.unwrap_or_else(|_| Err(runtime_gone())));
                let done = done.boxed().shared();
                let (handle, finished) = (Arc::clone(self), done.clone());
                self.runtime.spawn(async move {
                    let _ = sender.send(new.await.and_then(|new| handle.install(new)));
                    // This marks it as finished even if no caller is left to poll it.
                    let _ = finished.await;
                });
                reopening
                    .insert(Reopening { generation, done })
                    .done
                    .clone()
            }
        };
        done.await
    }

    fn install(&self, new: Binding) -> Result<()> {
        let mut binding = self.binding.lock();
        if !new.shape().eq(binding.shape()) {
            return Err(malformed("it changes an object's size or rights"));
        }
        if binding.is_cut_off() {
            std::mem::replace(&mut *binding, Arc::new(new)).mark_replaced();
        }
        Ok(())
    }

    #[cold]
    fn restarted(&self) -> Error {
        let message = format!(
            "the owner has restarted, and the {} {:?} went with its memory: open the name again to \
             use the new one",
            self.kind, self.name
        );
        Error::new(ErrorKind::OwnerRestarted, message)
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let owner = self.binding.lock().connection().peer_addr();
        write!(f, "{:?} at {owner}", self.name)
    }
}
