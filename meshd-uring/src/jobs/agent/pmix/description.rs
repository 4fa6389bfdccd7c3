//! The job in PMIx's terms. The keys are those of `pmix_common.h`.

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use mesh_core::job::{App, Node, Process};

use crate::jobs::agent::LocalJob;

pub(super) enum Value {
    Flag(bool),
    Text(CString),
    U16(u16),
    U32(u32),
    Rank(u32),
    List(Vec<Fact>),
}

pub(super) type Fact = (&'static str, Value);

pub(super) struct Description {
    pub name: String,
    pub server: Vec<Fact>,
    pub job: Vec<Fact>,
    pub local_ranks: Vec<u32>,
}

fn text(text: impl Into<Vec<u8>>) -> Value {
    Value::Text(CString::new(text).unwrap_or_default())
}

fn path(path: &Path) -> Value {
    text(path.as_os_str().as_bytes())
}

fn short(number: u32) -> Value {
    Value::U16(number.try_into().unwrap_or(u16::MAX))
}

pub(super) fn of(local: &LocalJob<'_>) -> Description {
    let (job, here) = (&local.namespace, local.node);
    let ranks_on = |node: &Node<String>| {
        job.on(node.id).map(|it| it.name.rank.to_string()).collect::<Vec<_>>().join(",")
    };
    let hosts: Vec<_> = (0..job.nodes().len()).map(|node| local.pmix_host(node)).collect();
    let server = vec![
        ("pmix.srv.nspace", text(local.server_name())),
        ("pmix.srv.rank", Value::Rank(here.0.into())),
        ("pmix.hname", text(&*hosts[here.index()])),
        ("pmix.nodeid", Value::U32(here.0.into())),
        ("pmix.srvr.tmpdir", path(&local.temporary)),
        ("pmix.sys.tmpdir", path(&local.temporary)),
    ];
    let mut facts = vec![
        ("pmix.jobid", text(local.space_name())),
        ("pmix.univ.size", Value::U32(job.universe_size())),
        ("pmix.job.size", Value::U32(job.size())),
        ("pmix.max.size", Value::U32(job.universe_size())),
        ("pmix.job.napps", Value::U32(job.apps().iter().map(|_| 1).sum())),
        ("pmix.offset", Value::Rank(0)),
        ("pmix.nmap", text(hosts.join(","))),
        ("pmix.pmap", text(job.nodes().iter().map(ranks_on).collect::<Vec<_>>().join(";"))),
        ("pmix.tmpdir", path(&local.temporary)),
        ("pmix.nsdir", path(&local.temporary)),
        ("pmix.tdir.rmclean", Value::Flag(true)),
    ];
    let app = |app: &App| {
        let facts = vec![
            ("pmix.appnum", Value::U32(app.index)),
            ("pmix.app.size", Value::U32(app.size)),
            ("pmix.aldr", Value::Rank(app.leader().0)),
        ];
        ("pmix.app.arr", Value::List(facts))
    };
    let process = |Process { name, node, local_rank, app }| {
        let own = local.grant.node_ranks.get(local_rank as usize).filter(|_| node == here);
        let facts = vec![
            ("pmix.rank", Value::Rank(name.rank.0)),
            ("pmix.grank", Value::Rank(name.rank.0)),
            ("pmix.appnum", Value::U32(app.index)),
            ("pmix.apprank", Value::Rank(name.rank.0 - app.offset)),
            ("pmix.lrank", short(local_rank)),
            ("pmix.nrank", short(own.copied().unwrap_or(local_rank))),
            ("pmix.nodeid", Value::U32(node.0.into())),
            ("pmix.hname", text(&*hosts[node.index()])),
        ];
        ("pmix.pdata", Value::List(facts))
    };
    facts.extend(job.apps().iter().map(app).chain(job.processes().map(process)));
    let local_ranks = job.on(here).map(|process| process.name.rank.0).collect();
    Description { name: local.space_name(), server, job: facts, local_ranks }
}
