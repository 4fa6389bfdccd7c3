//! Whether logind would end a daemon, or remove its directory, when its user logs out.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};

/// Each overrides the ones before it.
const PLACES: [&str; 4] =
    ["usr/lib/systemd", "usr/local/lib/systemd", "run/systemd", "etc/systemd"];
/// logind removes nothing of the users below this.
const FIRST_USER: u32 = 1000;

/// `root` is that of the file system.
pub(super) fn check(root: &Path, uid: u32, user: &str) -> Result<String> {
    let lingers = root.join("var/lib/systemd/linger").join(user).exists();
    let settings = settings(root);
    let is_on = |key| {
        settings.get(key).map(|it: &String| ["1", "yes", "y", "true", "t", "on"].contains(&&**it))
    };
    let has_logind = root.join("run/systemd/seats").exists();
    ensure!(
        !is_on("RemoveIPC").unwrap_or(has_logind) || lingers || uid < FIRST_USER,
        "with RemoveIPC, logind empties your files in /dev/shm at logout, which breaks MPI's and \
         PyTorch's shared memory; run `loginctl enable-linger {user}`"
    );
    ensure!(
        is_on("KillUserProcesses") != Some(true) || uid == 0,
        "with KillUserProcesses, logind ends a daemon that `mesh up` started at logout; use the unit meshd@{user}"
    );
    Ok("a logout leaves the daemon and its files alone".into())
}

fn settings(root: &Path) -> BTreeMap<String, String> {
    let places = PLACES.map(|place| root.join(place));
    let main = places.iter().map(|place| place.join("logind.conf")).rfind(|file| file.exists());
    let entries =
        places.iter().flat_map(|place| fs::read_dir(place.join("logind.conf.d"))).flatten();
    let mut drop_ins: BTreeMap<_, _> =
        entries.flatten().map(|it| (it.file_name(), it.path())).collect();
    drop_ins.retain(|_, file| file.extension().is_some_and(|ending| ending == "conf"));

    let mut settings = BTreeMap::new();
    for file in main.into_iter().chain(drop_ins.into_values()) {
        let text = fs::read_to_string(file).unwrap_or_default();
        let pairs = text.lines().filter_map(|line| line.split_once('='));
        settings.extend(pairs.map(|(key, value)| (key.trim().into(), value.trim().to_lowercase())));
    }
    settings
}

#[test]
fn removal_is_the_default_unless_it_is_turned_off_or_the_user_lingers() {
    let root = tempfile::tempdir().unwrap();
    let complaint =
        |uid| check(root.path(), uid, "me").err().map(|it| it.to_string()).unwrap_or_default();
    assert_eq!(complaint(1000), "");
    for (file, text, word) in [
        ("run/systemd/seats/seat0", "", Some("RemoveIPC")),
        ("etc/systemd/logind.conf", "[Login]\n#RemoveIPC=no", Some("RemoveIPC")),
        ("usr/lib/systemd/logind.conf.d/a.conf", "[Login]\nRemoveIPC = No", None),
        ("etc/systemd/logind.conf.d/b.conf", "[Login]\nRemoveIPC=true", Some("enable-linger me")),
        ("var/lib/systemd/linger/me", "", None),
        ("etc/systemd/logind.conf", "[Login]\nKillUserProcesses=yes", Some("meshd@me")),
    ] {
        let file = root.path().join(file);
        fs::create_dir_all(file.parent().unwrap()).and_then(|()| fs::write(&file, text)).unwrap();
        let said = complaint(1000);
        assert!(word.map_or(said.is_empty(), |word| said.contains(word)), "{file:?}: {said}");
        assert_eq!(complaint(0), "");
    }
}
