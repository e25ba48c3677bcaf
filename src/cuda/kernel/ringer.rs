//! Who rings the doorbell of a kernel's QP, and the thread that does where the GPU may not.

use core::fmt;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Acquire;
use core::time::Duration;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, JoinHandle};
use std::time::Instant;
use std::vec::Vec;

use super::lent::LentQueuePair;
use crate::arch;
use crate::mlx5::wqe;
use crate::queue::doorbell::Doorbell;
use crate::verbs::Error;
use crate::verbs::handle::locked;

const VARIABLE: &str = "RINGBELL_RINGER";

/// Who rings the doorbell for a kernel's requests. Kernels are the same for both.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ringer {
    /// The thread that posts. The driver must let the GPU reach the NIC's register.
    Gpu,
    /// One thread of the process, for all such QPs. It needs no privilege.
    Cpu,
}

impl Ringer {
    /// What the option and the variable force, if either does, and why.
    pub(super) fn forced(option: Option<Self>) -> Result<Option<(Self, &'static str)>, Error> {
        let refusal = |because| Error::NoEffect {
            setting: VARIABLE,
            because,
        };
        let value = std::env::var_os(VARIABLE).unwrap_or_default();
        let variable = match &*value.to_string_lossy().trim().to_ascii_lowercase() {
            "" => None,
            "gpu" => Some(Self::Gpu),
            "cpu" => Some(Self::Cpu),
            _ => return Err(refusal("it must be `gpu` or `cpu`")),
        };
        match (option, variable) {
            (Some(option), Some(variable)) if option != variable => {
                Err(refusal("the program asks for the other ringer: unset it"))
            }
            (Some(ringer), _) => Ok(Some((ringer, "the program asked for it"))),
            (None, _) => Ok(variable.map(|ringer| (ringer, "RINGBELL_RINGER asks for it"))),
        }
    }
}

/// Its name in `RINGBELL_RINGER`.
impl fmt::Display for Ringer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Gpu => "gpu",
            Self::Cpu => "cpu",
        })
    }
}

/// One QP, as the thread sees it.
struct Bell {
    /// What kernels take for the record. The NIC could run ahead of the doorbells on the real one,
    /// and its 16 bits could then come round to a value that has been rung already.
    mailbox: *mut u32,
    rung: u32,
    record: *mut u32,
    qp_number: u32,
    doorbell: Doorbell,
}

// SAFETY: the words are tied to no thread.
unsafe impl Send for Bell {}

impl Bell {
    fn ring_if_due(&mut self) -> bool {
        // SAFETY: `Watch` keeps the word, which is aligned.
        let word = unsafe { AtomicU32::from_ptr(self.mailbox) }.load(Acquire);
        if core::mem::replace(&mut self.rung, word) == word {
            return false;
        }
        arch::after_owner_read();
        // SAFETY: `Watch` keeps the record, and no kernel has its address.
        unsafe { arch::publish(self.record, word) };
        // As a kernel does, it names the next free block.
        let [index, _] = wqe::control_index(u32::from_be(word));
        let ring = || {
            (self.doorbell.next_half()).ring(index | wqe::control_qp(self.qp_number)[0]);
            arch::flush_stores();
        };
        arch::flush_stores();
        match self.doorbell.lock() {
            Some(lock) => lock.hold(ring),
            None => ring(),
        }
        true
    }
}

enum Command {
    Watch(Bell),
    /// The address of a mailbox. The sender is dropped once the thread has let go of it.
    Forget(usize, Sender<()>),
    End,
}

fn serve(commands: &Receiver<Command>) {
    /// It spins for this long after a doorbell, and then naps between looks.
    const ALERT: Duration = Duration::from_millis(100);
    const NAP: Duration = Duration::from_micros(100);
    let (mut bells, mut idle_since) = (Vec::new(), None);
    loop {
        match commands.try_recv() {
            Ok(Command::Watch(bell)) => bells.push(bell),
            Ok(Command::Forget(mailbox, _answer)) => {
                bells.retain(|bell| bell.mailbox.addr() != mailbox)
            }
            Ok(Command::End) | Err(TryRecvError::Disconnected) => return,
            Err(TryRecvError::Empty) => {}
        }
        if (bells.iter_mut()).fold(false, |any, bell| bell.ring_if_due() | any) {
            idle_since = None;
        } else if idle_since.get_or_insert_with(Instant::now).elapsed() < ALERT {
            thread::yield_now();
        } else {
            thread::sleep(NAP);
        }
    }
}

/// It lasts as long as any QP needs it.
struct Thread {
    commands: Sender<Command>,
    handle: Option<JoinHandle<()>>,
}

impl Thread {
    fn shared() -> Result<Arc<Self>, Error> {
        static RUNNING: Mutex<Weak<Thread>> = Mutex::new(Weak::new());
        let mut running = locked(&RUNNING);
        if let Some(thread) = running.upgrade() {
            return Ok(thread);
        }
        let (commands, received) = mpsc::channel();
        let builder = thread::Builder::new().name("ringbell-ringer".into());
        let call = "pthread_create";
        let handle = (builder.spawn(move || serve(&received)))
            .map_err(|error| Error::Call { call, error })?;
        let handle = Some(handle);
        let thread = Arc::new(Self { commands, handle });
        *running = Arc::downgrade(&thread);
        Ok(thread)
    }

    fn tell(&self, command: Command) {
        // It listens until it is told to end.
        let _ = self.commands.send(command);
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        self.tell(Command::End);
        self.handle.take().map(JoinHandle::join);
    }
}

/// Has the thread ring for a QP, until this drops.
pub(super) struct Watch {
    mailbox: usize,
    thread: Arc<Thread>,
}

impl Watch {
    /// # Safety
    /// The QP is new and `mailbox` is an aligned 0. Both outlive the result.
    pub unsafe fn new(lent: &LentQueuePair, mailbox: *mut u32) -> Result<Self, Error> {
        let thread = Thread::shared()?;
        thread.tell(Command::Watch(Bell {
            mailbox,
            rung: 0,
            record: lent.record,
            qp_number: lent.qp.qp_number(),
            // SAFETY: the QP keeps the register, and was made without BlueFlame.
            doorbell: unsafe { Doorbell::plain(lent.register) }?,
        }));
        let mailbox = mailbox.addr();
        Ok(Self { mailbox, thread })
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let (answer, forgotten) = mpsc::channel();
        self.thread.tell(Command::Forget(self.mailbox, answer));
        let _ = forgotten.recv();
    }
}
