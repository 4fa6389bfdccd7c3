//! What a batch's tasks have in common on this member.

use std::ffi::{CString, OsStr, OsString};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use mesh_core::job::Attribute;

use super::keep;
use crate::exec::{self, AttributeList, Environment, Invocation};
use crate::files::trees;
use crate::process;
use crate::queue::protocol::{Brief, Ranks, Run};
use crate::queue::recipe::around_escapes;

/// The first argument of the process that launches a task's ranks, as JSON. The task's command follows.
#[derive(serde::Serialize, serde::Deserialize)]
pub(crate) struct Launch {
    pub daemon_dir: OsString,
    pub ranks: Ranks,
    /// Those that the user's `-x` has set.
    pub variables: Vec<OsString>,
}

pub(super) struct Template {
    brief: Brief,
    /// The batch's attributes without the caller's variables. Only the `-x` flags are read.
    edits: AttributeList,
    pub directory: PathBuf,
    /// Without what the user's `-x` has the last word on.
    pub environment: Environment,
    /// Unless its name differs from task to task.
    program: Option<CString>,
    /// `directory`, as it was given.
    named_directory: PathBuf,
    /// The lock on the batch's tree.
    _tree: Option<File>,
}

impl Template {
    pub(super) fn new(mut brief: Brief, attributes: AttributeList) -> Result<Self> {
        let all = || attributes.entries().map(|entry| entry.attribute);
        brief.command.extend(all().filter_map(|it| {
            if let Attribute::Argument(word) = it { Some(word.into()) } else { None }
        }));
        let (directory, environment) =
            (exec::directory(brief.root.as_deref(), all())?, Environment::inherit(all()));
        let edits = AttributeList::without_inherited(attributes.entries());
        let _tree = brief.root.as_ref().map(|root| trees::occupy(root.as_ref())).transpose()?;
        let named_directory = attributes.directory();
        Ok(Self { brief, edits, directory, environment, program: None, named_directory, _tree })
    }

    /// Its id, as users have it.
    pub(super) fn batch(&self) -> &str {
        &self.brief.name
    }

    pub(super) fn has_ranks(&self) -> bool {
        self.brief.ranks.is_some()
    }

    /// Once the host's set-up has had its say.
    pub(super) fn prepare(&mut self, temporary: &Path) -> Result<()> {
        self.environment.set_path("TMPDIR", temporary);
        self.environment.set_path("PWD", &self.directory);
        self.environment.set("MESH_BATCH", &self.brief.name);
        self.brief.root.iter().for_each(|root| self.environment.set_path("MESH_SYNC", root));
        let name = self.brief.command.first().context("the batch has no command")?;
        if !name.contains(&b'{') {
            let mut environment = self.environment.clone();
            self.edit(&mut environment);
            self.program = Some(exec::find_program(name, &environment, &self.directory)?);
        }
        Ok(())
    }

    fn edit(&self, environment: &mut Environment) {
        environment.edit(self.edits.entries().map(|entry| entry.attribute));
    }

    pub(super) fn invocation(
        &self,
        run: &Run,
        task: &[u8],
        mut environment: Environment,
        daemon_dir: &Path,
    ) -> Result<Invocation> {
        environment.set_bytes("MESH_TASK", task);
        environment.set("MESH_ATTEMPT", run.attempt);
        run.point
            .iter()
            .for_each(|(name, value)| environment.set(&format!("MESH_GRID_{name}"), value));
        self.edit(&mut environment);
        let value = |name: &[u8]| match name {
            b"" => Some(task),
            name => run
                .point
                .iter()
                .find(|(known, _)| known.as_bytes() == name)
                .map(|(_, value)| value.as_bytes()),
        };
        let fill_in = |word: &Vec<u8>| {
            let pieces: Vec<_> = around_escapes(word).map(|it| exec::fill_in(it, value)).collect();
            pieces.join(&b"{}"[..])
        };
        let mut arguments: Vec<_> = self.brief.command.iter().map(fill_in).collect();
        if let Some(ranks) = self.brief.ranks.clone() {
            let variables = self.edits.entries().filter_map(|it| match it.attribute {
                Attribute::Variable(_, name, _) => Some(OsStr::from_bytes(name).into()),
                _ => None,
            });
            let launch =
                Launch { daemon_dir: daemon_dir.into(), ranks, variables: variables.collect() };
            arguments.splice(..0, [process::RANKS.into(), serde_json::to_vec(&launch)?]);
            if self.brief.keeping.is_none() {
                return Invocation::new(
                    c"/proc/self/exe",
                    &arguments,
                    &environment,
                    &self.directory,
                );
            }
        }
        if let Some(keeping) = self.brief.keeping.clone() {
            let orders = keep::Orders {
                daemon_dir: daemon_dir.into(),
                batch: self.brief.name.clone(),
                task: run.number,
                attempt: run.attempt,
                directory: self.named_directory.clone().into(),
                keeping,
            };
            let own = [process::KEEP.into(), serde_json::to_vec(&orders)?];
            let arguments = [&own[..], &arguments].concat();
            return Invocation::new(c"/proc/self/exe", &arguments, &environment, &self.directory);
        }
        let program = self
            .program
            .clone()
            .map_or_else(|| exec::find_program(&arguments[0], &environment, &self.directory), Ok)?;
        Invocation::new(&program, &arguments, &environment, &self.directory)
    }
}
