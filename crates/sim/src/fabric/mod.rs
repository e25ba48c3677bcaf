//! Joins the engines of several processes. Each claims a slot, and the slot is the top of its QP
//! numbers, so a packet's QP number says where to send it.

mod link;
mod ring;
pub(crate) mod service;
pub(crate) mod socket;

use crate::engine::packet::Request;
use crate::engine::{Engine, Route, Wire, report};
use crate::error::{Error, Result, require};
use link::{Requester, Responder};
use rustix::event::{Timespec, epoll};
use rustix::io::Errno;
use rustix::process::Uid;
use socket::Socket;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub(crate) const QPS_PER_PROCESS: u32 = 1 << 14;
/// The first and the last slot would hold reserved QP numbers.
const SLOTS: Range<u32> = 1..(1 << 24) / QPS_PER_PROCESS - 1;
/// The epoll key of the listener. A requester's key is its slot, and responders' lie above those.
const LISTENER: u64 = 0;
const PACKETS_PER_TURN: usize = 256;
/// How long an unreliable packet waits for a program that has fallen behind.
const PATIENCE: Duration = Duration::from_millis(200);

fn qpns_of(slot: u32) -> Range<u32> {
    slot * QPS_PER_PROCESS..(slot + 1) * QPS_PER_PROCESS
}

struct Caller {
    link: Responder,
    held_since: Option<Instant>,
    blocked: bool,
}

struct Fabric {
    name: String,
    user: Uid,
    slot: u32,
    listener: Socket,
    epoll: Arc<OwnedFd>,
    /// By the slot that they lead to.
    requesters: BTreeMap<u32, Requester>,
    /// Accepted, but their memory has not arrived yet.
    greeting: BTreeMap<u64, Socket>,
    callers: BTreeMap<u64, Caller>,
    last_key: u64,
    last_complaint: Option<Error>,
}

fn watch(epoll: &OwnedFd, socket: &Socket, key: u64) -> Result<()> {
    epoll::add(
        epoll,
        socket,
        epoll::EventData::new_u64(key),
        epoll::EventFlags::IN,
    )
    .map_err(|error| Error::os("watch a socket", error))
}

fn claim_slot(name: &str, slots: Range<u32>) -> Result<(u32, Socket)> {
    let count = slots.len() as u32;
    // Starting at the process id keeps a newcomer off the QP numbers of one that has just died.
    for slot in (0..count).map(|nth| slots.start + (std::process::id() + nth) % count) {
        match Socket::listen(name, slot) {
            Err(Errno::ADDRINUSE) => {}
            Err(error) => return Err(Error::os(format_args!("join fabric `{name}`"), error)),
            Ok(listener) => return Ok((slot, listener)),
        }
    }
    Err(Error::busy(format!(
        "fabric `{name}` already has {count} processes"
    )))
}

impl Fabric {
    fn join(name: &str, slots: Range<u32>) -> Result<Self> {
        let unmapped = std::fs::read("/proc/self/uid_map").is_ok_and(|map| map.is_empty());
        require!(
            !unmapped,
            "this user namespace maps no user, so users cannot be told apart"
        );
        let (slot, listener) = claim_slot(name, slots)?;
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)
            .map_err(|error| Error::os("create an epoll set", error))?;
        watch(&epoll, &listener, LISTENER)?;
        Ok(Self {
            name: name.to_owned(),
            user: rustix::process::geteuid(),
            slot,
            listener,
            epoll: Arc::new(epoll),
            requesters: BTreeMap::new(),
            greeting: BTreeMap::new(),
            callers: BTreeMap::new(),
            last_key: SLOTS.end.into(),
            last_complaint: None,
        })
    }

    /// The peer sees only a dead link, so the cause is told here.
    fn complain(&mut self, error: Error) {
        if self.last_complaint.as_ref() != Some(&error) {
            report::print(self.last_complaint.insert(error));
        }
    }

    fn connect(&mut self, slot: u32) -> Result<Route> {
        let socket = match Socket::connect(&self.name, slot, self.user) {
            Ok(socket) => socket,
            Err(Errno::AGAIN) => return Ok(Route::Full),
            Err(Errno::CONNREFUSED | Errno::ACCESS) => return Ok(Route::Unreachable),
            Err(error) => return Err(Error::os("reach another process", error)),
        };
        self.open_link(slot, socket)
    }

    fn open_link(&mut self, slot: u32, socket: Socket) -> Result<Route> {
        watch(&self.epoll, &socket, slot.into())?;
        let link = match Requester::offer(socket) {
            // The peer has died since it was reached.
            Err(error) if matches!(error.errno(), libc::EPIPE | libc::ECONNRESET) => {
                return Ok(Route::Unreachable);
            }
            link => link?,
        };
        self.requesters.insert(slot, link);
        Ok(Route::Open)
    }

    fn handle_event(&mut self, key: u64) -> Result<()> {
        if key == LISTENER {
            let socket = match self.listener.accept(self.user) {
                Err(Errno::ACCESS | Errno::AGAIN | Errno::CONNABORTED) => return Ok(()),
                accepted => accepted.map_err(|error| Error::os("accept another process", error))?,
            };
            self.last_key += 1;
            watch(&self.epoll, &socket, self.last_key)?;
            self.greeting.insert(self.last_key, socket);
        } else if let Some(socket) = self.greeting.remove(&key) {
            if let Ok(file) = socket.receive_file() {
                self.callers.insert(
                    key,
                    Caller {
                        link: Responder::accept(socket, &file)?,
                        held_since: None,
                        blocked: false,
                    },
                );
            }
        } else if let Some(caller) = self.callers.get_mut(&key) {
            caller.link.check();
        } else if let Some(link) = self.requesters.get_mut(&(key as u32)) {
            link.check();
        }
        Ok(())
    }
}

