//! What `ringbell sim` promises about the process that it starts.

use crate::manager::compile;
use crate::rig::{Network, Outcome, Running, sim, wait_for};
use std::fs;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::Command;

/// A directory with a private `TMPDIR`, in which scripts run.
struct Place(PathBuf);

impl Place {
    fn new(name: &str) -> Self {
        let path =
            std::env::temp_dir().join(format!("ringbell-test-{}-{name}", std::process::id()));
        fs::create_dir_all(path.join("tmp")).unwrap();
        Self(path)
    }

    fn script(&self, script: &str) -> Command {
        let mut command = sim("");
        command
            .args(["sh", "-c", script])
            .current_dir(&self.0)
            .env("TMPDIR", self.0.join("tmp"));
        command
    }

    fn run(&self, script: &str) -> Outcome {
        Running::start(self.script(script)).finish()
    }

    fn wait_until_ready(&self) {
        wait_for("the script to be ready", || self.0.join("ready").exists());
    }

    fn is_clean(&self) -> bool {
        fs::read_dir(self.0.join("tmp")).unwrap().next().is_none()
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

fn signal(target: i32, signal: i32) {
    // SAFETY: the target is a process or a group that this test started and has not reaped.
    assert_eq!(unsafe { libc::kill(target, signal) }, 0);
}

#[test]
fn the_exit_status_and_the_fatal_signal_come_back() {
    let place = Place::new("status");
    assert_eq!(place.run("exit 42").status.code(), Some(42));
    assert_eq!(
        place.run("kill -USR1 $$").status.signal(),
        Some(libc::SIGUSR1)
    );
    assert!(place.is_clean());
}

#[test]
fn signals_reach_the_program() {
    for (name, number) in [
        ("TERM", libc::SIGTERM),
        ("HUP", libc::SIGHUP),
        ("USR2", libc::SIGUSR2),
    ] {
        let place = Place::new(name);
        let running = Running::start(place.script(&format!(
            "trap 'exit 7' {name}; touch ready; while :; do sleep 0.01; done"
        )));
        place.wait_until_ready();
        signal(running.child.id() as i32, number);
        assert_eq!(running.finish().status.code(), Some(7));
        assert!(place.is_clean());
    }
}

#[test]
fn a_kill_leaves_no_file_process_or_socket() {
    for whole_group in [false, true] {
        let (place, network) = (Place::new("kill"), Network::new());
        let mut command = place.script("exec ibv_rc_pingpong");
        command.process_group(0);
        let running = network.serve(command);
        assert!(!place.is_clean() && !network.sockets(&["unix"]).is_empty());
        signal(
            running.child.id() as i32 * if whole_group { -1 } else { 1 },
            libc::SIGKILL,
        );
        // This returns only when the program has ended too.
        assert_eq!(running.finish().status.signal(), Some(libc::SIGKILL));
        wait_for("the files and sockets to go", || {
            place.is_clean() && network.sockets(&["unix"]).is_empty()
        });
    }
}

#[test]
fn the_next_run_sweeps_up_after_a_crash_of_the_machine() {
    let place = Place::new("sweep");
    fs::create_dir_all(place.0.join("tmp/ringbell-sim-0123456789abcdef/sys")).unwrap();
    let live = Running::start(place.script("touch ready; read line; ibv_devices"));
    place.wait_until_ready();
    place.run("true").clean();
    let mut live = live;
    drop(live.child.stdin.take());
    live.finish().clean().says("mlx5_0");
    assert!(place.is_clean());
}

#[test]
fn a_child_that_outlives_the_program_keeps_the_device() {
    let place = Place::new("orphan");
    let mut running =
        Running::start(place.script("(until [ -e go ]; do sleep 0.01; done; ibv_devices) &"));
    wait_for("ringbell to end", || running.has_ended());
    fs::write(place.0.join("go"), "").unwrap();
    running.finish().clean().says("mlx5_0");
    wait_for("the files to go", || place.is_clean());
}

#[test]
fn an_existing_preload_stays_first_and_still_works() {
    let place = Place::new("preload");
    let source = "int gethostname(char *name, unsigned long size) { __builtin_strcpy(name, \"preloaded\"); return 0; }";
    fs::write(place.0.join("mine.c"), source).unwrap();
    assert!(
        Command::new("cc")
            .args(["-shared", "-fPIC", "-o", "mine.so", "mine.c"])
            .current_dir(&place.0)
            .status()
            .unwrap()
            .success()
    );
    let mut command = place.script("echo \"<$LD_PRELOAD\"; bash -c 'echo $HOSTNAME'; ibv_devices");
    command
        .env("LD_PRELOAD", place.0.join("mine.so"))
        .env_remove("HOSTNAME");
    Running::start(command)
        .finish()
        .clean()
        .says(&format!("<{}/mine.so:", place.0.display()))
        .says("\npreloaded\n")
        .says("mlx5_0");
}

#[test]
fn an_open_device_has_no_network_port() {
    let network = Network::new();
    let mut command = sim("");
    command.arg("ibv_asyncwatch");
    let _watcher = network.start(command);
    wait_for("the engine to start", || {
        network
            .sockets(&["unix"])
            .iter()
            .any(|line| line.contains("@ringbell-sim/"))
    });
    assert_eq!(
        network.sockets(&["tcp", "tcp6", "udp", "udp6", "raw", "raw6"]),
        [""; 0]
    );
}

#[test]
fn bad_input_is_named() {
    for (options, program, code, message) in [
        ("", "no-such-program", 127, "cannot run no-such-program"),
        ("", "/dev/null", 126, "Permission denied"),
        ("--fabric a/b", "true", 1, "the fabric name `a/b` must be"),
        ("--profile roce,infiniband", "true", 1, "not both"),
        ("--profile fast", "true", 2, "no-blueflame"),
        ("--fault fail:0:rem_op_err", "true", 2, "`0` is not a count"),
        ("--fault fail:1:oops", "true", 2, "rem_access_err"),
        ("--fault delay:5", "true", 2, "`5` is not a time"),
        ("--fault explode", "true", 2, "fail:N:STATUS"),
    ] {
        let mut command = sim(options);
        command.arg(program);
        assert_eq!(
            Running::start(command).finish().says(message).status.code(),
            Some(code)
        );
    }
    let mut command = sim("");
    command.arg("true").env("TMPDIR", "/no/such/place");
    Running::start(command)
        .finish()
        .says("/no/such/place")
        .says("TMPDIR");
}

#[test]
fn a_child_forked_during_a_registration_can_use_the_device() {
    let mut command = sim("");
    command.arg(compile("cc", "forks", &["-libverbs", "-pthread"]));
    Network::new()
        .start(command)
        .finish()
        .succeeded()
        .says("all children ended");
}

#[test]
fn address_sanitizer_starts_and_keeps_the_users_options() {
    let program = compile("cc", "sanitized", &["-fsanitize=address", "-libverbs"]);
    let run = |arguments: &[&str]| {
        let mut command = sim("");
        command
            .arg(&program)
            .args(arguments)
            .env("ASAN_OPTIONS", "exitcode=42");
        Network::new().start(command).finish()
    };
    run(&[]).clean().says("registered on mlx5_0");
    assert_eq!(
        run(&["careless"]).says("heap-use-after-free").status.code(),
        Some(42)
    );
}
