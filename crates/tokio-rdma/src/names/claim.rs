//! An object's record in the store: claiming it, raising its mark, and saving a counter.

use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until};

use super::life::{LARGEST_RESERVE, Life, taken_over};
use super::limit::{LAST_MARK, Reserved};
use super::object::{Contents, Notice, Object, Part, Service};
use super::record::{ObjectRecord, object_key};
use super::wire::Stored;
use super::{Directory, Kind, random_id};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::mutex::Mutex;

/// A step that is used up sooner than this doubles, and any other halves.
const WRITE_INTERVAL: Duration = Duration::from_secs(1);
/// The pause after a raise that has failed.
const RAISE_RETRY: Duration = Duration::from_millis(500);

/// One publication's hold on a record. It lasts until another publication has written that.
pub(crate) struct Claim {
    life: Arc<Life>,
    key: String,
    /// The object's value when it was published.
    start: u64,
    state: Mutex<ClaimState>,
}

struct ClaimState {
    /// The latest that the store is known to have.
    record: ObjectRecord,
    /// How far beyond what is used the latest write has moved the mark, and when that was.
    step: (u64, Instant),
    /// The end of the highest value for which more has been asked.
    used: u64,
    is_raising: bool,
}

/// How an object of words is made from the value at which it starts.
pub(crate) struct Blueprint {
    pub(crate) kind: Kind,
    pub(crate) words: fn(u64) -> Vec<u64>,
    pub(crate) service: Option<Arc<dyn Service>>,
}

impl Directory {
    /// Publishes an object that starts where its record says. `first` is the value of a new counter,
    /// and the lowest start of any other kind.
    pub(crate) async fn publish_stored(
        &self,
        life: &Arc<Life>,
        name: &str,
        first: u64,
        blueprint: Blueprint,
    ) -> Result<()> {
        let (directory, name, runtime) = (self.clone(), name.to_owned(), &life.runtime);
        let life = Arc::clone(life);
        let publishing = runtime.spawn(async move {
            // Of two claims on one name only the later can raise the mark, so they must not race.
            let mut publications = life.publications.lock().await;
            directory.check_room(&name)?;
            *publications += 1;
            let claim = Claim::new(&life, *publications, &name, blueprint.kind, first).await;
            let (claim, is_stale) =
                claim.map_err(|error| error.context(format_args!("cannot publish {name:?}")))?;
            let (start, mut parts) = (claim.start, Vec::new());
            for value in (blueprint.words)(start) {
                parts.push(Part::Word(directory.0.words.take(value).await?));
            }
            let contents = Contents {
                kind: blueprint.kind,
                parts,
                service: blueprint.service,
                claim: Some(Arc::new(claim)),
            };
            directory.0.table.lock().insert(&name, contents)?;
            if is_stale {
                tracing::warn!(
                    "the counter {name:?} starts at {start}, which may be old: its last owner did \
                     not stop in order"
                );
            }
            if blueprint.kind == Kind::Counter {
                life.counters.lock().insert(name, is_stale);
            }
            Ok(())
        });
        publishing.await?
    }

    /// The counters that this directory has published at a stored value which may be old, because
    /// no [orderly stop](Self::stop) had saved them.
    pub fn stale_counters(&self) -> Vec<String> {
        let Some(life) = &self.0.life else {
            return Vec::new();
        };
        let counters = life.counters.lock();
        let stale = counters.iter().filter(|&(_, &is_stale)| is_stale);
        stale.map(|(name, _)| name.clone()).collect()
    }
}

impl Claim {
    /// Also says whether it is of a counter whose value may be old.
    async fn new(
        life: &Arc<Life>,
        publication: u64,
        name: &str,
        kind: Kind,
        first: u64,
    ) -> Result<(Self, bool)> {
        let key = object_key(name);
        // A second try is for a write of an earlier claim that has landed in between.
        for _ in 0..3 {
            let bytes = life.store.load(&key).await?;
            let old = bytes.as_ref().map(|old| ObjectRecord::decode(&key, old));
            let mut old = old.transpose()?;
            if let Some(other) = old.map(|old| old.kind).filter(|&other| other != kind) {
                let message = format!("the store has a {other} of that name: choose another");
                return Err(Error::new(ErrorKind::WrongKind, message));
            }
            // The store has lost the record of the life that wrote this one.
            let is_foreign = old.is_some_and(|old| old.writer.0 != life.owner.incarnation);
            if let Some(ends) = life.unrecorded_life_ends.filter(|_| is_foreign) {
                sleep_until(ends).await;
            }
            // A counter that is published again after its withdrawal is a new one.
            old.take_if(|_| life.counters.lock().contains_key(name));
            let is_stale = kind == Kind::Counter && old.is_some_and(|old| !old.is_final);
            let (start, value) = match (kind, old) {
                (Kind::Counter, _) => [old.map_or(first, |old| old.value); 2].into(),
                (_, old) => {
                    let start = old.map_or(first, |old| old.value.max(first));
                    (start, start.saturating_add(life.reserve).min(LAST_MARK))
                }
            };
            let lineage = old.filter(|_| !is_stale).map(|old| old.lineage);
            let record = ObjectRecord {
                kind,
                lineage: lineage.map_or_else(random_id, Ok)?,
                writer: (life.owner.incarnation, publication),
                value,
                is_final: false,
            };
            let new = record.encode();
            if life.store.replace(&key, bytes.as_deref(), &new).await? {
                let state = ClaimState {
                    record,
                    step: (life.reserve, Instant::now()),
                    used: 0,
                    is_raising: false,
                };
                let claim = Self {
                    life: Arc::clone(life),
                    key,
                    start,
                    state: Mutex::new(state),
                };
                return Ok((claim, is_stale));
            }
        }
        Err(taken_over())
    }

