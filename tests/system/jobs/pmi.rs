//! PMI-1, spoken by a script.

use super::{fleet, sorted};
use crate::fleet::Fleet;
use crate::process::{Ended, run};

fn speak(fleet: &Fleet, flags: &str, script: &str) -> Ended {
    let ask = r#"ask() { echo "$1" >&$PMI_FD; read -r said <&$PMI_FD; }; begin() { ask 'cmd=init pmi_version=1 pmi_subversion=1'; }"#;
    run(fleet.call(&format!("run {flags} bash -c")).arg(format!("{ask}\n{script}")))
}

#[test]
fn values_cross_members_at_each_barrier() {
    let script = r#"begin
for turn in 1 2; do
    ask "cmd=put kvsname=k key=$turn-$PMI_RANK value=a=$turn$PMI_RANK"; ask cmd=barrier_in
    ask "cmd=get kvsname=k key=$turn-$(( (PMI_RANK + 1) % PMI_SIZE ))"; got="$got ${said#*value=}"
done
ask 'cmd=get kvsname=k key=nothing'; got="$got ${said%% msg*}"
ask 'cmd=get kvsname=k key=PMI_process_mapping'; echo $PMI_RANK$got ${said#*value=}
ask cmd=finalize"#;
    let output = speak(&fleet(2), "-n 3", script).success();
    let expected = [(0, 1), (1, 2), (2, 0)].map(|(rank, next)| {
        format!("{rank} a=1{next} a=2{next} cmd=get_result rc=-1 (vector,(0,1,2),(1,1,1))")
    });
    assert_eq!(sorted(&output), expected);
}

#[test]
fn ranks_that_never_arrive_or_leave_early_are_named() {
    let fleet = fleet(2);
    let unless =
        |others: &str| format!("[ $PMI_RANK -lt 2 ] || {others}; begin; ask cmd=barrier_in");
    speak(&fleet, "--init-timeout 5s", &unless("sleep 600"))
        .refusal(1, &["ranks 2-3 on", "never called MPI_Init"]);
    speak(&fleet, "-n 3", &unless("exit 0")).refusal(1, &["rank 2 on", "without calling MPI_Init"]);
    speak(&fleet, "-n 3", &unless("{ begin; exit 0; }")).refusal(1, &["rank 2 on", "MPI_Finalize"]);
    speak(&fleet, "-n 3", &unless("ask 'cmd=abort exitcode=9'"))
        .refusal(9, &["rank 2 on", "aborted"]);
    speak(&fleet, "-n 1", "ask nonsense").refusal(1, &["nonsense", "PMI_FD"]);
}

#[test]
fn a_missing_libpmix_is_named_only_when_it_is_needed() {
    let port = "/dev/tcp/127.0.0.1/${PMIX_SERVER_URI4##*:}";
    let fleet = fleet(1);
    // One hangs up, one stays silent, and one talks until it is hung up on.
    let strangers = format!(": <>{port}; exec 8<>{port}; yes 'GET /' >{port} 2>/dev/null; true");
    speak(&fleet, "-x MESH_PMIX=none.so", &strangers).success();
    let script = format!("exec 9<>{port}; echo $PMIX_NAMESPACE >&9; sleep 600");
    speak(&fleet, "-n 1 -x MESH_PMIX=none.so", &script).refusal(1, &["none.so", "install libpmix"]);
}

#[test]
fn a_spawn_of_several_programs_is_refused_once() {
    let script = r#"begin
for n in 1 2; do printf 'mcmd=spawn\nnprocs=1\ntotspawns=2\nspawnssofar=%s\nendcmd\n' $n >&$PMI_FD; done
read -r said <&$PMI_FD; echo $said; ask cmd=finalize; echo $said"#;
    assert_eq!(
        speak(&fleet(1), "-n 1", script).success(),
        "cmd=spawn_result rc=-1\ncmd=finalize_ack\n"
    );
}
