//! What all named handles share: a tie to one object, which can move to a new connection.

use std::fmt;
use std::sync::{Arc, OnceLock};

use tokio::sync::{SetOnce, mpsc};

use super::object::Object;
use super::wire::Incarnation;
use super::{Client, Counter, Kind, withdrawn};
use crate::api::remote::RemoteRegion;
use crate::base::error::{Error, ErrorKind, Outcome, Result};
use crate::base::mutex::Mutex;
use crate::sync;

/// Locks by the life of their owner, which its own handles leave out, and their id.
pub(super) type OpenLocks = sync::OpenLocks<(Option<Incarnation>, u64)>;

/// An object as one connection reaches it. The owner leaves its memory alone while this lives.
#[derive(Debug)]
pub(super) struct Binding {
    pub(super) id: u64,
    /// As many as its kind has.
    pub(super) parts: Vec<RemoteRegion>,
    pub(super) fate: Arc<SetOnce<Fate>>,
    pub(super) _hold: Hold,
}

/// What put an end to a binding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fate {
    Withdrawn,
    Disconnected,
}

#[derive(Debug)]
pub(super) enum Hold {
    Owner {
        _object: Arc<Object>,
    },
    /// The id, and where to report that it has been let go of.
    Client(u64, mpsc::UnboundedSender<u64>),
}

impl Drop for Hold {
    fn drop(&mut self) {
        if let Self::Client(id, closer) = self {
            let _ = closer.send(*id);
        }
    }
}

pub(super) struct Handle {
    pub(super) name: String,
    kind: Kind,
    binding: Mutex<Arc<Binding>>,
    /// The client that opened it, and in which life of the owner. The owner's own handles have none.
    source: Option<(Client, Incarnation)>,
    /// Why it will never work again, if that was found on a new connection.
    gone: OnceLock<Error>,
    reopening: tokio::sync::Mutex<()>,
}

/// Evaluates `$call` with a binding of `$handle`, and once more on a new connection if it was
/// certainly not applied. It is a macro because a closure's future cannot be shown to be `Send`.
macro_rules! attempt {
    ($handle:expr, |$binding:ident| $call:expr) => {{
        let mut $binding = $handle.binding()?;
        let mut is_first = true;
        loop {
            match $call {
                Err(error) if is_first => $binding = $handle.recover(&$binding, error).await?,
                result => break result,
            }
            is_first = false;
        }
    }};
}
pub(super) use attempt;

impl Handle {
    pub(super) fn new(
        name: &str,
        kind: Kind,
        binding: Binding,
        source: Option<(Client, Incarnation)>,
    ) -> Arc<Self> {
        Arc::new(Self {
            name: name.into(),
            kind,
            binding: Mutex::new(Arc::new(binding)),
            source,
            gone: OnceLock::new(),
            reopening: Default::default(),
        })
    }

    /// A handle to its lock, in the queue that `open` has for that lock if there is one.
    pub(super) fn into_mutex(self: Arc<Self>, open: &OpenLocks) -> Result<sync::Mutex> {
        let life = self.source.as_ref().map(|&(_, life)| life);
        let identity = (life, self.binding()?.id);
        let tickets = Counter::new(Arc::clone(&self), 0, 0);
        Ok(open.join(
            identity,
            sync::Mutex::new(tickets, Counter::new(self, 1, 0)),
        ))
    }

    /// The binding for an operation to keep until it is done. Its connection may have ended.
    #[inline]
    pub(super) fn binding(&self) -> Result<Arc<Binding>> {
        if let Some(error) = self.gone.get() {
            return Err(error.clone());
        }
        let binding = Arc::clone(&self.binding.lock());
        match binding.fate.get() {
            Some(Fate::Withdrawn) => Err(withdrawn(&self.name, self.kind)),
            _ => Ok(binding),
        }
    }

    /// Fails if the object is known to be gone.
    pub(super) fn check(&self) -> Result<()> {
        self.binding()?;
        match &self.source {
            Some((client, life)) if client.incarnation() != *life => Err(self.restarted()),
            _ => Ok(()),
        }
    }

    pub(super) fn reconnects(&self) -> bool {
        (self.source.as_ref()).is_some_and(|(client, _)| client.reconnects())
    }

    /// Whether its connection has ended, and no other will follow.
    pub(super) fn is_stranded(&self) -> bool {
        !self.reconnects() && self.binding.lock().is_cut_off()
    }

    /// The binding on which to try again what failed on `failed`, if that is safe and of any use.
    pub(super) async fn recover(&self, failed: &Binding, error: Error) -> Result<Arc<Binding>> {
        if error.outcome() == Outcome::NotApplied && failed.is_cut_off() && self.reconnects() {
            // Boxed, to keep the futures of operations small.
            Box::pin(self.live_binding()).await
        } else {
            Err(error)
        }
    }

    /// Like [`binding`](Self::binding), but a reconnecting client first replaces one that has ended.
    pub(super) async fn live_binding(&self) -> Result<Arc<Binding>> {
        let old = self.binding()?;
        let Some((client, life)) = self.source.as_ref().filter(|_| old.is_cut_off()) else {
            return Ok(old);
        };
        let id = old.id;
        let reopening = client.consult(|session| async move {
            if session.incarnation != *life {
                return Err(self.restarted());
            }
            // Of many tasks that were cut off together, the first does the work.
            let _first = self.reopening.lock().await;
            if self.binding()?.is_cut_off() {
                let new = session.open(&self.name, self.kind, Some(id)).await?;
                if self.kind == Kind::Region && new.shape() != self.binding()?.shape() {
                    return Err(super::wire::malformed(
                        "it changes a region's size or rights",
                    ));
                }
                *self.binding.lock() = Arc::new(new);
            }
            self.binding()
        });
        reopening.await.inspect_err(|error| {
            if let ErrorKind::OwnerRestarted | ErrorKind::Withdrawn = error.kind() {
                self.gone.get_or_init(|| error.clone());
            }
        })
    }

    fn restarted(&self) -> Error {
        let message = format!(
            "the owner has restarted, and the {} {:?} went with its memory: open the name again to \
             use the new one",
            self.kind, self.name
        );
        Error::new(ErrorKind::OwnerRestarted, message)
    }
}

impl Binding {
    fn is_cut_off(&self) -> bool {
        self.parts[0].connection().is_closed()
    }

    pub(super) fn shape(&self) -> (usize, crate::memory::Access) {
        (self.parts[0].len(), self.parts[0].access())
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let owner = self.binding.lock().parts[0].connection().peer_addr();
        write!(f, "{:?} at {owner}", self.name)
    }
}
