//! Scripts: at this time, this happens to a connection, and the connector says that.

mod host;

use core::time::Duration;

use super::{ConnectionId, End, MAX_CALLERS, Stage};
use crate::secure::Lane::{Bulk, Round};
use crate::status::MemberState;
use crate::{Incarnation, Join, Refusal};
use host::{DEAD_TIME, Host, id};

const MS: Duration = Duration::from_millis(1);
const SECOND: Duration = Duration::from_secs(1);

/// Member 0 with the round link that member 1 dialled, and member 1. They share a view.
fn pair() -> (Host, ConnectionId, Host) {
    let (mut host, mut other) = (Host::new(0), Host::new(1));
    let (link, far_end) = (host.secured_caller(Round), other.secured_dial(Round));
    assert!(host.links(link) && other.links(far_end));
    host.talk(&mut other);
    assert_eq!(host.core.member_state(host.now, host.peer), MemberState::Up);
    (host, link, other)
}

#[test]
fn a_dial_sends_its_join_first_and_a_bulk_link_follows() {
    let mut host = Host::new(0);
    let link = host.dial().unwrap().id;
    assert_eq!((host.connector.stage(link), host.dial()), (Stage::Connecting, None));
    host.connector.handle_connected(&host.core, host.now, link);
    assert_eq!((host.connector.stage(link), host.sent_join(link)), (Stage::Handshake, None));
    host.connector.handle_secured(&host.core, host.now, link, Round);
    assert_eq!(host.sent_join(link), Some(host.core.greeting(id(1))));
    assert!(!host.is_linked() && host.links(link) && host.is_linked());
    assert_eq!(host.sent_join(link), None);

    let bulk = host.secured_dial(Bulk);
    assert!(host.links(bulk));
    assert_eq!((host.dial(), host.closed()), (None, vec![]));
}

#[test]
fn a_caller_is_answered_after_its_join_and_dials_the_bulk_link_itself() {
    let mut host = Host::new(0);
    let (early, link) = (host.secured_caller(Bulk), host.secured_caller(Round));
    assert!(!host.links(early));
    assert_eq!((host.closed(), host.sent_join(link)), (vec![early], None));
    assert!(host.links(link));
    assert_eq!((host.sent_join(link), host.dial()), (Some(host.core.greeting(id(1))), None));
    let bulk = host.secured_caller(Bulk);
    assert!(host.links(bulk));
}

#[test]
fn a_small_member_neither_dials_a_bulk_link_nor_is_dialled_for_one() {
    for (mut host, peer) in [(Host::small(0), Host::new(1)), (Host::new(0), Host::small(1))] {
        let link = host.secured_dial(Round);
        assert_eq!(host.receive(link, &peer.core.greeting(id(0))), Ok(Some(Round)));
        assert_eq!(host.dial(), None);
    }
}

#[test]
fn of_crossed_dials_both_ends_keep_the_higher_ids_in_any_order() {
    for index in [0, 1] {
        for dial_is_first in [false, true] {
            let mut host = Host::new(index);
            let (dial, caller) = (host.secured_dial(Round), host.secured_caller(Round));
            for connection in if dial_is_first { [dial, caller] } else { [caller, dial] } {
                host.wait(MS);
                host.links(connection);
            }
            let (kept, lost) = if index == 1 { (dial, caller) } else { (caller, dial) };
            assert_eq!((host.connector.stage(kept), host.closed()), (Stage::Linked, vec![lost]));
            assert!(host.is_linked());
        }
    }
}

#[test]
fn a_later_call_replaces_both_links_even_at_the_higher_id() {
    let mut host = Host::new(1);
    let links = [Round, Bulk].map(|lane| {
        let link = host.secured_dial(lane);
        assert!(host.links(link));
        link
    });
    host.wait(MS);
    let caller = host.secured_caller(Round);
    assert!(host.links(caller));
    assert_eq!((host.closed(), host.dial()), (links.into(), None));
}

#[test]
fn either_links_end_breaks_both_and_a_refused_redial_is_a_loss() {
    for ended in [0, 1] {
        let (mut host, round, _) = pair();
        let links = [round, host.secured_caller(Bulk)];
        assert!(host.links(links[1]));
        assert_eq!(host.end(links[ended], End::Broken), links);
        assert_eq!((host.is_linked(), host.next_wait()), (false, Duration::ZERO));
        assert_eq!(host.core.member_state(host.now, id(1)), MemberState::Up);
        host.fail_dial(End::Refused);
        assert_eq!(host.core.member_state(host.now, id(1)), MemberState::Absent);
    }
}

#[test]
fn the_back_off_doubles_up_to_a_quarter_of_the_dead_time_until_a_link_forms() {
    let mut host = Host::new(0);
    for doublings in 0..12 {
        assert_eq!(host.fail_dial(End::Broken), (MS / 4 * (1 << doublings)).min(DEAD_TIME / 4));
        assert_eq!(host.dial(), None);
    }
    let link = host.secured_caller(Round);
    assert!(host.links(link));
    host.end(link, End::Broken);
    assert_eq!(host.fail_dial(End::Broken), MS / 4);
}

#[test]
fn a_closed_port_is_left_alone_for_long_unless_we_may_have_no_listener() {
    let waits = |mut host: Host| [(); 3].map(|()| host.fail_dial(End::Refused));
    assert_eq!(waits(Host::new(0)), [DEAD_TIME, 2 * DEAD_TIME, 2 * DEAD_TIME]);
    assert_eq!(waits(Host::small(0)), [MS / 4, MS / 2, MS]);
}

