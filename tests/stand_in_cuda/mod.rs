//! Builds the stand-in libcuda. Each function gives a directory to put in `LD_LIBRARY_PATH`.

use std::path::PathBuf;
use std::process::Command;
use std::sync::Mutex;

fn directory(name: &str) -> PathBuf {
    let directory = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(format!("libcuda-{name}"));
    std::fs::create_dir_all(&directory).unwrap();
    directory
}

/// A driver that lacks the `missing` functions.
pub fn driver_without(missing: &[&str]) -> PathBuf {
    static BUILT: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());
    let directory = directory(&format!("without-{}", missing.join("-")));
    let mut built = BUILT.lock().unwrap();
    if !built.contains(&directory) {
        // Another process may have the library open, so it is replaced and never rewritten.
        let draft = directory.join(std::process::id().to_string());
        let source = draft.with_extension("c");
        std::fs::write(&source, include_str!("libcuda.c")).unwrap();
        let status = Command::new("cc")
            .args("-shared -fPIC -Wall -Wextra -Werror -Wl,-soname,libcuda.so.1".split(' '))
            .args(missing.iter().map(|name| format!("-D{name}=not_{name}")))
            .args([&source, &"-o".into(), &draft])
            .status();
        assert!(status.expect("cannot run cc").success());
        std::fs::remove_file(source).unwrap();
        std::fs::rename(draft, directory.join("libcuda.so")).unwrap();
        built.push(directory.clone());
    }
    directory
}

/// No driver, even on a machine that has one: the loader gives up at a file that is no library.
pub fn no_driver() -> PathBuf {
    let directory = directory("absent");
    for name in ["libcuda.so", "libcuda.so.1"] {
        std::fs::write(directory.join(name), "").unwrap();
    }
    directory
}
