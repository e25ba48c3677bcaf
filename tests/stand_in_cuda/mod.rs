//! Builds the stand-in libcuda and libgdrapi. Each function gives a directory to put in `LD_LIBRARY_PATH`.

use std::fs::File;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::PathBuf;
use std::process::Command;

fn directory(name: &str) -> PathBuf {
    let directory = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(format!("libcuda-{name}"));
    std::fs::create_dir_all(&directory).unwrap();
    directory
}

/// A driver that lacks the `missing` functions. It is built once, and never replaced: a process that
/// has preloaded it would load a second one.
pub fn driver_without(missing: &[&str]) -> PathBuf {
    const SOURCES: [(&str, &str); 3] = [
        ("kernels.c", include_str!("kernels.c")),
        ("libcuda.c", include_str!("libcuda.c")),
        ("mappings.c", include_str!("mappings.c")),
    ];
    let version = BuildHasherDefault::<DefaultHasher>::new().hash_one((SOURCES, missing));
    let directory = directory(&format!("{version:x}"));
    let only_builder = File::create(directory.join("lock")).unwrap();
    only_builder.lock().unwrap();
    let last = directory.join("libgdrapi.so.2");
    if !last.exists() {
        for (name, text) in SOURCES {
            std::fs::write(directory.join(name), text).unwrap();
        }
        let status = Command::new("cc")
            .args("-shared -fPIC -Wall -Wextra -Werror -Wl,-soname,libcuda.so.1".split(' '))
            .args(missing.iter().map(|name| format!("-D{name}=not_{name}")))
            .args(["libcuda.c", "-o", "libcuda.so"])
            .current_dir(&directory)
            .status();
        assert!(status.expect("cannot run cc").success());
        std::os::unix::fs::symlink("libcuda.so", last).unwrap();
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