    /// What a client is told when it opens the object.
    pub(super) fn stored(&self) -> Stored {
        let state = self.state.lock();
        Stored {
            lineage: state.record.lineage,
            start: self.start,
            reserved: state.reserved(),
        }
    }

    /// Raises the mark of `object` in the background, if the values before `end` bring it near.
    pub(super) fn reserve(self: &Arc<Self>, object: &Arc<Object>, end: u64) {
        let mut state = self.state.lock();
        state.used = state.used.max(end.min(LAST_MARK));
        if state.is_low() && !std::mem::replace(&mut state.is_raising, true) {
            drop(state);
            let raising = Arc::clone(self).keep_raising(Arc::downgrade(object));
            self.life.runtime.spawn(raising);
        }
    }

    async fn keep_raising(self: Arc<Self>, object: Weak<Object>) {
        while let Some(step) = self.next_step() {
            let raised = self.raise(step).await;
            let Some(object) = object.upgrade() else {
                return;
            };
            let id = object.id;
            let Err(error) = raised else {
                let reserved = self.stored().reserved;
                object.notices.limit.raise(reserved);
                object.tell_holders(|| Notice::Raised { id, reserved });
                continue;
            };
            let tried = format!("cannot raise the mark of {:?}", self.key);
            self.life.failed_writes.log(error.clone().context(tried));
            object.tell_holders(|| Notice::StoreFailed(id, error.to_string()));
            object.notices.limit.fail(error);
            drop(object);
            sleep(RAISE_RETRY).await;
        }
    }

    /// How far the next write is to move the mark, or `None` if the task is done.
    fn next_step(&self) -> Option<u64> {
        let mut state = self.state.lock();
        state.is_raising = state.is_low() && !self.life.phase.borrow().is_cut_off();
        let (step, since) = state.step;
        let step = match since.elapsed() < WRITE_INTERVAL {
            true => step * 2,
            false => step / 2,
        };
        (state.is_raising).then(|| step.clamp(self.life.reserve, LARGEST_RESERVE))
    }

    async fn raise(&self, step: u64) -> Result<()> {
        let (old, used) = {
            let state = self.state.lock();
            (state.record, state.used)
        };
        let value = (old.value.max(used) + step).min(LAST_MARK);
        let new = self.write(old, ObjectRecord { value, ..old }).await?;
        let mut state = self.state.lock();
        (state.record, state.step) = (new, (step, Instant::now()));
        Ok(())
    }

    /// Saves the value of a counter that nothing can change any more.
    pub(super) async fn save(&self, value: u64) -> Result<()> {
        let old = self.state.lock().record;
        let new = ObjectRecord {
            value,
            is_final: true,
            ..old
        };
        self.write(old, new).await.map(drop)
    }

    /// Gives what the store has now. That is `new`, or an earlier write of this claim that had
    /// seemed to fail.
    async fn write(&self, old: ObjectRecord, new: ObjectRecord) -> Result<ObjectRecord> {
        let (store, key) = (&self.life.store, &self.key);
        if store
            .replace(key, Some(&old.encode()), &new.encode())
            .await?
        {
            return Ok(new);
        }
        let found = store.load(key).await?.unwrap_or_default();
        let found = ObjectRecord::decode(key, &found)?;
        if found.writer == old.writer && found.value > old.value {
            return Ok(found);
        }
        let message = format!("the record {key:?} has passed to another object or owner");
        Err(Error::new(ErrorKind::StoreFailed, message))
    }
}

impl ClaimState {
    fn reserved(&self) -> Reserved {
        let (limit, ask_from) = match (self.record.kind, self.record.value) {
            (Kind::Counter, _) => (0, 0),
            (_, LAST_MARK) => (LAST_MARK, LAST_MARK),
            (_, mark) => (mark, mark.saturating_sub(self.step.0 / 2)),
        };
        Reserved { limit, ask_from }
    }

    fn is_low(&self) -> bool {
        self.record.kind != Kind::Counter && self.used > self.reserved().ask_from
    }
}
