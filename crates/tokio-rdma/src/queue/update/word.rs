//! The updates of one word that are under way on a connection, as a state machine without I/O.

use std::mem;
use std::task::Waker;

use slab::Slab;

use crate::base::error::Outcome;
use crate::queue::Deferred;
use crate::queue::send::Wave;

/// An index into a word's members.
pub(super) type MemberId = usize;

#[derive(Debug)]
struct Member {
    stage: Stage,
    waker: Option<Waker>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    /// It has to run its closure.
    Computing,
    /// It waits to learn the word's value.
    Uninformed,
    /// Its change is part of the group that is forming, or of the one that has been sent.
    Forming,
    Sent,
    /// Its future has been dropped, after its group was sent.
    Abandoned,
    /// It has been woken as part of a wave, to run its closure again. `seen` is a value that the
    /// word has had since the member began.
    Restarted {
        wave: u64,
        seen: Option<u64>,
    },
    Ended {
        wave: u64,
        result: Result<(), Outcome>,
    },
}

/// What a member does next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Next {
    /// It runs its closure on `input`, and [joins](WordUpdates::join). If the closure would leave `seen`
    /// as it is, the member can end with that value instead.
    Compute {
        input: u64,
        seen: Option<u64>,
    },
    /// It will be woken.
    Wait,
    /// Another member has reserved the next place, so this one must yield and ask again.
    Yield,
    End(Result<(), Outcome>),
}

/// What the word's task does next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TaskStep {
    /// Members have been woken and are still coming back.
    Yield,
    /// None of the members that have to start again is back. The task waits one timer tick for them,
    /// and leaves the gate open or closed as it was.
    Await,
    Load,
    Swap {
        expected: u64,
        new: u64,
    },
    End,
}

/// The values before and after the group that is forming.
#[derive(Clone, Copy, Debug)]
struct Change {
    expected: u64,
    new: u64,
}

#[derive(Debug, Default)]
pub(super) struct WordUpdates {
    members: Slab<Member>,
    /// It is absent while the word's value is unknown, and then `forming` holds the uninformed.
    change: Option<Change>,
    /// The members of the next group, in order. It is built on the success of the sent one.
    forming: Vec<MemberId>,
    sent: Vec<MemberId>,
    /// A member whose closure keeps being overtaken by those of other threads.
    reserved_by: Option<MemberId>,
    wave: Wave,
    /// How many members have to run their closures, and whether the task has yet to wait for them.
    members_to_come: usize,
    should_await: bool,
}

impl WordUpdates {
    pub(super) fn add_member(&mut self) -> MemberId {
        self.members_to_come += 1;
        self.members.insert(Member {
            stage: Stage::Computing,
            waker: None,
        })
    }

    /// Whether the task has a group to send, or a value to load.
    pub(super) fn has_work(&self) -> bool {
        !self.forming.is_empty()
    }

    /// Takes `value` as the word's, unless a value is known or being loaded.
    pub(super) fn suggest(&mut self, value: u64) {
        if self.change.is_none() && self.forming.is_empty() {
            self.change = Some(Change {
                expected: value,
                new: value,
            });
        }
    }

    /// With `reserve`, no other member can join before this one has.
    #[inline]
    pub(super) fn next(
        &mut self,
        id: MemberId,
        reserve: bool,
        waker: &Waker,
        deferred: &mut Deferred,
    ) -> Next {
        let member = &mut self.members[id];
        let seen = match member.stage {
            Stage::Ended { result, .. } => return Next::End(result),
            Stage::Restarted { .. } | Stage::Computing
                if self.reserved_by.is_some_and(|by| by != id) =>
            {
                return Next::Yield;
            }
            Stage::Restarted { wave, seen } => {
                self.wave.leave(wave);
                member.stage = Stage::Computing;
                seen
            }
            _ => None,
        };
        if member.stage == Stage::Computing {
            if let Some(Change { new: input, .. }) = self.change {
                self.reserved_by = reserve.then_some(id);
                return Next::Compute { input, seen };
            }
            member.stage = Stage::Uninformed;
            self.members_to_come -= 1;
            self.forming.push(id);
        }
        if !member
            .waker
            .as_ref()
            .is_some_and(|known| known.will_wake(waker))
        {
            deferred.discard_waker(member.waker.replace(waker.clone()));
        }
        Next::Wait
    }

    /// Adds a member's change to the group, unless the group's value is no longer its `input`.
    #[inline]
    pub(super) fn join(&mut self, id: MemberId, input: u64, output: u64) {
        self.reserved_by.take_if(|by| *by == id);
        if let Some(change) = &mut self.change
            && change.new == input
            && self.reserved_by.is_none()
        {
            change.new = output;
            self.members[id].stage = Stage::Forming;
            self.members_to_come -= 1;
            self.forming.push(id);
        }
    }

