//! One round of one connection: some of its work is done, and some of its frames arrive.

use std::collections::VecDeque;
use std::mem;
use std::sync::{Arc, Weak};
use std::task::Wake;
use std::time::Instant;

use fastrand::Rng;

use super::machine::{Machine, Membership};
use super::site::{Binding, Site};
use crate::engine::{Connection, Phase};
use crate::lock;
use crate::node::{Node, State};
use crate::wire::{Answer, Frame, Request, Response};

/// A connection sends no more while this many bytes are on their way.
const WINDOW: usize = 256 * 1024;

pub(super) struct SimLink {
    pub(super) binding: Option<Binding>,
    /// Known once the request has reached a listener.
    peer: Option<Peer>,
    /// The frames that it has sent and that have not arrived. While the path is cut, they stand
    /// for what a card would retransmit.
    wire: VecDeque<Packet>,
    bytes_on_wire: usize,
    loses_requests: bool,
    loses_replies: bool,
    _membership: Membership,
}

struct Peer {
    node: Weak<Node<Machine>>,
    site: Arc<Site>,
}

struct Packet {
    frame: Vec<u8>,
    due: Instant,
}

impl SimLink {
    pub(super) fn new(membership: Membership) -> Self {
        Self {
            binding: None,
            peer: None,
            wire: VecDeque::new(),
            bytes_on_wire: 0,
            loses_requests: false,
            loses_replies: false,
            _membership: membership,
        }
    }

    fn retain(&mut self, keep: impl Fn(&Packet) -> bool) {
        self.wire.retain(keep);
        self.bytes_on_wire = self.wire.iter().map(|packet| packet.frame.len()).sum();
    }

    /// Puts the connection's frames on the wire.
    fn fill(&mut self, connection: &mut Connection, site: &Site, now: Instant) {
        let mut frame = Vec::new();
        while self.bytes_on_wire < WINDOW && connection.transmit(&mut frame) {
            let mut delay = site.faults().delay;
            match (Frame::decode(&frame), &self.peer) {
                (Ok(Frame::Request(request)), _) => {
                    if !self.loses_requests && matches!(request, Request::Start { .. }) {
                        let mut faults = site.faults();
                        self.loses_requests = mem::take(&mut faults.lose_request);
                        delay += mem::take(&mut faults.request_delay);
                    }
                    if self.loses_requests {
                        frame.clear();
                        continue;
                    }
                }
                (Ok(Frame::Response(_)), Some(peer)) => {
                    delay += mem::take(&mut peer.site.faults().reply_delay);
                }
                _ => {}
            }
            self.bytes_on_wire += frame.len();
            self.wire.push_back(Packet {
                frame: mem::take(&mut frame),
                due: now + delay,
            });
        }
    }

    /// Takes off the wire all that is due, or only the first few.
    fn take_due(&mut self, rng: &mut Rng, now: Instant) -> Vec<Packet> {
        let due = self
            .wire
            .iter()
            .take_while(|packet| packet.due <= now)
            .count();
        let count = if due > 1 && rng.u8(..4) == 0 {
            rng.u32(1..due as u32) as usize
        } else {
            due
        };
        let taken = self.wire.drain(..count);
        taken
            .inspect(|packet| self.bytes_on_wire -= packet.frame.len())
            .collect()
    }

    fn loses(&mut self, frame: Frame<'_>, site: &Site) -> bool {
        let Frame::Response(Response { answer, .. }) = frame else {
            return false;
        };
        let has_run = !matches!(answer, Answer::NotReady(_) | Answer::Refused(_));
        self.loses_replies =
            self.loses_replies || (has_run && mem::take(&mut site.faults().lose_reply));
        self.loses_replies
    }
}

/// Frames that have reached the other host.
struct Arrival {
    packets: Vec<Packet>,
    at: Arc<Node<Machine>>,
    /// The listener that they go to, if they hold a connection's request.
    listener: Option<Arc<Node<Machine>>>,
}

