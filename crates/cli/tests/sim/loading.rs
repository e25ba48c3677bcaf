//! How `ringbell run` gets into a program, and what `--stats` says. The programs are in `loading/`.

use crate::rig::{Outcome, Running, launcher, sim};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use tempfile::TempDir;

const RINGBELL: &str = env!("CARGO_BIN_EXE_ringbell");
const LIBRARY: &str = concat!(env!("OUT_DIR"), "/libringbell_run.so");

/// A test's own directory, and a fabric of the same name.
struct Bench(TempDir);

impl Bench {
    fn new() -> Self {
        Self(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap())
    }

    fn build(&self, name: &str, source: &str, options: &[&str]) -> PathBuf {
        let output = self.0.path().join(name);
        let mut cc = Command::new("cc");
        cc.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/sim/loading"));
        cc.args(["-Wall", "-Wextra", "-Werror", source, "-o"]);
        cc.arg(&output).args(options).arg("-ldl");
        assert!(cc.status().expect("cannot run cc").success());
        output
    }

    fn options(&self) -> String {
        format!(
            "--fabric load{}",
            self.0.path().file_name().unwrap().display()
        )
    }

    fn run(&self, swapped: bool, program: impl AsRef<Path>, arguments: &str) -> Outcome {
        let mut command = launcher(&self.options(), swapped);
        command.arg(program.as_ref());
        command.args(arguments.split_whitespace());
        Running::start(command).finish()
    }

    /// With no `ringbell run`, and these libraries after the sim's.
    fn preloading(&self, libraries: &str, program: &Path, arguments: &str) -> Outcome {
        let script = r#"LD_PRELOAD="$LD_PRELOAD:$0" RINGBELL_STATS=1 exec "$@""#;
        let mut command = sim(&self.options());
        command.args(["sh", "-c", script, libraries]).arg(program);
        command.args(arguments.split_whitespace());
        Running::start(command).finish()
    }
}

/// `ringbell run --stats` with no sim.
fn alone(program: impl AsRef<Path>, arguments: &[&str]) -> Outcome {
    let mut command = Command::new(RINGBELL);
    command.args(["run", "--stats", "--"]).arg(program.as_ref());
    command.args(arguments).env("SYSFS_PATH", "/nonexistent");
    Running::start(command).finish()
}

/// What the program printed before "done".
fn said(outcome: &Outcome) -> &str {
    let before = outcome.text.split_once("done\n");
    before.unwrap_or_else(|| panic!("{}", outcome.text)).0
}

/// The lines of `--stats`, without their labels.
fn report(outcome: &Outcome) -> Vec<&str> {
    let lines = outcome.text.lines();
    let ours = lines.filter_map(|line| line.strip_prefix("ringbell run[")?.split_once("]: "));
    ours.map(|(_, line)| line).collect()
}

const COLLECTIVE: Option<[u64; 3]> = Some([201, 51, 201]);
const MIXTURE: Option<[u64; 3]> = Some([32, 32, 64]);

#[test]
fn a_program_that_loads_verbs_gets_the_fast_path() {
    let bench = Bench::new();
    let program = bench.build("collective", "collective.c", &[]);
    let stock = bench
        .run(false, &program, "local dlvsym handle")
        .succeeded();
    for way in [
        "local _ handle",
        "global _ handle",
        "global _ default",
        "global _ program",
    ] {
        for arguments in ["dlvsym", "dlsym"].map(|call| way.replace('_', call)) {
            let swapped = bench.run(true, &program, &arguments).succeeded();
            assert_eq!(swapped.through_ringbell(), COLLECTIVE, "{arguments}");
            assert_eq!(report(&swapped).len(), 1, "{}", swapped.text);
            assert_eq!(said(&swapped), said(&stock));
        }
    }
    let bare = bench.preloading(LIBRARY, &program, "local dlvsym handle");
    assert_eq!(bare.succeeded().through_ringbell(), COLLECTIVE);
}

#[test]
fn linked_and_loaded_calls_mix() {
    let bench = Bench::new();
    let program = bench.build("mixture", "mixture.c", &["-lrdmacm", "-libverbs"]);
    assert_eq!(
        bench.run(true, &program, "").clean().through_ringbell(),
        MIXTURE
    );
    let nested = format!("run --stats -- {}", program.display());
    let nested = bench.run(true, RINGBELL, &nested).clean();
    assert_eq!(
        (nested.through_ringbell(), report(&nested).len()),
        (MIXTURE, 1)
    );
}

