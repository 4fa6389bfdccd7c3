//! What the loop makes of each thing that a daemon can do. Each script runs on both backends.

use mesh_core::Operation;
use mesh_core::mailbox::{Reply, ReplyKind};

use super::fleet::{Fleet, Places, assert_same};
use super::{assert_refused, data, on_cpu};
use crate::programs::backend::Outcome;
use crate::programs::backend::records::PROGRAM_STATE;

macro_rules! scripts {
    ($($script:ident),* $(,)?) => {
        #[cfg(feature = "cuda")]
        pub(super) const SCRIPTS: &[fn(Places)] = &[$($script),*];
        mod cpu {
            $(#[test] fn $script() { super::$script(super::on_cpu) })*
        }
    };
}

scripts![
    any_number_of_members_gives_the_same_bits,
    a_step_that_lacks_a_share_is_repeated,
    a_loss_before_the_first_step_costs_one_round,
    a_newcomer_takes_the_state_and_then_a_share,
    a_restarted_member_takes_up_its_old_share,
    a_newcomer_at_the_closing_round_has_the_output,
    an_evicted_member_drops_a_result_that_was_not_stable,
    an_evicted_member_can_resume_with_its_own_state,
    a_large_state_is_copied_out_only_when_it_is_wanted,
    the_daemons_death_is_an_error,
    a_mismatch_names_the_culprits,
    differing_states_are_named_once_all_have_the_digests,
    a_result_that_is_too_long_ends_the_loop_once_all_know,
    progress_counts_applied_steps,
];

fn digits(places: Places, ids: &[usize]) -> Fleet {
    Fleet::kmeans(&data("digits.csv"), "k=10", places, ids)
}

fn undisturbed() -> Outcome {
    digits(on_cpu, &[1]).finish()
}

/// One round to learn who is there, one for each step, and the comparison.
fn assert_finishes(mut fleet: Fleet, extra_rounds: u64) {
    let outcome = fleet.finish();
    assert_same(&outcome, &undisturbed());
    assert_eq!(fleet.rounds, 1 + outcome.steps + 1 + extra_rounds);
}

fn any_number_of_members_gives_the_same_bits(places: Places) {
    for ids in [&[0][..], &[0, 1], &[1, 2, 63], &[0, 1, 2, 3, 4]] {
        assert_finishes(digits(places, ids), 0);
    }
}

fn a_step_that_lacks_a_share_is_repeated(places: Places) {
    let mut fleet = digits(places, &[0, 1, 2]);
    fleet.play(4);
    fleet.kill(0).unwrap_err();
    fleet.play(3);
    fleet.kill(2).unwrap_err();
    assert_finishes(fleet, 2);
}

fn a_loss_before_the_first_step_costs_one_round(places: Places) {
    let mut fleet = digits(places, &[0, 1]);
    fleet.play(1);
    fleet.kill(1).unwrap_err();
    assert_finishes(fleet, 1);
}

fn a_newcomer_takes_the_state_and_then_a_share(places: Places) {
    let mut fleet = digits(places, &[1, 3]);
    fleet.play(5);
    fleet.start(2);
    fleet.hand_over(3, 2);
    fleet.play(3);
    fleet.kill(1).unwrap_err();
    fleet.kill(3).unwrap_err();
    assert_finishes(fleet, 2);
}

fn a_restarted_member_takes_up_its_old_share(places: Places) {
    let mut fleet = digits(places, &[0, 1]);
    fleet.play(5);
    fleet.kill(1).unwrap_err();
    fleet.start(1);
    fleet.hand_over(0, 1);
    assert_finishes(fleet, 0);
}

fn a_newcomer_at_the_closing_round_has_the_output(places: Places) {
    let mut fleet = digits(places, &[0]);
    fleet.play_to_comparison();
    fleet.start(1);
    fleet.hand_over(0, 1);
    assert_finishes(fleet, 0);
}

fn an_evicted_member_drops_a_result_that_was_not_stable(places: Places) {
    let mut fleet = digits(places, &[0, 1]);
    fleet.play(3);
    // Each side of a split reshares, and then steps on alone: member 1 the further.
    (0..2).for_each(|_| fleet.round_among(&[0]));
    (0..5).for_each(|_| fleet.round_among(&[1]));
    fleet.tell(1, ReplyKind::Evicted, 0);
    fleet.hand_over(0, 1);
    assert_finishes(fleet, 1 + 5 + 1);
}

fn an_evicted_member_can_resume_with_its_own_state(places: Places) {
    let mut fleet = digits(places, &[0]);
    fleet.play(4);
    fleet.tell(0, ReplyKind::Evicted, 0);
    fleet.enter(0);
    fleet.play_to_comparison();
    fleet.tell(0, ReplyKind::Evicted, 0);
    fleet.enter(0);
    assert_finishes(fleet, 0);
}

fn a_large_state_is_copied_out_only_when_it_is_wanted(places: Places) {
    let mut fleet = digits(places, &[0]);
    fleet.play(3);
    let before = fleet.state(0);
    fleet.play(2);
    assert!(fleet.state_in_mailbox(0)[PROGRAM_STATE..] == before[PROGRAM_STATE..]);
    assert!(fleet.state(0)[PROGRAM_STATE..] != before[PROGRAM_STATE..]);
    fleet.play(2);
    fleet.start(1);
    fleet.hand_over(0, 1);
    fleet.kill(0).unwrap_err();
    assert_finishes(fleet, 1);
}

fn the_daemons_death_is_an_error(places: Places) {
    let mut fleet = digits(places, &[0]);
    fleet.start(1);
    assert_refused(fleet.kill(1), "the daemon stopped");
    // With the last step applied, but not yet stable.
    fleet.play_to_comparison();
    assert_refused(fleet.kill(0), "the daemon stopped");
}

fn a_mismatch_names_the_culprits(places: Places) {
    let mut fleet = digits(places, &[0]);
    // The first could be a call for a ballot.
    fleet.tell(0, ReplyKind::Mismatch, 1 << 7);
    fleet.play(1);
    fleet.tell(0, ReplyKind::Mismatch, 1 << 7);
    assert_eq!(fleet.next_operation(), Operation::Barrier);
    fleet.complete(&[0], &[]);
    let message = fleet.outcome(0).unwrap_err().to_string();
    assert!(message.contains('7') && message.contains("another program"), "{message}");
}

fn differing_states_are_named_once_all_have_the_digests(places: Places) {
    let mut fleet = digits(places, &[0, 3]);
    fleet.play_to_comparison();
    fleet.complete(&[0, 3], &[5, !6]);
    assert_eq!(fleet.next_operation(), Operation::AllGather);
    fleet.complete(&[0, 3], &[5, 6]);
    assert_eq!(fleet.next_operation(), Operation::Barrier);
    fleet.complete(&[0, 3], &[]);
    assert_refused(fleet.outcome(3), "(one on member 0, another on member 3)");
}

fn a_result_that_is_too_long_ends_the_loop_once_all_know(places: Places) {
    for (kind, cause) in
        [(ReplyKind::TooLarge, "over the limit"), (ReplyKind::Result, "raise part_bytes")]
    {
        let mut fleet = digits(places, &[0]);
        fleet.play(1);
        fleet.answer(0, kind, Reply { participants: 1, len: 1 << 20, ..Reply::default() });
        assert_eq!(fleet.next_operation(), Operation::Barrier);
        fleet.complete(&[0], &[]);
        assert_refused(fleet.outcome(0), cause);
    }
}

fn progress_counts_applied_steps(places: Places) {
    let mut fleet = digits(places, &[0]);
    fleet.play(1 + 3);
    fleet.await_progress(0, 3);
    assert_finishes(fleet, 0);
}
