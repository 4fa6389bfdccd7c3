//! A rank's variables, arguments and files.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

use super::{fleet, sorted};
use crate::process::{after, run};

#[test]
fn ranks_get_the_callers_variables_less_its_machines() {
    let fleet = fleet(2);
    let flags = "--hosts 1 -n 1 -x DISPLAY -x A^=front -x A+=back -x B=a=b";
    let mut job = fleet.script(flags, "echo $KEPT $DISPLAY,$SSH_TTY,$SLURM_PROCID $A $B $MESH_DIR; printf %s \"$RAW\" | od -An -tx1");
    job.envs([
        ("KEPT", "k"),
        ("DISPLAY", ":1"),
        ("SSH_TTY", "t"),
        ("SLURM_PROCID", "9"),
        ("A", "mid"),
    ]);
    let output = run(job.env("RAW", std::ffi::OsStr::from_bytes(b"\xff\n"))).success();
    assert_eq!(output, format!("k :1,, front:mid:back a=b {}\n ff 0a\n", fleet.dir(1).display()));
}

#[test]
fn ranks_are_told_what_torchrun_would_tell_them() {
    let fleet = fleet(2);
    let script = "echo $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $GROUP_RANK/$GROUP_WORLD_SIZE {node_rank} \
                  {master_addr} $MASTER_ADDR $GLOO_SOCKET_IFNAME $NCCL_SOCKET_IFNAME $OMP_NUM_THREADS. {other}";
    let mut job = fleet.script("-n 3", script);
    let output = run(job.env("NCCL_SOCKET_IFNAME", "ib0").env_remove("OMP_NUM_THREADS")).success();
    let expected = [("0/3 0/2 0/2 0", "1"), ("1/3 1/2 0/2 0", "1"), ("2/3 0/1 1/2 1", "")];
    let expected = expected
        .map(|(place, threads)| format!("{place} 127.0.0.1 127.0.0.1 lo ib0 {threads}. {{other}}"));
    assert_eq!(sorted(&output), expected);
    let ports = fleet.lines("", "echo $MASTER_PORT");
    assert!(ports.iter().all(|port| *port == ports[0] && port.parse::<u16>().unwrap() > 0));
}

#[test]
fn a_setup_line_prepares_only_its_own_host() {
    let fleet = fleet(2);
    fs::create_dir(fleet.work().join("bin")).unwrap();
    symlink("/bin/sh", fleet.work().join("bin/ours")).unwrap();
    fs::write(fleet.work().join("activate"), "echo noise; export WHO=set PATH=$PWD/bin:$PATH")
        .unwrap();
    let with = |hosts: &str, words: &str| {
        fs::write(fleet.work().join("hosts"), hosts).unwrap();
        run(&mut fleet.call(&format!("run --hostfile hosts --per-node 1 {words}")))
    };
    let hosts = "0\n1 setup=\"source ./activate\"";
    assert_eq!(sorted(&with(hosts, "-x WHO+=x printenv WHO").success()), ["set:x", "x"]);
    with(hosts, "ours -c true").refusal(1, &["member 0", "\"ours\" is not on the PATH"]);
    with("1 setup='source nothing'", "true")
        .refusal(1, &["member 1", "setup=", "nothing: No such file"]);
}

#[test]
fn sync_copies_what_changed_and_keeps_what_the_job_made() {
    let fleet = fleet(2);
    let write = |name: &str, text: &str| {
        let path = fleet.work().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    };
    for (name, text) in [
        (".gitignore", "*.big\r\nout/\r\n"),
        ("a.big", ""),
        ("sub/same", "1"),
        ("sub/edited", "1"),
        ("gone/file", ""),
        ("turns", ""),
    ] {
        write(name, text);
    }
    write("go", "#!/bin/sh\nmkdir -p out; echo >> out/runs; pwd");
    fs::set_permissions(fleet.work().join("go"), fs::Permissions::from_mode(0o755)).unwrap();
    symlink("sub/same", fleet.work().join("link")).unwrap();
    let go = || {
        std::path::PathBuf::from(
            run(&mut fleet.call("run --hosts 1 -n 1 --sync . ./go")).success().trim(),
        )
    };
    let copy = go();
    assert!(copy.starts_with(fleet.state_dir(1)) && !copy.join("a.big").exists());
    let inode = || fs::metadata(copy.join("link")).unwrap().ino();
    let before = inode();

    write("sub/edited", "22");
    fs::remove_dir_all(fleet.work().join("gone")).unwrap();
    fs::remove_file(fleet.work().join("turns")).unwrap();
    write("turns/into a directory", "3");
    assert_eq!((go(), inode(), copy.join("gone").exists()), (copy.clone(), before, false));
    let texts = ["sub/edited", "turns/into a directory", "out/runs"]
        .map(|name| fs::read_to_string(copy.join(name)).unwrap());
    assert_eq!(texts, ["22", "3", "\n\n"]);
    let mut below = fleet.call("run --per-node 1 --sync .. cat edited");
    assert_eq!(run(below.current_dir(fleet.work().join("sub"))).success(), "2222");
}