#[test]
fn every_other_lookup_resolves_as_before() {
    let bench = Bench::new();
    let library = |name, options: &[&str]| {
        let options = [options, &["-shared", "-fPIC"]].concat();
        bench.build(name, "probe.c", &options).display().to_string()
    };
    let linked = library("liblinked.so", &[]);
    let private = library("private.so", &["-DPRIVATE"]);
    let member = library("libmember.so", &["-DPROBE=probe_member"]);
    let group = library("group.so", &["-Wl,--no-as-needed", &member, "-libverbs"]);
    let program = bench.build("lookups", "lookups.c", &["-rdynamic", &linked]);
    let plugins = format!("{private} {group}");
    let [stock, swapped] =
        [false, true].map(|swapped| bench.run(swapped, &program, &plugins).clean());
    let stock = stock
        .says("program in RTLD_NEXT, everywhere@, errno 33: liblinked.so")
        .says("private in RTLD_DEFAULT, only_private@, errno 33: private.so")
        .says("member in RTLD_DEFAULT, ibv_create_qp@, errno 33: libibverbs.so.1")
        .says("handle, ibv_create_qp@IBVERBS_1.1, errno 33: libibverbs.so.1");
    assert_eq!(said(&stock).lines().count(), said(&swapped).lines().count());
    for (before, now) in said(&stock).lines().zip(said(&swapped).lines()) {
        let (lookup, _) = before.split_once(": ").unwrap_or_default();
        // That search starts after ringbell's library.
        let passes_by = lookup.contains("RTLD_NEXT") && !lookup.starts_with("program");
        match before.ends_with("(hooked)") && !passes_by {
            true => assert_eq!(
                now,
                format!("{lookup}: libringbell_run.so no error (hooked)")
            ),
            false => assert_eq!(now, before),
        }
    }
}

