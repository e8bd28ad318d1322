//! The owner's part in waiting on a counter or a table.
//!
//! Its CPU sees no one-sided operation, so one task looks at each object that is watched. A Watch
//! earns one notice, and a client that is slow to ask for the next costs nothing meanwhile.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::task::coop;
use tokio::time::sleep;

use super::object::{ClientNumber, Departure, Object, Service, Watcher};
use super::words::WordStore;
use crate::base::mutex::Mutex;

/// The pause between two rounds of looks. Tokio's timer adds up to as much again.
const PAUSE: Duration = Duration::from_millis(1);

/// All who wait for a change in one directory. It is also the [`Service`] of each counter.
pub(super) struct Watchers {
    store: Arc<WordStore>,
    /// By their ids. There is a map exactly while there is a task that looks at them.
    objects: Mutex<Option<BTreeMap<u64, Watched>>>,
}

struct Watched {
    object: Weak<Object>,
    /// The number that all of `waiting` have seen, unless one has joined since the last look.
    settled: Option<u64>,
    /// Each with the number that it has seen, or with none if it has given several that differ.
    waiting: BTreeMap<ClientNumber, (Option<u64>, Watcher)>,
}

impl Watchers {
    pub(super) fn new(store: &Arc<WordStore>) -> Arc<Self> {
        let (store, objects) = (Arc::clone(store), Mutex::new(None));
        Arc::new(Self { store, objects })
    }

    fn remove(&self, object: &Object, client: ClientNumber) {
        if let Some(watched) = (self.objects.lock().as_mut()).and_then(|it| it.get_mut(&object.id))
        {
            watched.waiting.remove(&client);
        }
    }

    /// Looks at the next object after the id `last`, and gives its id.
    fn look_after(&self, last: u64) -> Option<u64> {
        let mut objects = self.objects.lock();
        let objects = objects.as_mut()?;
        let (&id, watched) = objects.range_mut((Excluded(last), Unbounded)).next()?;
        watched.look();
        if watched.waiting.is_empty() {
            objects.remove(&id);
        }
        Some(id)
    }
}

impl Service for Watchers {
    fn watch(
        self: Arc<Self>,
        object: &Arc<Object>,
        watcher: Watcher,
        seen: &[u64],
    ) -> Result<(), &'static str> {
        let Some(&first) = seen.first() else {
            self.remove(object, watcher.client);
            return Ok(());
        };
        let seen = seen.iter().all(|&other| other == first).then_some(first);
        let mut objects = self.objects.lock();
        let had_task = objects.is_some();
        let entry = objects.get_or_insert_default().entry(object.id);
        let watched = entry.or_insert_with(|| Watched {
            object: Arc::downgrade(object),
            settled: None,
            waiting: BTreeMap::new(),
        });
        watched.settled = None;
        watched.waiting.insert(watcher.client, (seen, watcher));
        drop(objects);
        if !had_task {
            let task = LookTask(Some(Arc::clone(&self)));
            let runtime = self.store.runtime().or(Err("its runtime has shut down"))?;
            runtime.spawn(task.run());
        }
        Ok(())
    }

    fn client_left(self: Arc<Self>, object: &Arc<Object>, departure: Departure<'_>) {
        self.remove(object, departure.client);
    }

    fn number(&self, counter: &Object) -> Option<u64> {
        counter.words().next()?.peek().ok()
    }
}

impl Watched {
    /// Notifies and forgets those who have seen another number than the present one.
    fn look(&mut self) {
        let object = self.object.upgrade();
        let Some(now) = object.and_then(|it| it.contents.service.as_ref()?.number(&it)) else {
            return self.waiting.clear();
        };
        if self.settled.replace(now) != Some(now) {
            self.waiting.retain(|_, (seen, watcher)| {
                let is_current = *seen == Some(now);
                if !is_current {
                    watcher.notify(now);
                }
                is_current
            });
        }
    }
}

/// Looks at the objects until none is watched, and then lets go of the watchers.
struct LookTask(Option<Arc<Watchers>>);

impl LookTask {
    async fn run(mut self) {
        while let Some(watchers) = &self.0 {
            sleep(PAUSE).await;
            let mut last = 0;
            while let Some(id) = watchers.look_after(last) {
                last = id;
                coop::consume_budget().await;
            }
            let is_done = (watchers.objects.lock().take_if(|it| it.is_empty())).is_some();
            self.0.take_if(|_| is_done);
        }
    }
}

/// If the task is dropped with its runtime, a notice makes each watcher ask again.
impl Drop for LookTask {
    fn drop(&mut self) {
        let objects = self.0.as_ref().and_then(|it| it.objects.lock().take());
        for watched in objects.iter().flat_map(BTreeMap::values) {
            (watched.waiting.values())
                .for_each(|(seen, watcher)| watcher.notify(seen.unwrap_or(0)));
        }
    }
}
