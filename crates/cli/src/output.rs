//! What the subcommands share in giving their results.

use anyhow::{Context, Result, ensure};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

/// A reader that stops early, such as `head`, is no failure.
pub fn print(text: &str) -> Result<()> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

pub fn save(file: &Path, text: &str) -> Result<()> {
    std::fs::write(file, text).with_context(|| format!("cannot write {}", file.display()))
}

/// Checked before the run, which a slip would waste.
pub fn new_file(text: &str) -> Result<PathBuf> {
    let file = PathBuf::from(text);
    ensure!(!file.is_dir(), "it is a directory");
    let directory = file.with_file_name(".");
    ensure!(directory.is_dir(), "its directory does not exist");
    Ok(file)
}

pub fn svg_file(text: &str) -> Result<PathBuf> {
    let is_svg = (Path::new(text).extension()).is_some_and(|it| it.eq_ignore_ascii_case("svg"));
    ensure!(is_svg, "the plot is SVG, so its name must end in .svg");
    new_file(text)
}