#[test]
fn other_preloaded_wrappers_keep_working_on_either_side() {
    let bench = Bench::new();
    let mixture = bench.build("mixture", "mixture.c", &["-lrdmacm", "-libverbs"]);
    let collective = bench.build("collective", "collective.c", &[]);
    let by_version = r#"-DFIND=dlvsym(RTLD_NEXT,"ibv_create_cq","IBVERBS_1.1")"#;
    for options in [
        &[r#"-DFIND=dlsym(RTLD_NEXT,"ibv_create_cq")"#][..],
        &[r#"-DFIND=dlsym(dlopen("libibverbs.so.1",RTLD_NOW),"ibv_create_cq")"#],
        &[by_version],
        &[by_version, "-DWRAPS_DLSYM"],
    ] {
        let tracer = bench.build(
            "tracer.so",
            "tracer.c",
            &[options, &["-shared", "-fPIC"]].concat(),
        );
        let tracer = tracer.display();
        for order in [format!("{tracer}:{LIBRARY}"), format!("{LIBRARY}:{tracer}")] {
            eprintln!("{options:?} {order}");
            let outcome = bench.preloading(&order, &mixture, "").clean();
            // It sees the linked calls, and no others.
            assert_eq!(said(&outcome), "traced\n".repeat(8));
            assert_eq!(
                (outcome.through_ringbell(), report(&outcome).len()),
                (MIXTURE, 1)
            );
            if options.contains(&"-DWRAPS_DLSYM") {
                let outcome = bench.preloading(&order, &collective, "local dlsym handle");
                assert_eq!(
                    outcome.succeeded().says("looked up").through_ringbell(),
                    COLLECTIVE
                );
            }
        }
    }
}

#[test]
fn a_caller_of_an_older_symbol_version_keeps_its_abi() {
    let bench = Bench::new();
    let program = bench.build("old", "old_version.c", &["-libverbs"]);
    bench
        .run(true, program, "")
        .clean()
        .says("done")
        .says("1 CQ: verbs never posted");
}

#[test]
fn a_program_that_uses_ringbell_itself_works() {
    let outcome = Bench::new().run(true, RINGBELL, "selftest").succeeded();
    // Its native queues stay its own, and those that it gives to libmlx5 are taken over.
    assert!(outcome.through_ringbell() > Some([1, 0, 0]));
    assert!(
        !outcome.text.contains("libringbell_run"),
        "{}",
        outcome.text
    );
    outcome.says("the program drives it through mlx5dv");
}

#[test]
fn the_c_library_and_the_header_swap_work() {
    const HEADERS: &str = concat!("-I", env!("CARGO_MANIFEST_DIR"), "/../../include");
    const RINGBELL: &str = concat!(env!("OUT_DIR"), "/libringbell.so");
    let bench = Bench::new();
    let example = "../../../../../c-examples/first_write.c";
    let native = bench.build("native", example, &[HEADERS, RINGBELL]);
    let native = bench
        .run(true, native, "")
        .clean()
        .says("request 7 is done");
    assert_eq!(native.through_ringbell(), Some([0; 3]));

    let swap = [
        "-DRINGBELL_REPLACE_VERBS",
        HEADERS,
        RINGBELL,
        "-lrdmacm",
        "-libverbs",
    ];
    let ported = bench.build("ported", "mixture.c", &swap);
    assert_eq!(
        bench.run(true, ported, "").clean().through_ringbell(),
        MIXTURE
    );
}

/// Python wheels carry their libraries under other names.
#[test]
fn a_private_copy_of_libibverbs_gets_its_calls() {
    let bench = Bench::new();
    let found = Command::new("cc")
        .arg("-print-file-name=libibverbs.so")
        .output();
    let mut bytes =
        std::fs::read(String::from_utf8(found.unwrap().stdout).unwrap().trim()).unwrap();
    let (old, new) = (b"libibverbs.so.1\0", b"libibverbs-1.so\0");
    let at = bytes
        .windows(old.len())
        .position(|name| name == old)
        .unwrap();
    bytes[at..][..new.len()].copy_from_slice(new);
    let copy = bench.0.path().join("libibverbs-1.so");
    std::fs::write(&copy, bytes).unwrap();
    let options = [
        "-shared",
        "-fPIC",
        "-Wl,-rpath,$ORIGIN",
        copy.to_str().unwrap(),
    ];
    let plugin = bench.build("wheel.so", "wheel.c", &options);
    let (program, steps) = (
        bench.build("ending", "ending.c", &[]),
        plugin.to_str().unwrap(),
    );
    let [stock, swapped] =
        [false, true].map(|swapped| bench.run(swapped, &program, steps).succeeded());
    assert_eq!(said(&swapped), said(&stock));
}

#[test]
fn a_program_with_address_sanitizer_starts() {
    let bench = Bench::new();
    let program = bench.build("collective", "collective.c", &["-fsanitize=address"]);
    let outcome = bench.run(true, &program, "local dlvsym handle");
    assert_eq!(outcome.succeeded().through_ringbell(), COLLECTIVE);

    let program = bench.build("ending", "ending.c", &["-fsanitize=address"]);
    alone(&program, &[]).succeeded();
    let mut bare = Command::new(program);
    bare.env("LD_PRELOAD", LIBRARY);
    Running::start(bare).finish().succeeded();
    let program = bench.build("own", "ending.c", &["-fsanitize=address", "-DOWN_OPTIONS"]);
    alone(&program, &[]).succeeded();
}

#[track_caller]
fn reports(outcome: &Outcome, expected: &[&str]) {
    let lines = report(outcome);
    let fits = lines
        .iter()
        .zip(expected)
        .all(|(line, part)| line.contains(part));
    assert!(
        fits && lines.len() == expected.len(),
        "not {expected:?}:\n{}",
        outcome.text
    );
}

#[test]
fn stats_say_once_why_no_device_was_opened() {
    let bench = Bench::new();
    let program = bench.build("ending", "ending.c", &[]);
    let helpers = ["-c", "env true; (env true); env true | cat"];
    reports(
        &alone("bash", &helpers),
        &["no process was seen to load libibverbs"],
    );
    reports(
        &alone(&program, &["load"]),
        &["this machine has no RDMA device"],
    );
    reports(
        &bench.run(true, &program, "load fork"),
        &["loaded, but no device was opened"],
    );
    reports(
        &alone(&program, &["kill"]),
        &["; the program was killed by SIGKILL"],
    );

    let refused = ["failed to open a device: Invalid argument"];
    reports(
        &bench.run(true, &program, "load fail-to-open").clean(),
        &refused,
    );

    let bare = |steps| bench.preloading(LIBRARY, &program, steps);
    reports(&bare("load fail-to-open"), &refused);
    reports(&bare("fork"), &["it did not load libibverbs"]);
    reports(
        &bare("load"),
        &["it loaded libibverbs, but opened no device"],
    );
}

#[test]
fn stats_name_a_program_that_takes_no_preload() {
    let bench = Bench::new();
    let fixed = bench.build("static\x1b[2J", "empty.c", &["-static"]);
    reports(
        &alone(fixed, &[]),
        &[r"static\u{1b}[2J did not load ringbell: it is statically linked"],
    );
}

#[test]
fn stats_explain_a_process_that_opened_a_device() {
    let bench = Bench::new();
    let program = bench.build("ending", "ending.c", &[]);
    let run = |steps: &str| bench.run(true, &program, &format!("load open {steps}"));
    let idle = [
        "0 sends",
        "nothing was taken over: the program posted no request",
    ];
    for steps in ["", "fork", "close-stderr"] {
        reports(&run(steps).clean(), &idle);
    }
    reports(
        &run("_exit").clean(),
        &["it opened a device, but left by _exit"],
    );
    let killed = run("kill");
    reports(&killed, &["it opened a device, but was killed by SIGKILL"]);
    assert_eq!(killed.status.signal(), Some(libc::SIGKILL));
}

#[test]
fn stats_name_a_device_that_stays_and_print_its_name_as_text() {
    let bench = Bench::new();
    let program = bench.build("ending", "ending.c", &[]);
    let mut command = launcher(&bench.options(), true);
    command
        .arg(program)
        .args(["load", "open-renamed"])
        .env("MLX5_QP_SIGNATURE", "1");
    let device = r"1 device (odd\u{1b}[2J\n): ";
    reports(
        &Running::start(command).finish().succeeded(),
        &["0 sends", "nothing was taken over", device],
    );
}
