use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;

fn shown(hosts: &[Host]) -> String {
    hosts.iter().map(Host::to_string).collect::<Vec<_>>().join(" ")
}

fn slots(text: &str) -> Vec<Option<u32>> {
    file::parse(text).unwrap().iter().map(|host| host.slots).collect()
}

#[track_caller]
fn assert_refused(result: Result<Vec<Host>>, cause: &str) {
    let message = format!("{:#}", result.expect_err(cause));
    assert!(message.contains(cause) && !message.contains(char::is_control), "{message}");
}

#[test]
fn lists_expand() {
    for (list, hosts) in [
        ("a,b:7702, c,a,", "a b:7702 c a"),
        ("gpu[08-10]", "gpu08 gpu09 gpu10"),
        ("n[9-11]", "n9 n10 n11"),
        ("n[1,003-004,2],m", "n1 n003 n004 n2 m"),
        ("r[1-2]n[1,3]", "r1n1 r1n3 r2n1 r2n3"),
        ("n[1-2]-ib:8000", "n1-ib:8000 n2-ib:8000"),
        ("127.0.0.1:[7701-7702]", "127.0.0.1:7701 127.0.0.1:7702"),
        ("::1,[::2],[fe80::1]:7701", "::1 ::2 [fe80::1]:7701"),
        ("[::1]:[7701-7702]", "[::1]:7701 [::1]:7702"),
    ] {
        assert_eq!(shown(&parse_list(list).unwrap()), hosts);
    }
}

#[test]
fn a_bad_list_names_its_cause() {
    for (list, cause) in [
        (" ,", "empty"),
        ("n[1-2", "leaves a [ open"),
        ("n[4-1]", "bad range"),
        ("n[]", "bad range"),
        ("n[a-c]", "bad range"),
        ("n[1[2]]", "bad range"),
        ("n1]", "not a host name"),
        ("-oProxy", "not a host name"),
        ("a\x1b[1]", "not a host name"),
        (":7701", "not a host name"),
        ("-oX=y@a", "user name"),
        ("me@", "not a host name"),
        ("a:4", "slots=4"),
        ("a:", "no valid port"),
        ("a:0", "no valid port"),
        ("a:65536", "no valid port"),
        ("a:7701:4", "not host:port"),
        ("a:7701,7702", "not an IPv4 address"),
        ("10.0.0.[08-10]", "not an IPv4 address"),
    ] {
        assert_refused(parse_list(list), cause);
    }
}

#[test]
fn expansion_is_bounded() {
    assert_eq!(parse_list("n[1-65536]").unwrap().len(), MAX_HOSTS);
    for list in ["n[1-65536],m", "n[0-18446744073709551615]", &"n[1-9999]".repeat(9)] {
        assert_refused(parse_list(list), "over the limit");
    }
    assert_refused(file::parse("n[1-65536]\nm\n"), "line 2: over the limit");
}

#[test]
fn a_hostfile_gives_every_option() {
    let text = "\u{feff}# it's the lab\r\n\r\n\
                gpu[1-2]:7702\tslots = 4 fast=10.0.0.[1-2] # fast\r\n\
                pi role=witness setup=\"X=1 . \\\"my env\\\" # on\"\r\n";
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    let gpu = |n| Host {
        name: format!("gpu{n}"),
        port: Some(7702),
        slots: Some(4),
        fast: Some(format!("10.0.0.{n}")),
        ..Host::default()
    };
    let setup = Some("X=1 . \"my env\" # on".into());
    let pi = Host { name: "pi".into(), role: Role::Witness, setup, ..Host::default() };
    assert_eq!(read_file(file.path()).unwrap(), [gpu(1), gpu(2), pi]);
}

