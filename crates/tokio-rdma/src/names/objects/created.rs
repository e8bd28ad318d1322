//! Objects that clients create and remove. A store has no listing, so it keeps their names in
//! numbered slots.

use std::collections::{BTreeSet, HashMap};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use tokio::sync::OnceCell;

use super::Publication;
use super::counter::owner::AfterCrash;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::mutex::Mutex;
use crate::names::client::Client;
use crate::names::kind::Kind;
use crate::names::name::check_name;
use crate::names::owner::directory::{Directory, Registrar};
use crate::names::store::{CALLS_AT_ONCE, Leadership, SlotRecord};
use crate::names::wire::Request;

/// The most names that clients can have created in one directory.
const MAX_CREATED: u32 = 10_000;
/// Requests about one name take turns, and so do those about names that share one of these.
const TURNS: usize = 64;

impl Directory {
    /// Publishes what clients have [created](Client::create) in earlier lives, and says whether they may
    /// create and remove names in this one. Call it once, after you have published your own names and
    /// before you listen. It fails as [`WrongKind`](ErrorKind::WrongKind) if you have given such a name to
    /// an object of another kind.
    ///
    /// # Cancel safety
    ///
    /// Once the future has been polled, the work goes on without it.
    pub async fn allow_create(&self, is_allowed: bool) -> Result<()> {
        let directory = self.clone();
        let created = self.0.by_kind.get::<Created>();
        let loading = self.0.life.words.runtime()?.spawn(async move {
            created.load(&directory, is_allowed).await?;
            if is_allowed {
                directory.0.registrar.get_or_init(|| created);
            }
            Ok(())
        });
        loading.await?
    }

    /// Publishes a counter or a lock of the program's with `add`. If a client has created it, it goes on
    /// from the record in that slot, so that it keeps its value or its holder.
    pub(super) async fn publish_own<F>(
        &self,
        (name, kind): (&str, Kind),
        add: impl FnOnce(Self, String, Publication) -> F + Send + 'static,
    ) -> Result<()>
    where
        F: Future<Output = Result<()>> + Send,
    {
        self.check_room(name)?;
        let (directory, name) = (self.clone(), name.to_owned());
        let publishing = async move {
            let Some(leadership) = &directory.0.life.leadership else {
                return add(directory, name, Publication::Own).await;
            };
            let created = directory.0.by_kind.get::<Created>();
            let read = created.read(leadership).await;
            read.map_err(|error| error.context(format_args!("cannot publish {name:?}")))?;
            let slot_of = || created.slot_of(&name).filter(|slot| slot.kind == kind);
            if slot_of().is_none() {
                return add(directory, name, Publication::Own).await;
            }
            // A client can remove the name until this has its turn.
            let _turn = created.turn(&name).await;
            let Some(slot) = slot_of() else {
                return add(directory, name, Publication::Own).await;
            };
            if leadership.claim(&name).lock().await.read().await?.is_some() {
                let message = format!(
                    "cannot publish {name:?}: the store has both the owner's earlier object of that \
                     name and a client's: start without it, and `remove` the client's"
                );
                return Err(Error::new(ErrorKind::AlreadyExists, message));
            }
            // The outcome of the slot's last write may be unknown.
            write_slot(&directory, slot.number, slot.record(&name)).await?;
            add(directory, name, Publication::Recovered(slot.number)).await
        };
        match self.0.life.leadership {
            Some(_) => self.0.life.words.runtime()?.spawn(publishing).await?,
            None => publishing.await,
        }
    }
}

impl Client {
    /// Has the owner publish a counter, a lock or a sequence, if it [allows](Directory::allow_create)
    /// that. With a store, the name then survives the owner. `value` is the counter's value or
    /// the sequence's first id, and must be 0 for a lock.
    ///
    /// It fails as [`AlreadyExists`](ErrorKind::AlreadyExists) if the name is taken, and as
    /// [`ResourceExhausted`](ErrorKind::ResourceExhausted) if clients have created 10,000 names.
    ///
    /// ```
    #[doc = doc_directory!()]
    /// use tokio_rdma::names::Kind;
    ///
    /// directory.allow_create(true).await?;
    /// client.create("job-17/done", Kind::Counter, 0).await?;
    /// client.open_counter("job-17/done").await?.fetch_add(1).await?;
    /// assert_eq!(client.stat("job-17/done").await?.value(), Some(1));
    /// client.remove("job-17/done").await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the name may or may not be created.
    pub async fn create(&self, name: &str, kind: Kind, value: u64) -> Result<()> {
        check_name(name)?;
        let request = Request::Create {
            kind,
            name: name.into(),
            value,
        };
        self.change_name(request, "create", name).await
    }

