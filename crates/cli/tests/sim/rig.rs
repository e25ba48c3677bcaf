//! Runs programs under `ringbell sim`, inside a network namespace that has only loopback.

use std::ffi::CStr;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// Only a hang should reach it.
const DEADLINE: Duration = Duration::from_secs(120);

/// Waits until `done`, and fails if that seems never to come.
pub fn wait_for(what: &str, mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < DEADLINE, "gave up waiting for {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

/// `ringbell sim OPTIONS -- `, ready for the program and its arguments.
pub fn sim(options: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ringbell"));
    command
        .arg("sim")
        .args(options.split_whitespace())
        .arg("--");
    if let Some(prefix) = std::env::var_os("RDMA_PREFIX").map(PathBuf::from) {
        assert!(
            prefix.join("lib/libibverbs.so.1").exists(),
            "RDMA_PREFIX has no lib/libibverbs.so.1"
        );
        let path = format!(
            "{}/bin:{}",
            prefix.display(),
            std::env::var("PATH").unwrap_or_default()
        );
        command
            .env("PATH", path)
            .env("LD_LIBRARY_PATH", prefix.join("lib"));
    }
    command
}

/// As [`sim`], and if `swapped` with `ringbell run --stats -- ` after that.
pub fn launcher(options: &str, swapped: bool) -> Command {
    let mut command = sim(options);
    if swapped {
        command.args([env!("CARGO_BIN_EXE_ringbell"), "run", "--stats", "--"]);
    }
    command
}

/// What a program left: its status, and its standard output followed by its standard error.
pub struct Outcome {
    pub status: ExitStatus,
    pub text: String,
}

impl Outcome {
    #[track_caller]
    pub fn succeeded(self) -> Self {
        let hint = match self.status.code() {
            Some(127) => {
                "; the tests need ibverbs-providers, ibverbs-utils, perftest and ucx-utils"
            }
            _ => "",
        };
        assert!(
            self.status.success(),
            "{}{hint}\n{}",
            self.status,
            self.text
        );
        self
    }

    /// It succeeded, and the sim had no complaint.
    #[track_caller]
    pub fn clean(self) -> Self {
        assert!(!self.text.contains("ringbell sim["), "{}", self.text);
        self.succeeded()
    }

    #[track_caller]
    pub fn says(self, expected: &str) -> Self {
        assert!(
            self.text.contains(expected),
            "no `{expected}` ({}) in:\n{}",
            self.status,
            self.text
        );
        self
    }

    /// The sends, receives and completions that `--stats` reports, if it does, in all processes.
    pub fn through_ringbell(&self) -> Option<[u64; 3]> {
        let counts = |line: &str| {
            let words = line.split_once("through ringbell: ")?.1.split(' ');
            <[u64; 3]>::try_from(words.flat_map(str::parse).collect::<Vec<_>>()).ok()
        };
        let all = self.text.lines().filter_map(counts);
        all.reduce(|sum, more| [0, 1, 2].map(|at| sum[at] + more[at]))
    }

    /// The lines that are rows of at least `columns` numbers.
    pub fn rows(&self, columns: usize) -> Vec<Vec<f64>> {
        let numbers = |line: &str| {
            line.split_whitespace()
                .filter(|word| *word != "Final:")
                .map(str::parse)
                .collect::<Result<Vec<f64>, _>>()
                .ok()
        };
        self.text
            .lines()
            .filter_map(numbers)
            .filter(|row| row.len() >= columns)
            .collect()
    }
}

/// A started program. It is killed if the test ends first.
pub struct Running {
    pub child: Child,
    output: Option<JoinHandle<String>>,
}

impl Running {
    pub fn start(mut command: Command) -> Self {
        fn read(mut pipe: impl Read) -> String {
            let mut bytes = Vec::new();
            pipe.read_to_end(&mut bytes).unwrap();
            String::from_utf8_lossy(&bytes).into_owned()
        }
        command.stdin(Stdio::piped());
        // On one pipe a warning could land in the middle of a row of results.
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        // SAFETY: the closure makes only a system call.
        unsafe {
            // Under nohup, tests of that signal would hang.
            command.pre_exec(|| {
                libc::signal(libc::SIGHUP, libc::SIG_DFL);
                Ok(())
            })
        };
        let mut child = command.spawn().unwrap();
        let (results, warnings) = (child.stdout.take().unwrap(), child.stderr.take().unwrap());
        let warnings = thread::spawn(|| read(warnings));
        let output = thread::spawn(|| read(results) + &warnings.join().unwrap());
        Self {
            child,
            output: Some(output),
        }
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    /// Waits for the program, and for every descendant that shares its output.
    pub fn finish(mut self) -> Outcome {
        let start = Instant::now();
        while !self.has_ended() && start.elapsed() < DEADLINE {
            thread::sleep(Duration::from_millis(5));
        }
        self.child.kill().unwrap();
        let (status, output) = (self.child.wait().unwrap(), self.output.take().unwrap());
        wait_for("the program's descendants to end", || output.is_finished());
        Outcome {
            status,
            text: output.join().unwrap(),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn checked(result: libc::c_int) -> io::Result<libc::c_int> {
    if result < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(result)
    }
}

fn write_file(path: &CStr, text: &str) -> io::Result<()> {
    // SAFETY: the pointers are valid; the descriptor closes at the exec that follows.
    unsafe {
        let fd = checked(libc::open(path.as_ptr(), libc::O_WRONLY | libc::O_CLOEXEC))?;
        checked(libc::write(fd, text.as_ptr().cast(), text.len()) as libc::c_int).map(drop)
    }
}

fn isolate(uid_map: &str, gid_map: &str) -> io::Result<()> {
    // SAFETY: the request is plain data, and each call gets valid arguments.
    unsafe {
        if libc::unshare(libc::CLONE_NEWNET) < 0 {
            checked(libc::unshare(libc::CLONE_NEWUSER | libc::CLONE_NEWNET))?;
            write_file(c"/proc/self/setgroups", "deny")?;
            write_file(c"/proc/self/uid_map", uid_map)?;
            write_file(c"/proc/self/gid_map", gid_map)?;
        }
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
        request.ifr_ifru.ifru_flags = libc::IFF_UP as _;
        let socket = checked(libc::socket(
            libc::AF_INET,
            libc::SOCK_DGRAM | libc::SOCK_CLOEXEC,
            0,
        ))?;
        checked(libc::ioctl(socket, libc::SIOCSIFFLAGS, &request)).map(drop)
    }
}

/// The sim names such a socket by its port space and port, with the top bit set.
fn is_rdma_cm_listener(line: &str) -> bool {
    let number = line
        .rsplit('/')
        .next()
        .and_then(|last| last.parse::<u32>().ok());
    line.contains(" 00010000 ") && line.contains("@ringbell-sim/") && number >= Some(1 << 31)
}

/// A network namespace, kept alive by a process that ends with the test.
pub struct Network {
    holder: Child,
}

impl Network {
    pub fn new() -> Self {
        // SAFETY: these calls cannot fail.
        let [uid_map, gid_map] =
            unsafe { [libc::geteuid(), libc::getegid()] }.map(|id| format!("{id} {id} 1"));
        let mut holder = Command::new("cat");
        // SAFETY: `isolate` makes only system calls.
        unsafe {
            holder
                .stdin(Stdio::piped())
                .pre_exec(move || isolate(&uid_map, &gid_map))
        };
        let holder = holder.spawn().expect(
            "cannot make a network namespace: run as root or allow user namespaces \
             (on Ubuntu, sysctl kernel.apparmor_restrict_unprivileged_userns=0)",
        );
        Self { holder }
    }

    fn proc(&self, file: &str) -> String {
        format!("/proc/{}/{file}", self.holder.id())
    }

    pub fn start(&self, mut command: Command) -> Running {
        let own_users = fs::read_link(self.proc("ns/user")).unwrap()
            != fs::read_link("/proc/self/ns/user").unwrap();
        let names = &["ns/user", "ns/net"][usize::from(!own_users)..];
        let spaces: Vec<_> = names
            .iter()
            .map(|name| File::open(self.proc(name)).unwrap())
            .collect();
        // SAFETY: the closure makes only system calls.
        unsafe {
            command.pre_exec(move || {
                spaces
                    .iter()
                    .try_for_each(|space| checked(libc::setns(space.as_raw_fd(), 0)).map(drop))
            })
        };
        Running::start(command)
    }

    /// The lines of these tables of `/proc/net`, less their headings.
    pub fn sockets(&self, tables: &[&str]) -> Vec<String> {
        let read =
            |table| fs::read_to_string(self.proc(&format!("net/{table}"))).unwrap_or_default();
        tables
            .iter()
            .flat_map(|table| {
                read(table)
                    .lines()
                    .skip(1)
                    .map(str::to_owned)
                    .collect::<Vec<_>>()
            })
            .collect()
    }

    /// Starts a server, and waits until it listens.
    pub fn serve(&self, command: Command) -> Running {
        let mut server = self.start(command);
        let listens = || {
            self.sockets(&["tcp", "tcp6"])
                .iter()
                .any(|line| line.split_whitespace().nth(3) == Some("0A"))
                || self
                    .sockets(&["unix"])
                    .iter()
                    .any(|line| is_rdma_cm_listener(line))
        };
        wait_for("the server to listen", || listens() || server.has_ended());
        if server.has_ended() {
            panic!(
                "the server ended early:\n{}",
                server.finish().succeeded().text
            );
        }
        server
    }

    /// Starts `line` as a server and as its client, each under its own `ringbell sim`.
    pub fn start_pair(&self, options: [&str; 2], line: &str) -> [Running; 2] {
        self.start_swapped(options, [false; 2], line)
    }

    /// As `start_pair`, with either side under `ringbell run` too.
    fn start_swapped(&self, options: [&str; 2], swapped: [bool; 2], line: &str) -> [Running; 2] {
        let [server, mut client] = [0, 1].map(|side| {
            let mut command = launcher(options[side], swapped[side]);
            command.args(line.split_whitespace());
            command
        });
        client.arg("127.0.0.1");
        [self.serve(server), self.start(client)]
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        let _ = self.holder.kill();
        let _ = self.holder.wait();
    }
}

/// Runs a server and its client to a clean end: plain, with both under `ringbell run`, and with one
/// of them. `check` sees what the client left each time.
pub fn pairs(options: &str, line: &str, check: impl Fn(Outcome)) {
    // These drive their queues themselves, or use a transport that stays with libmlx5.
    let stays = ["_mlx5", "XRC", "xsrq", "-c DC"]
        .iter()
        .any(|word| line.contains(word));
    let one_side = line.len().is_multiple_of(2);
    for swapped in [[false; 2], [true; 2], [one_side, !one_side]] {
        eprintln!("ringbell sim {options} -- {line}, under ringbell run: {swapped:?}");
        let network = Network::new();
        let [server, client] = network.start_swapped([options; 2], swapped, line);
        let (client, server) = (client.finish().clean(), server.finish().clean());
        assert_eq!(
            [&server, &client].map(|side| side.through_ringbell().is_some()),
            swapped
        );
        if let Some([sends, _, completions]) = client.through_ringbell() {
            let text = &client.text;
            assert_eq!([sends != 0, completions != 0], [!stays; 2], "{text}");
            assert!(stays || !text.contains("is libmlx5's"), "{text}");
        }
        check(client);
    }
}
