//! Standard input, output and error.

use std::fs::{self, File};
use std::io::Read;
use std::process::Stdio;

use super::fleet;
use crate::process::{Process, after, eventually, run};

fn noise(len: usize) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(7);
    std::iter::repeat_with(|| random.u8(..)).take(len).collect()
}

#[test]
fn long_lines_from_many_ranks_stay_whole_with_one_tag() {
    let script =
        "for i in 1 2 3; do head -c 300000 /dev/zero | tr '\\0' $RANK; echo; done; printf end";
    let output = run(&mut fleet(2).script("--tag -n 8 --oversubscribe", script)).success();
    let expected = (0..8).flat_map(|rank| {
        let long = format!("[{rank}] {}", rank.to_string().repeat(300_000));
        [long.clone(), long.clone(), long, format!("[{rank}] end")]
    });
    assert!(super::sorted(&output).into_iter().eq(expected));
}

#[test]
fn binary_input_comes_back_whole_from_another_member() {
    let (fleet, bytes) = (fleet(2), noise(5 << 20));
    fs::write(fleet.work().join("in"), &bytes).unwrap();
    let fed = |flags, script| {
        let input = File::open(fleet.work().join("in")).unwrap();
        let mut job = Process::start(fleet.script(flags, script).stdin(input));
        assert_eq!(job.wait_for_code(), Some(0), "{}", job.stderr());
        job.stdout_bytes()
    };
    assert!(fed("--stdin 3", "cat") == bytes);
    assert_eq!(fed("--stdin none", "cat"), b"");
    // One that stops reading holds nobody up.
    assert_eq!(
        fed("--stdin all", "[ $RANK = 2 ] || { cmp - in && echo same; }"),
        b"same\n".repeat(3)
    );
}

#[test]
fn a_reader_that_stalls_holds_the_rank_up_and_one_that_leaves_ends_the_job() {
    let fleet = fleet(2);
    let mut job = fleet.script("--hosts 1 -n 1", "echo $$ > pid; exec yes");
    let mut job = job.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let rank = fleet.pid_in("pid");
    let written = || {
        let counts = fs::read_to_string(format!("/proc/{rank}/io")).unwrap();
        counts.lines().find_map(|line| line.strip_prefix("wchar: ")?.parse::<usize>().ok()).unwrap()
    };
    let mut bytes = vec![0; 20 << 20];
    job.stdout.as_mut().unwrap().read_exact(&mut bytes).unwrap();
    assert!(bytes.chunks(2).all(|pair| pair == b"y\n"));
    // The coordinator still answers, and all the while the rank gets no further ahead.
    for _ in 0..5 {
        assert_eq!(fleet.json("jobs sh")["state"], "running");
        assert!(written() < bytes.len() + (4 << 20));
    }
    job.stdout = None;
    assert_eq!(eventually("its end", || job.try_wait().unwrap()).code(), Some(1));
    assert!(!crate::process::is_running(rank));
}

#[test]
fn a_prompt_shows_before_its_line_ends() {
    let fleet = fleet(1);
    let job = Process::start(&mut fleet.script("-n 1", "printf 'name? '; sleep 600"));
    eventually("the prompt", || (job.stdout_bytes() == b"name? ").then_some(()));
}

#[test]
fn more_ranks_start_than_the_soft_limit_has_descriptors_for() {
    let fleet = super::under_limit("-Sn 100", &[]);
    let job = fleet.script("-n 200 --oversubscribe --stdin all", "cat; ulimit -n");
    assert_eq!(run(&mut after("ulimit -Sn 100", &job)).success(), "100\n".repeat(200));
}

#[test]
fn under_a_terminal_ranks_have_one_too_which_changes_no_byte() {
    let fleet = fleet(1);
    let (ours, theirs) = crate::process::terminal();
    let mut job = fleet.script("-n 1", "[ -t 1 ] && echo terminal").stdout(theirs).spawn().unwrap();
    assert!(eventually("its end", || job.try_wait().unwrap()).success());
    let mut shown = Vec::new();
    File::from(ours).read_to_end(&mut shown).unwrap_err();
    // Ours adds the one carriage return.
    assert_eq!(shown, b"terminal\r\n");
}

#[test]
fn a_ranks_terminal_has_the_size_of_ours_and_follows_it() {
    use rustix::termios::{Winsize, tcsetwinsize};
    let fleet = fleet(2);
    let (ours, theirs) = crate::process::terminal();
    let resize = |ws_row, ws_col| {
        tcsetwinsize(&ours, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
    };
    resize(43, 132);
    let script = "tell() { stty size <&1 >>sizes; }; trap 'tell; exit' WINCH; tell; while :; do sleep 0.01; done";
    let mut job = fleet.script("--hosts 1 -n 1", script).stdout(theirs).spawn().unwrap();
    fleet.await_lines("sizes", 1);
    resize(20, 60);
    crate::process::signal(job.id().into(), rustix::process::Signal::WINCH);
    assert!(eventually("its end", || job.try_wait().unwrap()).success());
    assert_eq!(fleet.await_lines("sizes", 2), ["43 132", "20 60"]);
}
