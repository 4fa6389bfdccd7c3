//! Writes the man pages and shell completions of both commands below a `share` directory.

use std::fs;
use std::path::PathBuf;

use clap_complete::Shell;

fn main() -> std::io::Result<()> {
    let share = PathBuf::from(std::env::args_os().nth(1).unwrap_or("share".into()));
    let place = |name| fs::create_dir_all(share.join(name)).map(|()| share.join(name));
    for mut command in meshd_uring::commands() {
        let name = command.get_name().to_owned();
        command.build();
        clap_mangen::generate_to(command.clone(), place("man/man1")?)?;
        for (shell, directory, file) in [
            (Shell::Bash, "bash-completion/completions", name.clone()),
            (Shell::Zsh, "zsh/vendor-completions", format!("_{name}")),
            (Shell::Fish, "fish/vendor_completions.d", format!("{name}.fish")),
        ] {
            clap_complete::generate(
                shell,
                &mut command,
                &name,
                &mut fs::File::create(place(directory)?.join(file))?,
            );
        }
    }
    Ok(())
}
