//! An object as one connection reaches it.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures::FutureExt;
use futures::future::{BoxFuture, ready, select, try_join_all};
use tokio::sync::{SetOnce, watch};

use super::follow::SharedWatch;
use super::limit::Limit;
use super::object::{OWNER, Object, Watcher};
use super::session::ClientHold;
use super::validity::{CallStart, KnownOwner, Validity};
use super::wire::Stored;
use super::words::Word;
use crate::api::connection::Connection;
use crate::api::remote::RemoteRegion;
use crate::base::error::Result;
use crate::base::mutex::Mutex;
use crate::memory::Access;

/// An object's parts on one connection. The owner does not reuse their memory while this lives.
pub(crate) struct Binding {
    pub(super) id: u64,
    /// As many as its kind has.
    pub(crate) parts: Vec<RemoteRegion>,
    pub(crate) notices: Arc<Notices>,
    /// The life of the owner that it reaches.
    pub(crate) owner: Arc<KnownOwner>,
    /// What the owner's store had of the object when it was opened.
    pub(super) stored: Option<Stored>,
    /// Set once its connection has ended and its handle has found out what takes its place.
    is_replaced: AtomicBool,
    hold: Hold,
}

/// What the owner has told about an object.
#[derive(Default)]
pub(crate) struct Notices {
    pub(super) withdrawn: SetOnce<()>,
    /// The value of the latest notice of change. What it means depends on the kind.
    pub(crate) changed: watch::Sender<u64>,
    pub(super) shared_watch: Mutex<SharedWatch>,
    pub(super) limit: Limit,
}

/// Whether a request overtakes those of its client that wait.
#[derive(Clone, Copy)]
pub(crate) enum Urgency {
    Ahead,
    InTurn,
}

/// What keeps the owner from reusing an object's memory.
pub(super) enum Hold {
    Owner(Arc<Object>),
    Client(ClientHold),
}

impl Binding {
    pub(super) fn new(
        id: u64,
        parts: Vec<RemoteRegion>,
        notices: Arc<Notices>,
        owner: Arc<KnownOwner>,
        stored: Option<Stored>,
        hold: Hold,
    ) -> Self {
        Self {
            id,
            parts,
            notices,
            owner,
            stored,
            is_replaced: AtomicBool::new(false),
            hold,
        }
    }

    /// Binds the words of `object` through the owner's loopback connections. Call it in a task of
    /// the runtime that is to drive them.
    pub(crate) async fn through_loopback(object: Arc<Object>) -> Result<Self> {
        let parts = try_join_all(object.words().map(Word::through_loopback)).await?;
        let (notices, owner) = (Arc::clone(&object.notices), Arc::clone(&object.owner));
        let stored = object.contents.claim.as_ref().map(|claim| claim.stored());
        let (id, hold) = (object.id, Hold::Owner(object));
        Ok(Self::new(id, parts, notices, owner, stored, hold))
    }

    pub(super) fn connection(&self) -> &Connection {
        self.parts[0].connection()
    }

    pub(crate) fn is_cut_off(&self) -> bool {
        self.parts.iter().any(|part| part.connection().is_closed())
    }

    /// Whether an operation should try this binding. It only reads memory that seldom changes.
    #[inline]
    pub(super) fn is_current(&self) -> bool {
        !self.is_replaced.load(Ordering::Relaxed) && !self.notices.withdrawn.initialized()
    }

    pub(super) fn mark_replaced(&self) {
        self.is_replaced.store(true, Ordering::Relaxed);
    }

    /// The length and the rights of each part.
    pub(super) fn shape(&self) -> impl Iterator<Item = (usize, Access)> {
        self.parts.iter().map(|part| (part.len(), part.access()))
    }

    /// Call this before an add whose result goes to [`vouches_for`](Self::vouches_for).
    #[inline]
    pub(crate) fn call_start(&self) -> Option<CallStart> {
        self.owner.validity.as_ref().map(Validity::call_start)
    }

    /// Whether the values before `end` count, for a call that began at `start`, and leave nothing to
    /// do. If not, it is for `Handle::vouch` to find out.
    #[inline]
    pub(crate) fn vouches_for(&self, end: u64, start: Option<CallStart>) -> bool {
        let validity = self.owner.validity.as_ref().zip(start);
        self.notices.limit.is_ample(end)
            && validity.is_some_and(|(validity, start)| validity.has_held_since(start))
    }

    /// Waits until the values before `end` are below the limit, and the owner's life is valid.
    pub(super) async fn vouched(&self, end: u64) -> Result<()> {
        let Some(validity) = &self.owner.validity else {
            return Ok(());
        };
        if self.notices.limit.should_ask(end) {
            match &self.hold {
                Hold::Client(hold) => hold.reserve(end),
                Hold::Owner(object) => object.reserve(end),
            }
        }
        self.notices.limit.wait_for(end).await?;
        validity.wait().await;
        Ok(())
    }

    /// Waits until the object is withdrawn or the connection ends.
    pub(crate) async fn interrupted(&self) {
        let withdrawn = pin!(self.notices.withdrawn.wait());
        select(withdrawn, pin!(self.connection().closed())).await;
    }

    /// Asks the owner for notices of change, in place of any that were asked for before. The future
    /// gives whether it has agreed. There is none if the owner's release sends no such notices.
    pub(crate) fn watch(
        &self,
        arguments: &[u64],
        urgency: Urgency,
    ) -> Option<BoxFuture<'static, bool>> {
        match &self.hold {
            Hold::Client(hold) => hold.watch(arguments, urgency),
            Hold::Owner(object) => {
                let notices = Arc::clone(&self.notices);
                let watcher = Watcher::new(OWNER, move |value| {
                    notices.changed.send_replace(value);
                });
                Some(ready(object.watch(watcher, arguments).is_ok()).boxed())
            }
        }
    }
}

/// A dropped future may have left an operation in flight, so the owner's own hold lasts until a
/// barrier has completed. A client's session does the same before it sends a Close.
impl Drop for Binding {
    fn drop(&mut self) {
        let Hold::Owner(object) = &self.hold else {
            return;
        };
        let (parts, mut hold) = (self.parts.clone(), UnsettledHold(Some(Arc::clone(object))));
        self.connection().runtime().spawn(async move {
            for part in &parts {
                part.connection().barrier().await?;
            }
            hold.settle();
            Result::<()>::Ok(())
        });
    }
}

/// Retires the words of an object, unless it is told that no operation on them is in flight.
struct UnsettledHold(Option<Arc<Object>>);

impl UnsettledHold {
    fn settle(&mut self) {
        self.0 = None;
    }
}

impl Drop for UnsettledHold {
    fn drop(&mut self) {
        self.0.iter().for_each(|object| object.retire_words());
    }
}