#[test]
fn sync_changes_nothing_through_a_link_that_a_job_left() {
    for (link, below) in [("data", ""), ("data/deep", "deep/"), ("$MESH_SYNC", "")] {
        let fleet = fleet(1);
        let (data, elsewhere) = (fleet.work().join("data"), fleet.root.path().join("elsewhere"));
        let outside = ["changed", "removed", "data/changed", "data/removed", "deep/removed"];
        for (root, names, text) in [
            (&data, &["changed", "removed", "deep/changed", "deep/removed", "deep/same"][..], "1"),
            (&elsewhere, &outside, "precious"),
        ] {
            for path in names.iter().map(|name| root.join(name)) {
                fs::create_dir_all(path.parent().unwrap()).unwrap();
                fs::write(path, text).unwrap();
            }
        }
        fleet.lines("-n 1 --sync .", &format!("rm -r {link}; ln -s {elsewhere:?} {link}"));

        fs::write(data.join(below).join("changed"), "22").unwrap();
        fs::remove_file(data.join(below).join("removed")).unwrap();
        let script =
            format!("cat data/{below}changed data/deep/same; [ ! -e data/{below}removed ]");
        assert_eq!(fleet.lines("-n 1 --sync .", &script), ["221"], "{link}");
        for name in outside {
            assert_eq!(fs::read_to_string(elsewhere.join(name)).unwrap(), "precious", "{link}");
        }
        assert_eq!(fs::read_dir(&elsewhere).unwrap().count(), 4, "{link}");
    }
}

#[test]
fn what_a_rank_wrote_over_a_copied_file_lasts_for_its_job_and_is_then_set_aside() {
    let fleet = fleet(1);
    fs::write(fleet.work().join("step"), "0").unwrap();
    let script = "n=$(cat step); echo $n; echo $((n + 1)) > step; [ $n != 0 ]";
    assert_eq!(fleet.lines("-n 1 --sync . --restarts 1", script), ["0", "1"]);
    let later = run(&mut fleet.call("run -n 1 --sync . cat step"));
    assert_eq!(fs::read_to_string(super::set_aside(&later.stderr).join("step")).unwrap(), "2\n");
    assert_eq!(later.success(), "0");
}

#[test]
fn a_variable_or_flag_that_will_not_do_what_it_seems_to_gets_a_line() {
    let fleet = fleet(1);
    for (variable, flags, warning) in [
        ("CUDA_VISIBLE_DEVICES", "", "--gpus 0 -x CUDA_VISIBLE_DEVICES"),
        ("CUDA_VISIBLE_DEVICES", "--gpus 0 -x CUDA_VISIBLE_DEVICES", ""),
        ("MASTER_PORT", "", "-x MASTER_PORT"),
        ("OTHER", "--keep-going --restarts 1", "whole job run again"),
        ("OTHER", "-x NODE={node_rank}", "`env NAME={node_rank}`"),
    ] {
        let ended = run(fleet.script(flags, "true").env(variable, "2,3"));
        let lines = usize::from(!warning.is_empty());
        assert!(
            ended.stderr.lines().count() == lines && ended.stderr.contains(warning),
            "{ended:?}"
        );
        ended.success();
    }
}

#[test]
fn libraries_get_the_jobs_interface_and_a_cache_that_outlasts_it() {
    let fleet = fleet(2);
    let script = "echo $NCCL_SOCKET_IFNAME $OMPI_MCA_btl_tcp_if_include. $TORCHINDUCTOR_CACHE_DIR";
    for (flags, interface) in [("", "lo"), ("-x OMPI_MCA_btl_tcp_if_exclude=eth9", "")] {
        let line = |id| format!("=lo {interface}. {}/torchinductor", fleet.state_dir(id).display());
        assert_eq!(fleet.lines(&format!("--per-node 1 {flags}"), script), [0, 1].map(line));
    }
}

