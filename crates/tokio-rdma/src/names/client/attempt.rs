//! How every operation of a handle runs: on the present connection, inside the owner's validity, and
//! again on a new connection if that is safe.

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::binding::Binding;
use super::handle::Handle;
use crate::api::remote::RemoteRegion;
use crate::base::error::{Error, Outcome, Result};
use crate::base::mutex::Mutex;

/// Evaluates `$call` on what `$tie` is bound to, as `$rule` says. `$end` gives the end of the values
/// that a result has taken, if the object has a limit.
///
/// It is a macro because the future of a closure that borrows cannot be shown to be `Send`. The slow
/// paths are boxed, to keep the futures of operations small.
macro_rules! attempt {
    ($tie:expr, $rule:expr, |$bound:ident| $call:expr $(, $end:expr)?) => {
        attempt!($tie.attempts($rule), |$bound| $call $(, $end)?)
    };
    ($attempts:expr, |$bound:ident| $call:expr) => {
        attempt!($attempts, |$bound| $call, |_| 0)
    };
    ($attempts:expr, |$bound:ident| $call:expr, $end:expr) => {{
        let mut attempts = $attempts;
        loop {
            let $bound = match attempts.ready() {
                Some(bound) => bound,
                None => match Box::pin(attempts.prepare()).await {
                    Ok(bound) => bound,
                    Err(error) => break Err(error),
                },
            };
            let start = crate::base::process::Moment::now();
            let result: Result<_> = $call;
            let end = result.as_ref().map($end).map_err(Clone::clone);
            if end
                .as_ref()
                .is_ok_and(|&end| !attempts.rule.is_fenced || $bound.binding.vouches_for(end, start))
            {
                break result;
            }
            match Box::pin(attempts.settle(&$bound.binding, end)).await {
                Ok(true) => break result,
                Ok(false) => {}
                Err(error) => break Err(error),
            }
        }
    }};
}
pub(crate) use attempt;

#[derive(Clone, Copy)]
pub(crate) struct Rule {
    /// A result counts only if the owner's life was valid at some moment during the call. The device
    /// of an owner that has been replaced goes on serving its old memory.
    pub(crate) is_fenced: bool,
    /// It does no harm if it is applied twice, so it is tried until the handle's patience ends. Any
    /// other is tried once more, and only if it was certainly not applied.
    pub(crate) is_repeatable: bool,
    /// Its error goes to the user, and so into the statistics.
    pub(crate) is_counted: bool,
}

impl Rule {
    /// An operation that the user asks of the owner's device.
    pub(crate) const OPERATION: Self = Self {
        is_fenced: true,
        is_repeatable: false,
        is_counted: true,
    };
    pub(crate) const REPEATABLE: Self = Self {
        is_repeatable: true,
        ..Self::OPERATION
    };
    /// A request to the owner's CPU, which checks its own validity.
    pub(crate) const REQUEST: Self = Self {
        is_fenced: false,
        ..Self::OPERATION
    };
}

/// A handle, and what an operation needs of its binding. Each clone moves to a new connection by itself.
pub(crate) struct Tie<T = ()> {
    /// On the connection that was in use when this clone was made. It is never replaced, so an
    /// operation can borrow it with no lock and no count of references.
    first: Arc<Bound<T>>,
    /// On the latest connection, once the first has been replaced.
    later: Mutex<Option<Arc<Bound<T>>>>,
}

type Locate<T> = Arc<dyn Fn(&Binding) -> Result<T> + Send + Sync>;

/// It is aligned so that it shares no cache line with its `Arc`'s counts.
#[repr(align(128))]
pub(crate) struct Bound<T> {
    pub(crate) target: T,
    pub(crate) binding: Arc<Binding>,
    handle: Arc<Handle>,
    locate: Locate<T>,
}

/// What one try of an operation keeps until it is done.
pub(crate) enum BoundRef<'a, T> {
    First(&'a Bound<T>),
    Later(Arc<Bound<T>>),
}

impl<T> Tie<T> {
    /// `locate` finds the target of operations in each binding.
    pub(crate) fn new(
        handle: &Arc<Handle>,
        locate: impl Fn(&Binding) -> Result<T> + Send + Sync + 'static,
    ) -> Result<Self> {
        Ok(Self {
            first: Bound::new(handle, Arc::new(locate))?,
            later: Mutex::new(None),
        })
    }

    pub(crate) fn handle(&self) -> &Arc<Handle> {
        &self.first.handle
    }

    /// On the connection that was in use when this clone was made, which may have been replaced.
    #[inline]
    pub(crate) fn first(&self) -> &Bound<T> {
        &self.first
    }

    #[inline]
    pub(crate) fn attempts(&self, rule: Rule) -> Attempts<'_, T> {
        Attempts {
            tie: self,
            rule,
            began: None,
            is_repeat: false,
        }
    }

    /// Its object's first part on the present connection. See [`Binding::lend`].
    pub(crate) async fn lend(&self) -> Result<RemoteRegion> {
        let handle = self.handle();
        handle.connected_binding().await?;
        let bound = self.attempts(Rule::OPERATION).prepare().await?;
        bound.binding.lend(Arc::clone(handle))
    }

    /// Fails if the object is known to be gone. It only reads memory that seldom changes.
    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        self.handle().check_owner(&self.bound()?.binding)
    }

    /// Its connection may have ended.
    #[inline]
    fn bound(&self) -> Result<BoundRef<'_, T>> {
        match self.first.binding.is_current() {
            true => Ok(BoundRef::First(&self.first)),
            false => self.later().map(BoundRef::Later),
        }
    }

    #[cold]
    fn later(&self) -> Result<Arc<Bound<T>>> {
        let mut later = self.later.lock();
        if let Some(bound) = later.as_ref().filter(|it| it.binding.is_current()) {
            return Ok(Arc::clone(bound));
        }
        let bound = Bound::new(self.handle(), Arc::clone(&self.first.locate))?;
        Ok(Arc::clone(later.insert(bound)))
    }
}

