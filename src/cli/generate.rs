//! `keepfs generate`: man pages and shell completions, made from the flags.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use clap_complete::Shell;

#[derive(clap::Args)]
pub struct Args {
    /// Where shared data goes, such as ~/.local/share or /usr/local/share
    dir: PathBuf,
}

const COMPLETIONS: [(Shell, &str, &str); 3] = [
    (Shell::Bash, "bash-completion/completions", "keepfs"),
    (Shell::Zsh, "zsh/site-functions", "_keepfs"),
    (Shell::Fish, "fish/vendor_completions.d", "keepfs.fish"),
];

pub fn run<Flags: clap::CommandFactory>(Args { dir }: Args) -> anyhow::Result<ExitCode> {
    write(Flags::command(), &dir).with_context(|| format!("cannot write to {dir:?}"))?;
    Ok(ExitCode::SUCCESS)
}

fn write(mut flags: clap::Command, share: &Path) -> std::io::Result<()> {
    let make_dir = |name| fs::create_dir_all(share.join(name)).map(|()| share.join(name));
    clap_mangen::generate_to(flags.clone(), make_dir("man/man1")?)?;
    for (shell, dir, name) in COMPLETIONS {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut flags, "keepfs", &mut script);
        fs::write(make_dir(dir)?.join(name), script)?;
    }
    Ok(())
}