#[test]
fn slots_are_read_as_mpi_users_mean_them() {
    assert_eq!(
        slots("a\nb:4\nc max_slots=8\nd slots=2 max-slots=8"),
        [None, Some(4), Some(8), Some(2)]
    );
    assert_eq!(slots("a\nb\nA\na:7701 slots=3\nb:2\na:7702"), [Some(5), Some(3), None]);
    assert_eq!(slots("a slots=0\nb 4\nc\t2 max_slots=8"), [Some(0), Some(4), Some(2)]);
    assert_eq!(shown(&file::parse("a:1023\nb:1024").unwrap()), "a b:1024");
}

#[test]
fn a_repeat_keeps_the_options_of_both_lines() {
    let hosts = file::parse("a role=nonvoter\na fast=b\n").unwrap();
    assert_eq!((hosts[0].role, hosts[0].fast.as_deref()), (Role::Nonvoter, Some("b")));
}

#[test]
fn a_bad_line_is_named() {
    for (line, cause) in [
        ("b slot=4", "unknown key \"slot\""),
        ("b c", "\"c\" is not key=value"),
        ("b setup=source env", "\"env\" is not key=value"),
        ("b setup='source env", "a ' is left open"),
        ("b slots=-1", "\"slots=-1\" is not a count"),
        ("b slots=1 slots=2", "slots= is given twice"),
        ("b slots=4 max_slots=2", "slots=4 is over max_slots=2"),
        ("b:22 slots=4", "\"b:22\" means 22 slots"),
        ("b role=boss", "unknown role"),
        ("b[1-2] fast=c", "fast= has 1 addresses for 2 hosts"),
        ("a role=nonvoter", "a has another role="),
        ("a slots=4294967295", "a has too many slots"),
        ("slots=4", "\"slots=4\" is not a host name"),
    ] {
        assert_refused(
            file::parse(&format!("a role=witness\n\n{line}\n")),
            &format!("line 3: {cause}"),
        );
    }
    assert_refused(file::parse("# nobody\n"), "names no host");
}

proptest! {
    #![proptest_config(Config {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::with_cases(2000)
    })]

    #[test]
    fn a_list_is_refused_or_reads_back_as_shown(list in r"(n|é|1|,|-|:7701|::|\[|\]|\[08-10\]){0,6}") {
        match parse_list(&list) {
            Ok(hosts) => prop_assert_eq!(parse_list(&shown(&hosts)).unwrap(), hosts),
            Err(error) => prop_assert!(error.to_string().contains("; ")),
        }
    }
}

#[test]
fn a_hosts_line_reads_back_as_that_host() {
    let text =
        "[fd00::1]:7702 slots=3 fast=[fd00::2]:7703 role=witness setup='a \"b\" \\ # c'\nplain";
    for host in parse_file(text).unwrap() {
        assert_eq!(parse_file(&host.line()).unwrap(), [host]);
    }
}

#[test]
fn users_and_mpichs_interfaces_are_read_in_each_spelling() {
    let plain = parse_file("a slots=4 fast=a-ib user=me").unwrap();
    assert_eq!((plain[0].user.as_deref(), plain[0].fast.as_deref()), (Some("me"), Some("a-ib")));
    for line in ["me@a:4:ifhn=a-ib", "a:4:ifhn=a-ib:user=me", "a:4 ifhn=a-ib username=me"] {
        assert_eq!(parse_file(line).unwrap(), plain, "{line}");
    }
    let listed = parse_list("me@corp@n[1-2],me@[fd00::1]:7702").unwrap();
    assert_eq!((listed[1].user.as_deref(), listed[1].name.as_str()), (Some("me@corp"), "n2"));
    assert_eq!(listed[2].to_string(), "[fd00::1]:7702");
    assert_refused(parse_file("me@a\nyou@a"), "another user");
    assert_eq!(parse_file("a:ifhn=fd00::1").unwrap()[0].fast.as_deref(), Some("fd00::1"));
    assert_refused(parse_file("a:4:binding=user:0,1"), "unknown key \"binding\"");
    assert_refused(parse_file("me@a user=you"), "another user");
}
