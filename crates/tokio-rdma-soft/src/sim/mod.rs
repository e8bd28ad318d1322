//! A fabric in memory, whose every choice comes from a seed.
//!
//! It has no threads. One task moves its frames, on the runtime in which the [`Network`] was made
//! or else first used, and the network stops for good when that runtime does. On a current-thread
//! runtime with a paused clock, a seed always gives the same run.

mod fabric;
mod locked;
mod machine;
mod profile;
mod rig;
mod round;
mod site;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, mem, thread};

use tokio_rdma_device::{Access, AsyncEvent, CmEvent, Depths, Opcode, Provider, Status};

use self::fabric::Fabric;
use self::machine::{Machine, SimProvider};
pub use self::profile::Profile;
pub use self::rig::{Counters, Journal, LiveObjects};
use self::rig::{Faults, PostFault};
use self::site::Site;
use crate::lock;
use crate::node::State;

/// Longer delays are cut to a year, so that no clock overflows.
const LONGEST_DELAY: Duration = Duration::from_secs(365 * 24 * 3600);

/// Hosts that can all reach each other. A panic that drops it, or one of them, prints the seed.
#[derive(Clone)]
pub struct Network(Arc<Fabric>);

impl Network {
    /// A network with no hosts yet.
    pub fn new(seed: u64) -> Self {
        Self(Fabric::new(seed))
    }

    /// The seed that it was made with.
    pub fn seed(&self) -> u64 {
        self.0.seed
    }

    /// Adds a host with the default profile.
    pub fn host(&self) -> Host {
        self.host_with(Profile::default())
    }

    /// Adds a host.
    ///
    /// # Panics
    ///
    /// If the network has 65,535 hosts already.
    pub fn host_with(&self, profile: Profile) -> Host {
        let mut topology = lock(&self.0.topology);
        let number = topology
            .hosts
            .checked_add(1)
            .expect("a network has at most 65,535 hosts");
        topology.hosts = number;
        drop(topology);
        self.boot(number, profile)
    }

    fn boot(&self, number: u16, profile: Profile) -> Host {
        let site = Arc::new(Site::new(number, profile, &self.0));
        let entries = site.addresses().map(|address| (address, Arc::clone(&site)));
        lock(&self.0.topology).sites.extend(entries);
        let machine = Arc::new(Machine {
            fabric: Arc::clone(&self.0),
            site,
        });
        Host {
            network: self.clone(),
            machine,
        }
    }

    /// Stops all traffic between two hosts, and tells neither.
    pub fn partition(&self, a: &Host, b: &Host) {
        lock(&self.0.topology)
            .partitions
            .insert(a.site().pair_with(b.site()));
    }

    /// Ends a partition. Whatever has not timed out meanwhile goes through.
    pub fn heal(&self, a: &Host, b: &Host) {
        lock(&self.0.topology)
            .partitions
            .remove(&a.site().pair_with(b.site()));
        self.0.wake_all();
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        if thread::panicking() && !mem::replace(&mut lock(&self.0.topology).seed_printed, true) {
            eprintln!(
                "tokio-rdma: to replay this run, use `Network::new({})`",
                self.seed()
            );
        }
    }
}

impl fmt::Debug for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Network")
            .field("seed", &self.seed())
            .finish()
    }
}

/// One host, from when it boots until it crashes.
#[derive(Clone)]
pub struct Host {
    network: Network,
    machine: Arc<Machine>,
}

impl Host {
    /// Its devices and connection manager.
    pub fn provider(&self) -> Arc<dyn Provider> {
        Arc::new(SimProvider(Arc::clone(&self.machine)))
    }

    /// The address of its first device.
    pub fn ip(&self) -> IpAddr {
        self.site().address(0)
    }

    /// The address of each of its devices.
    pub fn ips(&self) -> Vec<IpAddr> {
        self.site().addresses().collect()
    }

    /// Loses the next request that it sends, and all later ones of that connection.
    pub fn lose_next_request(&self) {
        self.arrange(|faults| faults.lose_request = true);
    }

    /// Loses the next reply to it, after the operation has run, and all later ones of that
    /// connection.
    pub fn lose_next_reply(&self) {
        self.arrange(|faults| faults.lose_reply = true);
    }

    /// Delays all that it sends from now on, by a year at most.
    pub fn set_delay(&self, delay: Duration) {
        self.arrange(|faults| faults.delay = delay.min(LONGEST_DELAY));
    }

    /// Delays the next request that it sends, and what follows it on that connection.
    pub fn delay_next_request(&self, delay: Duration) {
        self.arrange(|faults| faults.request_delay = delay.min(LONGEST_DELAY));
    }

    /// Delays the next reply to it, and what follows it on that connection.
    pub fn delay_next_reply(&self, delay: Duration) {
        self.arrange(|faults| faults.reply_delay = delay.min(LONGEST_DELAY));
    }

    /// Silences it for good, and tells nobody.
    pub fn crash(&self) {
        self.arrange(|faults| faults.crashed = true);
    }

    /// Crashes it if need be, and boots a new host with the same addresses and profile.
    #[must_use = "the old host stays dead"]
    pub fn restart(&self) -> Self {
        self.crash();
        let host = self
            .network
            .boot(self.site().number, self.site().profile.clone());
        self.network.0.wake_all();
        host
    }

    /// Pulls out a device, counted from 0. Its ids get `DeviceRemoval`, its completion queues fail,
    /// and what was posted never completes.
    ///
    /// # Panics
    ///
    /// If the host has no such device.
    pub fn remove_device(&self, index: usize) {
        let device = &self.site().devices()[index];
        if device.is_removed() {
            return;
        }
        device.remove();
        self.for_each_id(|State { connection, .. }| {
            if connection
                .device
                .as_ref()
                .is_some_and(|own| Arc::ptr_eq(own, device))
            {
                connection.lose_device();
            }
        });
        self.site().watchers.notify();
    }

