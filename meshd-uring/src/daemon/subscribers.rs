//! Telling clients of changes of view, so that none has to poll the status.

use mesh_core::status::MemberState;
use mesh_core::{MemberId, MemberSet, ViewId};
use meshd_client::control::protocol::Subscribe;
use meshd_node::ring::Socket;

use super::Daemon;
use super::clients::{Client, Purpose};

/// A change of view spells the status out for each, all in one turn.
pub(super) const MAX_SUBSCRIBERS: usize = 32;

/// What a subscriber has been told.
pub(super) struct Subscriber {
    links: Links,
    detail: Detail,
}

/// It costs so little that every turn compares it.
#[derive(Clone, Copy, PartialEq)]
struct Links {
    view: Option<(ViewId, MemberSet)>,
    has_quorum: bool,
    linked: MemberSet,
}

/// It changes with time alone, and only the upkeep compares it.
#[derive(Clone, Copy, PartialEq)]
struct Detail {
    absent: MemberSet,
    waiting_for: Option<MemberId>,
}

impl Daemon {
    fn links(&self) -> Links {
        let core = &self.engine.links.core;
        Links { view: core.view(), has_quorum: core.has_quorum(), linked: core.linked() }
    }

    fn detail(&self) -> Detail {
        let (now, core) = (self.engine.now, &self.engine.links.core);
        let is_absent = |&member: &MemberId| core.member_state(now, member) == MemberState::Absent;
        let absent = self.roster.members().iter().filter(is_absent).collect();
        Detail { absent, waiting_for: core.waiting_for(now) }
    }

    pub(super) fn send_view(&mut self, socket: &Socket) -> Subscriber {
        self.reply::<Subscribe>(socket, &Some(self.status()));
        Subscriber { links: self.links(), detail: self.detail() }
    }

    /// It does nothing for any other kind of client.
    pub(super) fn update_subscriber(&mut self, number: usize, is_upkeep: bool) {
        let Some(Client { purpose: Purpose::Subscriber(told), .. }) = &self.clients[number] else {
            return;
        };
        let has_news = told.links != self.links() || is_upkeep && told.detail != self.detail();
        let Some(mut client) = self.clients[number].take_if(|_| has_news || is_upkeep) else {
            return;
        };
        // One that does not read gets the latest once it does.
        if self.engine.links.ring.is_flushed(&client.socket) {
            if has_news {
                client.purpose = Purpose::Subscriber(self.send_view(&client.socket));
            } else {
                self.reply::<Subscribe>(&client.socket, &None);
            }
        }
        self.clients[number] = Some(client);
    }
}