#[test]
fn a_peer_is_lost_only_if_it_refuses_at_every_address_in_reach() {
    for (ends, is_lost) in [
        ([End::Refused, End::Refused], true),
        ([End::NoRoute, End::Refused], true),
        ([End::Refused, End::Broken], false),
        ([End::NoRoute, End::NoRoute], false),
    ] {
        let (mut host, link, _) = pair();
        host.connector.set_addresses(id(1), 2);
        host.end(link, End::Broken);
        for (address, end) in ends.into_iter().enumerate() {
            assert_eq!(host.core.member_state(host.now, id(1)), MemberState::Up);
            let dial = host.dial().unwrap();
            assert_eq!(dial.address, address);
            host.end(dial.id, end);
        }
        assert_eq!(host.core.member_state(host.now, id(1)) == MemberState::Absent, is_lost);
        assert_eq!(host.next_wait() >= DEAD_TIME, is_lost);
    }
}

#[test]
fn a_connect_has_an_eighth_of_the_dead_time_and_the_whole_opening_all_of_it() {
    for (is_taken, allowed) in [(false, DEAD_TIME / 8), (true, DEAD_TIME)] {
        let mut host = Host::new(0);
        let dial = if is_taken { host.secured_dial(Round) } else { host.dial().unwrap().id };
        assert_eq!(host.next_wait(), allowed);
        host.wait(allowed - MS);
        assert_eq!(host.closed(), []);
        host.wait(MS);
        assert_eq!((host.closed(), host.next_wait()), (vec![dial], MS / 4));
    }
}

#[test]
fn time_for_which_we_are_held_up_counts_against_no_connection() {
    let mut host = Host::new(0);
    host.secured_dial(Round);
    host.connector.handle_delay(5 * DEAD_TIME);
    host.wait(5 * DEAD_TIME);
    assert_eq!((host.closed(), host.next_wait()), (vec![], DEAD_TIME));
}

#[test]
fn a_suspect_is_dialled_beside_its_link_which_closes_at_the_dead_time() {
    let (mut host, link, _) = pair();
    host.wait(DEAD_TIME / 4);
    assert_eq!(host.dial(), None);
    host.wait(DEAD_TIME / 4);
    let dial = host.secured_dial(Round);
    assert_eq!((host.connector.stage(dial), host.closed()), (Stage::AwaitingJoin, vec![]));
    host.wait(DEAD_TIME / 2);
    assert_eq!((host.closed(), host.is_linked()), (vec![link], false));
}

#[test]
fn a_dial_to_a_suspect_that_speaks_again_is_given_up() {
    let (mut host, link, mut other) = pair();
    host.wait(DEAD_TIME / 2);
    let dial = host.dial().unwrap().id;
    host.talk(&mut other);
    host.connector.handle_connected(&host.core, host.now, dial);
    assert_eq!((host.closed(), host.connector.stage(link)), (vec![dial], Stage::Linked));
}

#[test]
fn a_refused_caller_is_told_why_and_the_link_stays() {
    let (mut host, link, _) = pair();
    let caller = host.secured_caller(Round);
    let impostor = Join { incarnation: Incarnation(9), ..host.peers_join() };
    assert_eq!((host.receive(caller, &impostor), host.closed()), (Err(Refusal::IdTaken), vec![]));
    assert_eq!(host.sent_join(caller).unwrap().refusal, Some(Refusal::IdTaken));
    assert_eq!((host.closed(), host.connector.stage(link)), (vec![caller], Stage::Linked));
}

#[test]
fn a_disagreement_puts_the_next_dial_off_for_a_second() {
    let mut host = Host::new(0);
    let dial = host.secured_dial(Round);
    let answer = Join { refusal: Some(Refusal::Rules), ..host.peers_join() };
    assert_eq!(host.receive(dial, &answer), Err(Refusal::Rules));
    assert_eq!((host.closed(), host.next_wait()), (vec![dial], SECOND));

    let (mut host, link, _) = pair();
    assert_eq!((host.end(link, End::Disagreed), host.next_wait()), (vec![link], SECOND));
}

#[test]
fn the_longest_mute_caller_makes_way_for_a_new_one() {
    let mut host = Host::new(0);
    host.secured_caller(Round);
    let mut call = || {
        host.wait(MS);
        (host.connector.handle_caller(host.now).unwrap(), host.closed())
    };
    let mute = Vec::from_iter((1..MAX_CALLERS).map(|_| call()));
    assert!(mute.iter().all(|(_, closed)| closed.is_empty()));
    assert_eq!([call().1, call().1], [[mute[0].0], [mute[1].0]]);
}

#[test]
fn a_small_members_callers_leave_room_for_its_dials() {
    let mut host = Host::small(0);
    assert!(host.connector.handle_caller(host.now).is_some());
    assert_eq!(host.connector.handle_caller(host.now), None);
    assert!(host.dial().is_some());
}

#[test]
fn a_member_that_leaves_keeps_its_links_and_makes_no_more() {
    let (mut host, link, _) = pair();
    let caller = host.secured_caller(Bulk);
    host.connector.handle_leaving();
    assert_eq!((host.closed(), host.is_linked()), (vec![caller], true));
    host.end(link, End::Broken);
    assert_eq!((host.dial(), host.connector.handle_caller(host.now)), (None, None));
}
