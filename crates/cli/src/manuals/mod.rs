//! Man pages and shell completions, for `make install`.

mod header;
mod page;

use crate::output::save;
use anyhow::{Context, Result};
use clap_complete::Shell;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

/// Write the man pages and the shell completions
#[derive(clap::Args)]
pub struct Args {
    /// Where they go, such as /usr/local/share
    share: PathBuf,
    /// The C headers whose calls get a page each
    headers: Vec<PathBuf>,
}

fn directory(share: &Path, name: &str) -> Result<PathBuf> {
    let path = share.join(name);
    std::fs::create_dir_all(&path).with_context(|| format!("cannot make {}", path.display()))?;
    Ok(path)
}

pub fn run(Args { share, headers }: &Args, command: clap::Command) -> Result<ExitCode> {
    let command = command.disable_help_subcommand(true);
    clap_mangen::generate_to(command.clone(), directory(share, "man/man1")?)?;
    for (shell, place, file) in [
        (Shell::Bash, "bash-completion/completions", "ringbell"),
        (Shell::Zsh, "zsh/site-functions", "_ringbell"),
        (Shell::Fish, "fish/vendor_completions.d", "ringbell.fish"),
    ] {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut command.clone(), "ringbell", &mut script);
        let file = directory(share, place)?.join(file);
        save(&file, &String::from_utf8(script)?)?;
    }

    let calls = directory(share, "man/man3")?;
    for path in headers {
        let text = std::fs::read_to_string(path);
        let text = text.with_context(|| format!("cannot read {}", path.display()))?;
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let header = header::Header::parse(&name, &text);
        save(&calls.join(format!("{name}.3")), &page::of_header(&header))?;
        for call in &header.calls {
            let file = calls.join(format!("{}.3", call.name));
            save(&file, &page::of_call(&header, call))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