    /// Has the owner [withdraw](Directory::withdraw) a name that a client has [created](Self::create),
    /// for good. If it is created again, a sequence still goes on above its old ids.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the name may or may not be removed.
    pub async fn remove(&self, name: &str) -> Result<()> {
        check_name(name)?;
        let request = Request::Remove { name: name.into() };
        self.change_name(request, "remove", name).await
    }
}

struct Created {
    slots: Mutex<Slots>,
    /// Whether the store had any slots. It is set once they have been read.
    had_slots: OnceCell<bool>,
    turns: [tokio::sync::Mutex<()>; TURNS],
    hasher: RandomState,
}

struct Slots {
    /// Each name that the store may have in a slot.
    by_name: HashMap<String, Slot>,
    free: BTreeSet<u32>,
}

#[derive(Clone, Copy)]
struct Slot {
    number: u32,
    kind: Kind,
    first_value: u64,
    /// The id of the latest object that has been published for it on a client's behalf.
    object: Option<u64>,
}

impl Default for Created {
    fn default() -> Self {
        Self {
            slots: Mutex::new(Slots {
                by_name: HashMap::new(),
                free: (0..MAX_CREATED).collect(),
            }),
            had_slots: OnceCell::new(),
            turns: std::array::from_fn(|_| Default::default()),
            hasher: RandomState::new(),
        }
    }
}

impl Created {
    /// Reads the store's slots, unless that has been done, and says whether it had any.
    async fn read(&self, leadership: &Leadership) -> Result<bool> {
        let read_slot = |number| async move {
            let record = leadership.slot(number).lock().await.read().await?;
            if let Some((SlotRecord(Some((name, kind, first_value))), _)) = record {
                let Slots { by_name, free } = &mut *self.slots.lock();
                free.remove(&number);
                let object = None;
                by_name.insert(
                    name,
                    Slot {
                        number,
                        kind,
                        first_value,
                        object,
                    },
                );
            }
            Ok(())
        };
        let read_all = || async {
            let has_slots = leadership.has_slots().await?;
            let count = if has_slots { MAX_CREATED } else { 0 };
            let numbers = stream::iter(0..count).map(Ok);
            numbers
                .try_for_each_concurrent(CALLS_AT_ONCE, read_slot)
                .await
                .map(|()| has_slots)
        };
        self.had_slots.get_or_try_init(read_all).await.copied()
    }

    async fn load(&self, directory: &Directory, is_allowed: bool) -> Result<()> {
        let Some(leadership) = &directory.0.life.leadership else {
            return Ok(());
        };
        let had_slots = self.read(leadership).await?;
        if is_allowed && !had_slots {
            leadership.note_slots().await?;
        }
        let names = Vec::from_iter(self.slots.lock().by_name.keys().cloned());
        let names = stream::iter(names).map(Ok);
        let recover = |name| self.recover(directory, name);
        names.try_for_each_concurrent(CALLS_AT_ONCE, recover).await
    }

    async fn recover(&self, directory: &Directory, name: String) -> Result<()> {
        let _turn = self.turn(&name).await;
        let Some(mut slot) = self.slot_of(&name).filter(|slot| slot.object.is_none()) else {
            return Ok(());
        };
        let own_kind = directory.0.table.lock().get(&name).map(|own| own.kind);
        match own_kind {
            Ok(kind) if kind == slot.kind => Ok(()),
            Ok(kind) => {
                let message = format!(
                    "the owner has published {name:?} as a {kind}, and a client has created a {} of \
                     that name: choose another, or start without it and `remove` the client's",
                    slot.kind
                );
                Err(Error::new(ErrorKind::WrongKind, message))
            }
            Err(_) => {
                let how = Publication::Recovered(slot.number);
                slot.object = Some(publish(directory, &name, slot, how).await?);
                self.slots.lock().by_name.insert(name, slot);
                Ok(())
            }
        }
    }

