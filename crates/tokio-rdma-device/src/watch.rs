//! Notices that a device has gone, or that the host's devices and addresses have changed.

use std::sync::{Mutex, MutexGuard, PoisonError, Weak};

/// Something that wants to be told of a change.
pub trait Watcher: Send + Sync {
    /// Called on any thread, with no lock of the device held. It must not block.
    fn changed(&self);
}

/// A list of watchers, which keeps none of them alive.
#[derive(Debug, Default)]
pub struct Watchers(Mutex<Vec<Weak<dyn Watcher>>>);

impl Watchers {
    /// Adds a watcher, and from time to time forgets those that have been dropped.
    pub fn add(&self, watcher: Weak<dyn Watcher>) {
        let mut watchers = self.lock();
        if watchers.len() == watchers.capacity() {
            watchers.retain(|watcher| watcher.strong_count() > 0);
            // Room for as many again, so that the sweep costs O(1) for each watcher.
            let live = watchers.len();
            watchers.reserve(live);
        }
        watchers.push(watcher);
    }

    /// Tells every watcher, and keeps them for the next change.
    pub fn notify(&self) {
        let watchers = self.lock().clone();
        tell(watchers);
    }

    /// Tells every watcher and forgets it, for a change that happens only once.
    pub fn notify_and_clear(&self) {
        let watchers = std::mem::take(&mut *self.lock());
        tell(watchers);
    }

    fn lock(&self) -> MutexGuard<'_, Vec<Weak<dyn Watcher>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn tell(watchers: Vec<Weak<dyn Watcher>>) {
    for watcher in watchers.iter().filter_map(Weak::upgrade) {
        watcher.changed();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicU32, Ordering};

    use super::*;

    impl Watcher for AtomicU32 {
        fn changed(&self) {
            self.fetch_add(1, Ordering::Relaxed);
        }
    }

    #[test]
    fn live_watchers_are_told_and_dropped_ones_do_not_pile_up() {
        let (watchers, live) = (Watchers::default(), Arc::new(AtomicU32::new(0)));
        watchers.add(Arc::downgrade(&live) as _);
        (0..1000).for_each(|_| watchers.add(Weak::<AtomicU32>::new()));
        assert!(watchers.lock().len() < 10);
        watchers.notify();
        watchers.notify_and_clear();
        watchers.notify();
        assert_eq!(live.load(Ordering::Relaxed), 2);
    }
}
