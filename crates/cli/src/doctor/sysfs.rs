//! sysfs as libibverbs sees it, which under `ringbell sim` is the sim's.

use std::path::{Path, PathBuf};

pub fn at(path: impl AsRef<Path>) -> PathBuf {
    PathBuf::from(std::env::var_os("SYSFS_PATH").unwrap_or("/sys".into())).join(path)
}

pub fn read(file: impl AsRef<Path>) -> Option<String> {
    Some(std::fs::read_to_string(file).ok()?.trim().into())
}

pub fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().display().to_string()
}

/// The name of what a link points to.
pub fn target_of(link: &Path) -> Option<String> {
    Some(name_of(&link.canonicalize().ok()?))
}

/// A directory's entries in order, or none if it cannot be read.
pub fn entries(directory: &Path) -> Vec<PathBuf> {
    let found = directory.read_dir().into_iter().flatten().flatten();
    let mut paths: Vec<_> = found.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}