    /// Takes a member out. True if its group has been sent, and should be withdrawn if it still can.
    #[inline]
    pub(super) fn remove(&mut self, id: MemberId, deferred: &mut Deferred) -> bool {
        self.reserved_by.take_if(|by| *by == id);
        let member = &mut self.members[id];
        if member.waker.is_some() {
            deferred.discard_waker(member.waker.take());
        }
        let stage = mem::replace(&mut member.stage, Stage::Abandoned);
        self.members_to_come -=
            usize::from(matches!(stage, Stage::Computing | Stage::Restarted { .. }));
        match stage {
            Stage::Sent => return true,
            // It stays in the list until the value comes, so that leaving takes no search.
            Stage::Uninformed => {}
            // The changes after its own were computed from it.
            Stage::Forming => {
                self.restart_forming(self.change.map(|change| change.expected), deferred)
            }
            Stage::Restarted { wave, .. } | Stage::Ended { wave, .. } => {
                self.wave.leave(wave);
                self.members.remove(id);
            }
            Stage::Computing | Stage::Abandoned => drop(self.members.remove(id)),
        }
        false
    }

    /// Decides the task's next step. After a `Load` or a `Swap`, it must report what came of it.
    pub(super) fn step(&mut self) -> TaskStep {
        debug_assert!(self.sent.is_empty());
        if self.wave.should_delay_post() {
            return TaskStep::Yield;
        }
        let are_members_to_come = self.members_to_come > 0;
        match &mut self.change {
            _ if self.forming.is_empty() && are_members_to_come => {
                match mem::take(&mut self.should_await) {
                    true => TaskStep::Await,
                    false => TaskStep::End,
                }
            }
            // The value would be stale by the time that the next member came.
            _ if self.forming.is_empty() => {
                self.change = None;
                TaskStep::End
            }
            None => TaskStep::Load,
            Some(change) => {
                mem::swap(&mut self.sent, &mut self.forming);
                self.sent
                    .iter()
                    .for_each(|&id| self.members[id].stage = Stage::Sent);
                let expected = mem::replace(&mut change.expected, change.new);
                TaskStep::Swap {
                    expected,
                    new: change.new,
                }
            }
        }
    }

    /// The sent group has taken effect.
    pub(super) fn commit(&mut self, deferred: &mut Deferred) {
        let (wave, result) = (self.wave.number(), Ok(()));
        self.wake_group(Group::Sent, Stage::Ended { wave, result }, deferred);
    }

    /// Every member starts again from `value`. If the sent group missed, it `saw` that value.
    pub(super) fn restart(&mut self, value: u64, saw: bool, deferred: &mut Deferred) {
        let (wave, seen) = (self.wave.number(), saw.then_some(value));
        self.wake_group(Group::Sent, Stage::Restarted { wave, seen }, deferred);
        self.restart_forming(Some(value), deferred);
    }

    /// These members may have begun after the word had `value`, so they have not seen it.
    fn restart_forming(&mut self, value: Option<u64>, deferred: &mut Deferred) {
        self.change = value.map(|value| Change {
            expected: value,
            new: value,
        });
        self.should_await = true;
        let (wave, seen) = (self.wave.number(), None);
        self.wake_group(Group::Forming, Stage::Restarted { wave, seen }, deferred);
    }

    /// Fails the sent group with `outcome`, and the forming one as not applied.
    pub(super) fn fail(&mut self, outcome: Outcome, deferred: &mut Deferred) {
        self.change = None;
        for (group, outcome) in [
            (Group::Sent, outcome),
            (Group::Forming, Outcome::NotApplied),
        ] {
            let (wave, result) = (self.wave.number(), Err(outcome));
            self.wake_group(group, Stage::Ended { wave, result }, deferred);
        }
    }

    /// Empties `group`, and wakes its members to find `stage`.
    fn wake_group(&mut self, group: Group, stage: Stage, deferred: &mut Deferred) {
        let group = match group {
            Group::Forming => &mut self.forming,
            Group::Sent => &mut self.sent,
        };
        for id in group.drain(..) {
            let member = &mut self.members[id];
            if member.stage == Stage::Abandoned {
                self.members.remove(id);
                continue;
            }
            member.stage = stage;
            self.members_to_come += usize::from(matches!(stage, Stage::Restarted { .. }));
            self.wave.grow(1);
            if let Some(waker) = member.waker.take() {
                deferred.wake(waker);
            }
        }
    }
}

#[derive(Clone, Copy, Debug)]
enum Group {
    Forming,
    Sent,
}