#[test]
fn ranks_and_tasks_get_the_callers_umask_and_limits_as_far_as_the_member_allows() {
    let fleet = super::under_limit("-n 500 && ulimit -Ss 4096", &[]);
    fs::write(fleet.work().join("hosts"), "0 setup=true").unwrap();
    let caller = "umask 027 && ulimit -Ss 6000 -Sn 900 -St 777 -Sl 0";
    let script = "echo $(umask) $(ulimit -s) $(ulimit -n) $(ulimit -t); [ $(ulimit -l) != 0 ]";
    let call = |words: &str| {
        run(&mut after(caller, fleet.call(words).args(["bash", "-c", script]))).success()
    };
    call("queue submit --wait --");
    let task = run(&mut fleet.call("queue output 0-1")).success();
    assert_eq!(
        [call("run -n 1"), call("run -n 1 --hostfile hosts"), task],
        ["0027 6000 500 777\n"; 3]
    );
}

#[test]
fn a_launcher_of_pytorchs_is_told_no_mpi_rank() {
    let fleet = fleet(1);
    let script = fleet.work().join("torchrun");
    fs::write(&script, "#!/bin/sh\necho $RANK,$OMPI_COMM_WORLD_LOCAL_RANK,$PMI_SIZE").unwrap();
    fs::set_permissions(&script, fs::Permissions::from_mode(0o755)).unwrap();
    symlink(&script, fleet.work().join("train")).unwrap();
    assert_eq!(run(&mut fleet.call("run -n 1 torchrun")).success(), "0,,1\n");
    assert_eq!(fleet.lines("-n 1", "cd .;A=b exec './torchrun' a.py"), ["0,,1"]);
    assert_eq!(fleet.lines("-n 1", "./train --out runs/torchrun"), ["0,0,1"]);
}

#[test]
fn a_nested_job_gets_defaults_of_its_own_and_keeps_what_its_caller_chose() {
    let fleet = fleet(1);
    let inner = "[ $RANK = 1 ] || PYTHONUNBUFFERED=7 $0 run -n 1 sh -c 'echo $OMP_NUM_THREADS,$PYTHONUNBUFFERED'";
    let mut job = fleet.script("-n 2", inner);
    job.arg(crate::process::mesh().get_program()).env_remove("OMP_NUM_THREADS");
    assert_eq!(run(&mut job).success(), ",7\n");
}

#[test]
fn when_memory_runs_out_ranks_and_tasks_go_before_their_agents() {
    let fleet = fleet(1);
    let ours: i32 =
        std::fs::read_to_string("/proc/self/oom_score_adj").unwrap().trim().parse().unwrap();
    let theirs = (ours + 500).min(1000);
    let scores = "echo $(cat /proc/$$/oom_score_adj /proc/$PPID/oom_score_adj)";
    // The agent has more files open than a rank may.
    let job = run(&mut after("ulimit -Sn 40", &fleet.script("-n 20 --oversubscribe", scores)));
    assert_eq!(job.success(), format!("{theirs} {ours}\n").repeat(20));
    run(&mut fleet.call("queue submit --wait cat /proc/self/oom_score_adj")).success();
    let task = run(&mut fleet.call("queue output 0-1"));
    assert_eq!(task.success(), format!("{theirs}\n"));
}

#[test]
fn ranks_share_their_daemons_session_unless_they_outnumber_the_cores_but_never_its_terminal() {
    let (_ours, theirs) = crate::process::terminal();
    let mut fleet = crate::fleet::Fleet::new(1);
    let core = rustix::thread::sched_getcpu();
    let on_one_core = format!(r#"set -- setsid --ctty taskset -c {core} "$@""#);
    fleet.start_as(0, after(&on_one_core, &fleet.daemon(0, &["--slots=2"])).stdin(theirs));
    let pid = fleet.await_states(0, &["up"])["pid"].to_string();

    // A process's session, and its terminal's number.
    let look = |ranks, pid| fleet.lines(ranks, &format!("cut -d' ' -f6,7 /proc/{pid}/stat"));
    assert_ne!(look("-n 1", &*pid), [format!("{pid} 0")]);
    assert_eq!(look("-n 1", "$$"), [format!("{pid} 0")]);
    for line in look("-n 2", "$$") {
        assert!(line.ends_with(" 0") && line != format!("{pid} 0"), "{line}");
    }
}