    /// Removes a device if need be, and puts a new one with its name and address in its place.
    ///
    /// # Panics
    ///
    /// If the host has no such device.
    pub fn reset_device(&self, index: usize) {
        self.remove_device(index);
        self.site().replace_device(index, &self.network.0);
        self.site().watchers.notify();
        self.network.0.wake_all();
    }

    /// Takes one of its [addresses](Self::ips) from the device that has it, and gives it to the
    /// device at `index`, if any. No id gets an event.
    pub fn move_address(&self, ip: IpAddr, index: Option<usize>) {
        for (at, device) in self.site().devices().iter().enumerate() {
            let addresses = &mut lock(&device.port).addresses;
            addresses.retain(|&own| own != ip);
            addresses.extend((index == Some(at)).then_some(ip));
        }
        self.site().watchers.notify();
        self.network.0.wake_all();
    }

    /// Takes its ports down or brings them up, which raises `PORT_ERR` or `PORT_ACTIVE`.
    pub fn set_port_up(&self, up: bool) {
        if self.arrange(|faults| mem::replace(&mut faults.port_down, !up)) != up {
            return;
        }
        for device in self.site().devices() {
            lock(&device.port).active = up;
        }
        self.site().watchers.notify();
        let event = if up {
            AsyncEvent::PORT_ACTIVE
        } else {
            AsyncEvent::PORT_ERR
        };
        self.for_each_id(|State { connection, .. }| {
            if connection.queue_pair.is_some() {
                connection.port_is_down = !up;
                connection.events.push_back(CmEvent::Async(event));
            }
        });
        self.network.0.wake_all();
    }

    /// Fails each completion queue that a queue pair uses, which raises `CQ_ERR`.
    pub fn fail_completion_queues(&self) {
        self.for_each_id(|state| state.connection.fail_completion_queue());
    }

    /// Fails its next post with EIO, after the first half of the chain, rounded down.
    pub fn fail_next_post(&self) {
        self.arrange(|faults| faults.post = Some(PostFault::HalfWay));
    }

    /// Lets `requests` more be posted, and fails the post of the next with EIO.
    pub fn fail_post_after(&self, requests: usize) {
        self.arrange(|faults| faults.post = Some(PostFault::After(requests)));
    }

    /// Refuses to destroy the next queue pair, which then keeps all that was posted on it.
    pub fn fail_next_destroy(&self) {
        self.arrange(|faults| faults.fail_destroy = true);
    }

    /// Changes each request that it posts from now on, as a faulty provider would.
    pub fn distort_requests(&self, distort: fn(&mut Opcode)) {
        self.arrange(|faults| faults.distortion = Some(distort));
    }

    /// Completes the next request under the id of the one after it.
    pub fn misnumber_next_request(&self) {
        self.arrange(|faults| faults.misnumbers = true);
    }

    /// Accepts with these depths from now on, whatever was asked for and its own program says.
    pub fn grant_depths(&self, depths: Depths) {
        let depths = Depths {
            initiator_depth: depths.initiator_depth.min(254),
            responder_resources: depths.responder_resources.min(254),
        };
        self.arrange(|faults| faults.granted = Some(depths));
    }

    /// Leaves these access flags off the queue pairs that it connects from now on.
    pub fn withhold_rights(&self, rights: Access) {
        self.arrange(|faults| faults.withheld = Some(rights));
    }

    /// Ignores one fence flag: the `nth` that it posts from now on, counted from 0.
    #[doc(hidden)]
    pub fn ignore_fence(&self, nth: usize) {
        self.arrange(|faults| faults.ignored_fence = Some(nth));
    }

    /// Lets `requests` more be posted, and ends the next with `status`, without sending it.
    #[doc(hidden)]
    pub fn inject_status(&self, requests: usize, status: Status) {
        self.arrange(|faults| faults.status = Some((requests, status)));
    }

    /// Gives an event to each id that has a sink and that `ids` picks, and changes nothing else.
    #[doc(hidden)]
    pub fn inject_event(&self, ids: Ids, event: impl Fn() -> CmEvent) {
        self.for_each_id(
            |State {
                 connection, sink, ..
             }| {
                let listens = connection.phase() == crate::engine::Phase::Listening;
                if sink.is_some() && (ids == Ids::All || listens == (ids == Ids::Listeners)) {
                    connection.events.push_back(event());
                }
            },
        );
    }

    /// What it has done since it booted.
    #[doc(hidden)]
    pub fn counters(&self) -> Counters {
        *lock(&self.site().rig.counters)
    }

    /// Starts a new [`journal`](Self::journal).
    #[doc(hidden)]
    pub fn keep_journal(&self) {
        *lock(&self.site().rig.journal) = Some(Journal::default());
    }

    /// What its devices were given since [`keep_journal`](Self::keep_journal).
    #[doc(hidden)]
    pub fn journal(&self) -> Journal {
        lock(&self.site().rig.journal).clone().unwrap_or_default()
    }

    fn site(&self) -> &Site {
        &self.machine.site
    }

    fn arrange<T>(&self, change: impl FnOnce(&mut Faults) -> T) -> T {
        change(&mut self.site().faults())
    }

    fn for_each_id(&self, change: impl Fn(&mut State<Machine>)) {
        for node in self.site().nodes() {
            node.change(&change);
        }
    }
}

impl fmt::Debug for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Host").field(&self.ip()).finish()
    }
}

/// Some of a host's ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ids {
    /// Every one.
    All,
    /// Those that listen.
    Listeners,
    /// Those that do not.
    Connections,
}