impl Caller {
    /// Serves one request, if there is one and its answer has room.
    fn serve_one(&mut self, engine: &mut Engine) -> bool {
        let Self {
            link,
            held_since,
            blocked,
        } = self;
        let alive = link.alive;
        *blocked = alive && !link.has_room();
        if *blocked {
            return false;
        }
        let served = link.incoming.read(|request, payload| {
            if !engine.is_overtaking_receiver(request) {
                *held_since = None;
            } else if alive && held_since.get_or_insert_with(Instant::now).elapsed() < PATIENCE {
                *blocked = true;
                return false;
            }
            engine.receive(request, payload, &mut |response, data| {
                if alive {
                    link.outgoing.write(&response, data);
                }
            });
            true
        });
        // The answer was written before the CQE and is published after it. So a requester that sees
        // it knows that the CQE exists, and it is not lost if this process exits on seeing the CQE.
        if !engine.shared.is_holding() {
            link.outgoing.publish();
        }
        served
    }
}

fn take_answers(requesters: &mut BTreeMap<u32, Requester>, engine: &mut Engine) -> usize {
    let mut packets = 0;
    requesters.retain(|&slot, link| {
        while link.incoming.read(|response, data| {
            engine.take_response(*response, data);
            engine.retire(response.to_qpn);
            true
        }) {
            packets += 1;
        }
        if !link.alive {
            engine.lose_peers(qpns_of(slot));
        }
        link.alive
    });
    packets
}

impl Wire for Fabric {
    fn route(&mut self, qpn: u32) -> Route {
        let slot = qpn / QPS_PER_PROCESS;
        if slot == self.slot {
            return Route::Local;
        }
        match self.requesters.entry(slot) {
            Entry::Occupied(mut link) => {
                if link.get_mut().has_room() {
                    Route::Open
                } else {
                    Route::Full
                }
            }
            Entry::Vacant(_) => self.connect(slot).unwrap_or_else(|error| {
                self.complain(error);
                Route::Unreachable
            }),
        }
    }

    fn send(&mut self, request: &Request, payload: &[u8]) {
        if let Some(link) = self.requesters.get_mut(&(request.to_qpn / QPS_PER_PROCESS)) {
            link.outgoing.write(request, payload);
            link.outgoing.publish();
        }
    }

    fn notify(&mut self) {
        self.requesters.values().for_each(Requester::notify);
        self.callers
            .values()
            .for_each(|caller| caller.link.notify());
    }

    fn deliver_answers(&mut self, engine: &mut Engine) -> usize {
        take_answers(&mut self.requesters, engine)
    }

    fn deliver(&mut self, engine: &mut Engine) -> usize {
        let mut space = [MaybeUninit::uninit(); 64];
        if let Ok((events, _)) = epoll::wait(&self.epoll, &mut space, Some(&Timespec::default())) {
            for event in events {
                if let Err(error) = self.handle_event({ event.data }.u64()) {
                    self.complain(error);
                }
            }
        }
        let mut packets = self.deliver_answers(engine);
        self.callers.retain(|_, caller| {
            let limit = if caller.link.alive {
                PACKETS_PER_TURN
            } else {
                usize::MAX
            };
            for _ in 0..limit {
                if caller.link.incoming.is_empty() {
                    caller.blocked = false;
                    break;
                }
                // On one wire an acknowledgement stays ahead of the reply that follows it, and
                // perftest 4.5 counts on their events coming in that order.
                packets += take_answers(&mut self.requesters, engine);
                if !caller.serve_one(engine) {
                    break;
                }
                packets += 1;
            }
            // The answers that waited for compressed CQEs.
            if engine.shared.is_holding() {
                engine.shared.end_runs();
                caller.link.outgoing.publish();
            }
            caller.link.alive
        });
        packets
    }

    fn prepare_to_sleep(&mut self) -> bool {
        self.requesters
            .values_mut()
            .all(|link| link.prepare_to_sleep(true))
            && self
                .callers
                .values_mut()
                .all(|caller| caller.link.prepare_to_sleep(!caller.blocked))
    }
}

#[cfg(test)]
mod tests;
