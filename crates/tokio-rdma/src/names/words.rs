//! The owner's store of atomic words: a few slabs, each one registration, however many names.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::api::connection::Connection;
use crate::api::endpoint::Endpoint;
use crate::api::remote::RemoteRegion;
use crate::api::shared_region::SharedRegion;
use crate::base::error::Result;
use crate::base::mutex::Mutex;
use crate::memory::{Access, Descriptor};

const WORD: usize = size_of::<u64>();
/// A cache line and a word. So no two words share a line, and 512 in a row all differ in their low
/// 12 address bits, by which cards serialise atomics.
const STRIDE: usize = 64 + WORD;
/// The least and the most words in a slab. Each is as large as all before it.
const SLAB_WORDS: (usize, usize) = (512, 65_536);

#[derive(Debug)]
pub(super) struct Words {
    endpoint: Endpoint,
    stock: Mutex<Stock>,
}

#[derive(Debug, Default)]
struct Stock {
    /// Words that have been used, and that nothing can reach any more.
    returned: VecDeque<Place>,
    /// The first word of the newest slab that has never been used.
    fresh: Option<Place>,
    capacity: usize,
}

#[derive(Clone, Debug)]
struct Place {
    slab: Arc<Slab>,
    offset: usize,
}

#[derive(Debug)]
struct Slab {
    region: SharedRegion,
    /// Whether a device may be at work on it, so that the CPU must not write.
    live: Mutex<bool>,
    /// The slab through the owner's private connection.
    own_view: tokio::sync::Mutex<Option<RemoteRegion>>,
}

/// A word in use, which goes back to the store when this is dropped.
#[derive(Debug)]
pub(super) struct Word {
    place: Place,
    store: Arc<Words>,
    retired: AtomicBool,
}

impl Words {
    pub(super) fn new(endpoint: &Endpoint) -> Arc<Self> {
        Arc::new(Self {
            endpoint: endpoint.clone(),
            stock: Mutex::default(),
        })
    }

    /// A word that holds `value`.
    pub(super) async fn take(self: &Arc<Self>, value: u64) -> Result<Word> {
        let (place, is_fresh) = self.next_place()?;
        let word = Word {
            place,
            store: Arc::clone(self),
            retired: AtomicBool::new(false),
        };
        if !(is_fresh && value == 0) {
            word.initialise(value).await?;
        }
        Ok(word)
    }

    fn next_place(&self) -> Result<(Place, bool)> {
        let mut stock = self.stock.lock();
        if let Some(place) = stock.returned.pop_front() {
            return Ok((place, false));
        }
        let place = match stock.fresh.take() {
            Some(place) => place,
            None => {
                let words = stock.capacity.clamp(SLAB_WORDS.0, SLAB_WORDS.1);
                let slab = Arc::new(Slab {
                    region: self.endpoint.share(words * STRIDE, Access::ATOMIC)?,
                    live: Mutex::new(false),
                    own_view: Default::default(),
                });
                stock.capacity += words;
                Place { slab, offset: 0 }
            }
        };
        let offset = place.offset + STRIDE;
        stock.fresh = (offset < place.slab.region.len()).then(|| Place {
            slab: Arc::clone(&place.slab),
            offset,
        });
        Ok((place, true))
    }
}

impl Slab {
    fn go_live(&self) -> &SharedRegion {
        *self.live.lock() = true;
        &self.region
    }
}

impl Word {
    async fn initialise(&self, value: u64) -> Result<()> {
        let Place { slab, offset } = &self.place;
        // For as long as it can be, so that the first client picks the slab's device.
        {
            let live = slab.live.lock();
            if !*live {
                return slab.region.write_slice(*offset, &value.to_ne_bytes());
            }
        }
        let word = self.own_view().await?.atomic_u64(0)?;
        // A dropped future of the owner may have left an atomic on this word in flight. Requests
        // complete in order, so it has run once this has.
        word.load().await?;
        word.store(value).await
    }

    /// The word through the owner's private connection.
    pub(super) async fn own_view(&self) -> Result<RemoteRegion> {
        let Place { slab, offset } = &self.place;
        let mut known = slab.own_view.lock().await;
        if let Some(broken) = known.as_ref().filter(|view| view.connection().is_closed()) {
            broken.connection().closed().await;
            *known = None;
        }
        let view = match &*known {
            Some(view) => view,
            None => {
                let first = slab.go_live().atomic_u64(0).await?;
                known.insert(first.connection().offered_region()?)
            }
        };
        view.slice(*offset..offset + WORD)
    }

    /// Lets the peer of `connection` reach the word.
    pub(super) async fn share(&self, connection: &Connection) -> Result<Descriptor> {
        let slab = connection.share(self.place.slab.go_live()).await?;
        let addr = slab.addr() + self.place.offset as u64;
        Ok(Descriptor::new(
            addr,
            WORD as u64,
            slab.rkey(),
            slab.access(),
        ))
    }

    /// The value as the CPU sees it.
    pub(super) fn peek(&self) -> Result<u64> {
        self.place.slab.region.load_u64(self.place.offset)
    }

    /// Keeps the word from ever being used again.
    pub(super) fn retire(&self) {
        self.retired.store(true, Ordering::Relaxed);
    }
}

impl Drop for Word {
    fn drop(&mut self) {
        if !*self.retired.get_mut() {
            let place = self.place.clone();
            self.store.stock.lock().returned.push_back(place);
        }
    }
}
