use super::*;
use crate::status::pad;

#[test]
fn a_reader_refuses_any_other_layout() {
    let (ours, len) = (Header::OURS, Header::OURS.len as usize);
    assert_eq!(ours.verify(1, len), Ok(()));
    assert_eq!(ours.verify(0, len), Err(Unusable::NotReady));
    assert_eq!(ours.verify(1, len - 1), Err(Unusable::Layout));
    for word in 0..size_of::<Header>() / 4 {
        let mut other = ours;
        other.as_mut_bytes()[4 * word] ^= 8;
        assert_eq!(other.verify(1, 2 * len), Err(Unusable::Layout), "word {word}");
    }
}

#[test]
fn a_state_word_tells_pid_1_from_a_present_slot_and_one_life_from_the_next() {
    let states = [
        State::Empty,
        State::Present { serial: 1 },
        State::Reserved { pid: 1, ticket: 0 },
        State::Reserved { pid: 1, ticket: 1 },
    ];
    assert_eq!(states.map(State::bits), [0, 1, 1 << 32, 1 << 32 | 1]);
    assert_eq!(states.map(State::bits).map(State::from_bits), states);
}

#[test]
fn a_member_gets_the_most_demanding_version_that_fits() {
    let version = |app, platform, class| Version {
        app,
        platform,
        plan_class: PlanClass::parse(class).unwrap(),
    };
    let any = Version::ANY_PLATFORM;
    let tables = Tables {
        platforms: &["x86_64", "aarch64"].map(|name| Platform { name: pad(name) }),
        apps: &["other", "ours"].map(|name| App { name: pad(name), weight: 1.0 }),
        versions: &[
            version(1, any, "cpu"),
            version(1, 1, "cpu"),
            version(1, 0, "cuda:9.0"),
            version(1, 0, "cuda"),
            version(0, 0, "sm_80"),
        ],
        assignments: &[Assignment { batch: 3, members: 0b10 }],
    };
    let best = |app, platform, cc| tables.best_version(tables.app(app).unwrap(), platform, cc);
    assert_eq!(
        [best("ours", "riscv64", None), best("ours", "aarch64", Some(90))],
        [Some(0), Some(1)]
    );
    assert_eq!(
        [None, Some(86), Some(90)].map(|cc| best("ours", "x86_64", cc)),
        [0, 3, 2].map(Some)
    );
    assert_eq!(best("other", "x86_64", Some(75)), None);
    assert_eq!([3, 4].map(|batch| tables.members_for(batch).len()), [1, 64]);
}

#[test]
fn a_plan_class_reads_as_people_write_it() {
    for text in ["cuda:8.6", "cuda_86", "cuda86", "sm_86", "cuda>=8.6"] {
        assert_eq!(PlanClass::parse(text).unwrap().to_string(), "cuda:8.6");
    }
    for wrong in ["", "gpu", "cuda12", "cuda:8.60", "sm_"] {
        assert_eq!(PlanClass::parse(wrong), None, "{wrong}");
    }
}
