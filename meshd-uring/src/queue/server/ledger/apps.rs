//! Apps and their versions, from the database into the segment's tables.

use anyhow::{Context, Result, ensure};
use mesh_core::queue::{App, Header, MAX_QUEUE_APPS, PlanClass, Platform, Version};
use mesh_core::status::pad;

use super::Ledger;
use crate::queue::coordinator::News;
use crate::queue::requests::{AppListing, NewVersion, VersionListing};

impl Ledger {
    pub(super) fn load_apps(&mut self) -> Result<()> {
        let (apps, versions, catalog) =
            (self.database.apps()?, self.database.versions()?, &mut self.catalog);
        catalog.apps =
            apps.iter().map(|(name, weight)| App { name: pad(name), weight: *weight }).collect();
        catalog.versions.clear();
        for NewVersion { app, platform, plan_class, .. } in &versions {
            let unknown =
                platform.as_deref().filter(|name| catalog.tables().platform(name).is_none());
            catalog.platforms.extend(unknown.map(|name| Platform { name: pad(name) }));
            let tables = catalog.tables();
            let platform = platform.as_deref().and_then(|name| tables.platform(name));
            let known = tables.app(app).zip(PlanClass::parse(plan_class));
            let (app, plan_class) =
                known.with_context(|| format!("a version of {app} is damaged"))?;
            catalog.versions.push(Version {
                app,
                platform: platform.unwrap_or(Version::ANY_PLATFORM),
                plan_class,
            });
        }
        // First, so that the coordinator has the command of every version that it sees.
        self.shared
            .coordinator
            .send(News::Commands(versions.into_iter().map(|it| it.command).collect()));
        self.publish();
        Ok(())
    }

    pub(in crate::queue::server) fn know_app(&mut self, app: &str) -> Result<()> {
        if self.catalog.tables().app(app).is_some() {
            return Ok(());
        }
        let (weight, platform, plan_class, command) = Default::default();
        self.add_version(&NewVersion { app: app.into(), weight, platform, plan_class, command })
    }

    pub(in crate::queue::server) fn add_version(&mut self, new: &NewVersion) -> Result<()> {
        let (tables, most) = (self.catalog.tables(), MAX_QUEUE_APPS as usize);
        ensure!(
            (tables.apps.len() < most || tables.app(&new.app).is_some())
                && (tables.versions.len() < most || new.command.is_empty()),
            "a queue has at most {most} apps and as many versions (MAX_QUEUE_APPS); use one that it has"
        );
        let platforms = Header::OURS.platforms.capacity;
        ensure!(
            tables.platforms.len() < platforms as usize
                || new.platform.iter().all(|it| tables.platform(it).is_some()),
            "a queue knows at most {platforms} platforms; use one that it has"
        );
        self.database.add_version(new)?;
        self.load_apps()
    }

    pub(in crate::queue::server) fn apps(&self) -> Result<Vec<AppListing>> {
        let (apps, versions) = (self.database.apps()?, self.database.versions()?);
        let listing = |it: &NewVersion| VersionListing {
            platform: it.platform.clone(),
            plan_class: it.plan_class.clone(),
            command: it.command.iter().map(|word| String::from_utf8_lossy(word).into()).collect(),
        };
        let app = |(name, weight): (String, f64)| AppListing {
            versions: versions.iter().filter(|it| it.app == name).map(listing).collect(),
            name,
            weight,
        };
        Ok(apps.into_iter().map(app).collect())
    }
}
