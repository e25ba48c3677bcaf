//! sysfs as libibverbs sees it, which under `ringbell sim` is the sim's.

use std::path::{Path, PathBuf};
use std::string::{String, ToString};
use std::vec::Vec;

/// A path under the root that `ibv_get_sysfs_path` gives. A setuid program ignores `SYSFS_PATH`.
pub fn at(path: impl AsRef<Path>) -> PathBuf {
    // SAFETY: the calls have no preconditions.
    let is_trusted = unsafe { libc::getuid() == libc::geteuid() };
    let root = std::env::var_os("SYSFS_PATH").filter(|_| is_trusted);
    PathBuf::from(root.unwrap_or("/sys".into())).join(path)
}

/// A file's text, without the line's end.
pub fn read(file: impl AsRef<Path>) -> Option<String> {
    Some(std::fs::read_to_string(file).ok()?.trim().into())
}

/// A path's last part.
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