impl Node<Machine> {
    pub(super) fn round(self: &Arc<Self>, rng: &mut Rng, now: Instant) {
        self.unschedule();
        let site = &self.carrier.site;
        let arrival = self.with(|state| {
            let alive = !site.faults().crashed;
            if alive && state.connection.has_deferred() {
                let most = if rng.u8(..4) == 0 { 32 } else { 1 };
                (0..rng.u8(..=most)).for_each(|_| state.connection.advance(rng));
            }
            state.connection.expire(now);
            state.link.fill(&mut state.connection, site, now);

            let was_full = state.link.bytes_on_wire >= WINDOW;
            let (arrival, next_due) = match self.open_path(state) {
                Some(far) => {
                    let arrival = self.carry(state, &far, rng, now);
                    (arrival, state.link.wire.front().map(|packet| packet.due))
                }
                None => (None, None),
            };
            if next_due.is_some_and(|due| due <= now)
                || (was_full && state.link.bytes_on_wire < WINDOW)
                || (alive && state.connection.has_deferred())
            {
                self.wake_by_ref();
            }
            let deadline = state.connection.deadline(now).into_iter();
            let deadline = deadline.chain(next_due.filter(|&due| due > now)).min();
            let over = state.connection.phase() == Phase::Closed && state.alarm != deadline;
            if over || state.alarm_misses(deadline) {
                lock(&self.carrier.fabric.agenda)
                    .timers
                    .set(self, state, deadline);
            }
            arrival
        });
        if let Some(arrival) = arrival {
            arrival.land(self, now);
        }
        self.deliver_events();
    }

    /// The host at the far end, if there are frames for it and they can get there.
    fn open_path(
        &self,
        State {
            connection, link, ..
        }: &mut State<Machine>,
    ) -> Option<Arc<Site>> {
        link.wire.front()?;
        let (near, address) = (&self.carrier.site, connection.peer?.ip());
        let topology = lock(&self.carrier.fabric.topology);
        let far = match &link.peer {
            Some(peer) => Arc::clone(&peer.site),
            None => Arc::clone(topology.sites.get(&address)?),
        };
        let cut = topology.partitions.contains(&near.pair_with(&far));
        drop(topology);
        let has_device = connection
            .device
            .as_ref()
            .is_some_and(|device| !device.is_removed());
        if !cut
            && has_device
            && near.is_on_line()
            && far.is_on_line()
            && far.device_at(address).is_some()
        {
            return Some(far);
        }
        // Nothing is sent again for an id or a queue pair that is finished.
        if connection.phase() == Phase::Closed {
            link.retain(|_| false);
        } else if !connection.retransmits() {
            link.retain(|packet| matches!(Frame::decode(&packet.frame), Ok(Frame::Control(_))));
        }
        None
    }

    fn carry(
        self: &Arc<Self>,
        State {
            connection, link, ..
        }: &mut State<Machine>,
        far: &Arc<Site>,
        rng: &mut Rng,
        now: Instant,
    ) -> Option<Arrival> {
        let packets = link.take_due(rng, now);
        packets.first()?;
        if let Some(peer) = &link.peer {
            return Some(Arrival {
                packets,
                at: peer.node.upgrade()?,
                listener: None,
            });
        }
        let (from, to) = (connection.local?, connection.peer?);
        let Some(listener) = far.listener_at(to) else {
            link.retain(|_| false);
            connection.abort(libc::ECONNREFUSED);
            return None;
        };
        let device = far.device_at(to.ip())?;
        let at = listener
            .carrier
            .node(Connection::incoming(device, to, from));
        link.peer = Some(Peer {
            node: Arc::downgrade(&at),
            site: Arc::clone(far),
        });
        Some(Arrival {
            packets,
            at,
            listener: Some(listener),
        })
    }
}

impl Arrival {
    fn land(self, from: &Arc<Node<Machine>>, now: Instant) {
        let site = &self.at.carrier.site;
        let request = self.at.change(
            |State {
                 connection, link, ..
             }| {
                link.peer.get_or_insert_with(|| Peer {
                    node: Arc::downgrade(from),
                    site: Arc::clone(&from.carrier.site),
                });
                let received = self.packets.iter().try_for_each(|packet| {
                    let frame = Frame::decode(&packet.frame)?;
                    if link.loses(frame, site) {
                        Ok(())
                    } else {
                        connection.receive(frame)
                    }
                });
                if let Err(violation) = received {
                    tracing::warn!("closing a connection: {violation}");
                    connection.abort(libc::EPROTO);
                }
                // As on a card, the acknowledgement has left before the program sees the completion.
                link.fill(connection, site, now);
                connection
                    .request
                    .take()
                    .filter(|_| connection.phase() == Phase::Requested)
            },
        );
        if let Some(greeting) = request {
            self.at.announce(self.listener, greeting);
        }
    }
}