    async fn turn(&self, name: &str) -> tokio::sync::MutexGuard<'_, ()> {
        let index = self.hasher.hash_one(name) as usize % TURNS;
        self.turns[index].lock().await
    }

    fn slot_of(&self, name: &str) -> Option<Slot> {
        self.slots.lock().by_name.get(name).copied()
    }

    async fn add(&self, directory: &Directory, name: &str, kind: Kind, value: u64) -> Result<()> {
        let _turn = self.turn(name).await;
        directory.check_room(name)?;
        let own_number = self.slot_of(name).map(|slot| slot.number);
        let number = own_number.or_else(|| self.slots.lock().free.pop_first());
        let number = number.ok_or_else(|| {
            let message = format!("clients have created {MAX_CREATED} names, which is the limit");
            Error::new(ErrorKind::ResourceExhausted, message)
        })?;
        let mut slot = Slot {
            number,
            kind,
            first_value: value,
            object: None,
        };
        let published = publish(directory, name, slot, Publication::Created(number)).await;
        if published.is_err() && own_number.is_none() {
            self.slots.lock().free.insert(number);
        }
        slot.object = Some(published?);
        // The slot stays this name's even if the write fails, because that may yet land.
        self.slots.lock().by_name.insert(name.into(), slot);
        let written = write_slot(directory, number, slot.record(name)).await;
        written.inspect_err(|_| drop(directory.take_away(name)))
    }

    async fn forget(&self, directory: &Directory, name: &str) -> Result<()> {
        let _turn = self.turn(name).await;
        let published = directory.0.table.lock().get(name).map(|object| object.id);
        let is_the_same = |slot: &Slot| {
            published
                .as_ref()
                .ok()
                .is_none_or(|&id| slot.object == Some(id))
        };
        let Some(Slot { number, .. }) = self.slot_of(name).filter(is_the_same) else {
            published?;
            let message = "the owner's program has published it, and only that can withdraw it";
            return Err(Error::new(ErrorKind::AccessDenied, message));
        };
        write_slot(directory, number, SlotRecord(None)).await?;
        if published.is_ok() {
            drop(directory.take_away(name));
        }
        let Slots { by_name, free } = &mut *self.slots.lock();
        by_name.remove(name);
        free.insert(number);
        Ok(())
    }
}

impl Slot {
    fn record(self, name: &str) -> SlotRecord {
        SlotRecord(Some((name.into(), self.kind, self.first_value)))
    }
}

impl Registrar for Created {
    fn create(
        self: Arc<Self>,
        directory: Directory,
        (name, kind): (String, Kind),
        value: u64,
    ) -> BoxFuture<'static, Result<()>> {
        async move { self.add(&directory, &name, kind, value).await }.boxed()
    }

    fn remove(
        self: Arc<Self>,
        directory: Directory,
        name: String,
    ) -> BoxFuture<'static, Result<()>> {
        async move { self.forget(&directory, &name).await }.boxed()
    }
}

/// Gives the id of the object.
async fn publish(directory: &Directory, name: &str, slot: Slot, how: Publication) -> Result<u64> {
    let (kind, value) = (slot.kind, slot.first_value);
    match kind {
        Kind::Counter => {
            directory
                .add_counter(name, value, AfterCrash::Refuse, how)
                .await
        }
        // Tokens that are ahead of the clock would hold for later locks too, and need a store to rise.
        Kind::Lock if value != 0 => Err(Error::invalid_input(
            "a lock takes no value: its tokens start at the clock",
        )),
        Kind::Lock => directory.add_lock(name, value, how).await,
        Kind::Sequence => directory.publish_sequence(name, value).await,
        _ => Err(Error::invalid_input(format!(
            "a client can create a counter, a lock or a sequence, and not a {kind}"
        ))),
    }?;
    Ok(directory.0.table.lock().get(name)?.id)
}

async fn write_slot(directory: &Directory, slot: u32, record: SlotRecord) -> Result<()> {
    let Some(leadership) = &directory.0.life.leadership else {
        return Ok(());
    };
    let claim = leadership.slot(slot);
    let mut claim = claim.lock().await;
    claim.read().await?;
    claim.write(|_| record.clone()).await.map(drop)
}
