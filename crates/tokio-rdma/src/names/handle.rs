//! What all named handles share: a tie to one object, which moves to each new connection.

use std::fmt;
use std::sync::{Arc, OnceLock};

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use tokio::task::coop;

use super::binding::Binding;
use super::object::Object;
use super::reconnect::KnownOwner;
use super::session::Session;
use super::wire::{Incarnation, malformed};
use super::{Client, Kind, withdrawn};
use crate::base::error::explain::runtime_gone;
use crate::base::error::{Error, ErrorKind, Outcome, Result};
use crate::base::mutex::Mutex;
use crate::base::runtime::Runtime;

pub(crate) struct Handle {
    pub(crate) name: String,
    /// Where its background tasks and timers go, whoever calls.
    pub(crate) runtime: Runtime,
    kind: Kind,
    id: u64,
    opener: Opener,
    binding: Mutex<Arc<Binding>>,
    /// Why it will never work again, if that was found on a new connection.
    gone: OnceLock<Error>,
    reopening: Mutex<Option<Reopening>>,
}

/// Who opened a handle, and so can open it again.
pub(super) enum Opener {
    Client(Client, Arc<KnownOwner>),
    Owner(Arc<Object>),
}

/// The task that makes the next binding, for all callers that were cut off together.
struct Reopening {
    /// The generation of the client's connection that it uses. The owner's own handles have none.
    generation: Option<u64>,
    done: Shared<BoxFuture<'static, Result<()>>>,
}

/// Tells an object from all others that one client or directory can open.
pub(crate) type ObjectKey = (Option<Incarnation>, u64);

/// Evaluates `$call` with what `$source.bound()` gives, and once more on a new connection if it was
/// certainly not applied. It is a macro because a closure's future cannot be shown to be `Send`, and
/// because each layer of `async fn` costs every operation time.
macro_rules! attempt {
    ($source:expr, |$bound:ident| $call:expr) => {{
        let (mut bound, mut is_first) = ($source.bound(), true);
        loop {
            let $bound = match bound {
                Ok(bound) => bound,
                Err(error) => break Err($crate::names::handle::after_yield(error).await),
            };
            match $call {
                // Boxed, to keep the futures of operations small.
                Err(error) if is_first => bound = Box::pin($source.recover(&$bound, error)).await,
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
            id: binding.id,
            opener,
            binding: Mutex::new(Arc::new(binding)),
            gone: OnceLock::new(),
            reopening: Mutex::new(None),
        })
    }

    pub(crate) fn key(&self) -> ObjectKey {
        match &self.opener {
            Opener::Client(_, owner) => (Some(owner.incarnation), self.id),
            Opener::Owner(_) => (None, self.id),
        }
    }

    /// The client that opened it, unless the owner did.
    pub(crate) fn client(&self) -> Option<&Client> {
        match &self.opener {
            Opener::Client(client, _) => Some(client),
            Opener::Owner(_) => None,
        }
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
        self.bound()?;
        self.check_owner()
    }

    /// Fails if the owner is known to have restarted.
    #[inline]
    pub(super) fn check_owner(&self) -> Result<()> {
        match &self.opener {
            Opener::Client(_, owner) if owner.has_restarted() => Err(self.restarted()),
            _ => Ok(()),
        }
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
    pub(super) async fn connected_binding(self: &Arc<Self>) -> Result<Arc<Binding>> {
        let old = self.bound()?;
        if !old.is_cut_off() {
            return Ok(old);
        }
        let reopened = match &self.opener {
            Opener::Client(client, _) => {
                let reopen = |session, _| self.reopen_on(session);
                client.with_session(reopen).await
            }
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
        self.check_owner()?;
        let (name, kind, id) = (self.name.clone(), self.kind, self.id);
        let generation = Some(session.generation);
        let binding = async move { session.open(&name, kind, Some(id)).await };
        self.rebind(generation, binding).await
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