impl<T> Bound<T> {
    fn new(handle: &Arc<Handle>, locate: Locate<T>) -> Result<Arc<Self>> {
        let binding = handle.bound()?;
        Ok(Arc::new(Self {
            target: locate(&binding)?,
            binding,
            handle: Arc::clone(handle),
            locate,
        }))
    }

    /// Whether a fenced operation may try it without waiting.
    #[inline]
    pub(crate) fn is_ready(&self) -> bool {
        self.binding.is_current() && !self.binding.validity.is_doubtful()
    }
}

/// The tries of one operation.
pub(crate) struct Attempts<'a, T> {
    tie: &'a Tie<T>,
    pub(crate) rule: Rule,
    /// When it first had to wait.
    began: Option<Instant>,
    is_repeat: bool,
}

impl<'a, T> Attempts<'a, T> {
    /// What to try it on, unless that takes [`prepare`](Self::prepare).
    #[inline]
    pub(crate) fn ready(&self) -> Option<BoundRef<'a, T>> {
        let bound = self.tie.bound().ok()?;
        (!self.rule.is_fenced || !bound.binding.validity.is_doubtful()).then_some(bound)
    }

    /// Waits for a life that is valid. A call that fails here has certainly not been applied.
    pub(crate) async fn prepare(&mut self) -> Result<BoundRef<'a, T>> {
        loop {
            let bound = match self.tie.bound() {
                Ok(bound) => bound,
                Err(error) => return Err(self.fail(error).await),
            };
            match self.vouch(&bound.binding, 0).await {
                Ok(()) => return Ok(bound),
                Err(error) => self.recover(&bound.binding, error).await?,
            }
        }
    }

    /// Decides on a try that has failed, or has taken the values before `end` without being vouched
    /// for. It gives true if its result stands, and false if there is to be another try.
    pub(crate) async fn settle(&mut self, binding: &Binding, end: Result<u64>) -> Result<bool> {
        let error = match end {
            Ok(end) => match self.vouch(binding, end).await {
                Ok(()) => return Ok(true),
                Err(error) if self.rule.is_repeatable => error,
                Err(error) => error.of_operation("the operation", Outcome::Unknown),
            },
            Err(error) => error,
        };
        self.recover(binding, error).await.map(|()| false)
    }

    /// [Settles](Self::settle) what has been `tried` on the [first](Tie::first) binding, if anything, and
    /// gives its result if that stands.
    pub(crate) async fn resume(
        &mut self,
        tried: Option<Result<u64>>,
        end: impl Fn(&u64) -> u64,
    ) -> Result<Option<u64>> {
        let Some(result) = tried else {
            return Ok(None);
        };
        let end = result.as_ref().map(end).map_err(Clone::clone);
        let stands = Box::pin(self.settle(&self.tie.first.binding, end)).await?;
        Ok(result.ok().filter(|_| stands))
    }

    async fn vouch(&mut self, binding: &Binding, end: u64) -> Result<()> {
        let time_left = self.time_left();
        self.tie.handle().vouch(binding, end, time_left).await
    }

    /// Waits for a new connection in place of `failed`, if another try is safe and of any use.
    async fn recover(&mut self, failed: &Binding, mut error: Error) -> Result<()> {
        let handle = self.tie.handle();
        let is_safe = match self.rule.is_repeatable {
            true => !self.time_left().is_zero(),
            false => error.outcome() == Outcome::NotApplied && !self.is_repeat,
        };
        if is_safe && failed.is_cut_off() && handle.reconnects() {
            self.is_repeat = true;
            match handle.connected_binding().await {
                Ok(_) => return Ok(()),
                Err(again) => error = again,
            }
        }
        Err(self.fail(error).await)
    }

    fn time_left(&mut self) -> Duration {
        let handle = self.tie.handle();
        let now = handle.runtime.now();
        (handle.patience()).saturating_sub(now - *self.began.get_or_insert(now))
    }

    async fn fail(&self, error: Error) -> Error {
        match self.rule.is_counted {
            true => self.tie.handle().fail(error).await,
            false => error,
        }
    }
}

impl<T> Deref for BoundRef<'_, T> {
    type Target = Bound<T>;

    #[inline]
    fn deref(&self) -> &Bound<T> {
        match self {
            Self::First(bound) => bound,
            Self::Later(bound) => bound,
        }
    }
}

impl<T> Clone for Tie<T> {
    fn clone(&self) -> Self {
        let first = match self.bound() {
            Ok(BoundRef::Later(bound)) => bound,
            Ok(BoundRef::First(_)) | Err(_) => Arc::clone(&self.first),
        };
        let later = Mutex::new(None);
        Self { first, later }
    }
}
