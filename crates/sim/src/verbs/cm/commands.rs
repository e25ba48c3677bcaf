//! The commands that librdmacm writes to an event channel.

use super::connection::{BY_THE_PROGRAM, Stage};
use super::{Happening, Id, Manager, address};
use crate::error::{Error, Result, require};
use crate::verbs::abi;
use crate::verbs::commands::modify_qp::Mask;
use crate::verbs::ioctl::{Plain, bytes_of, from_bytes};
use crate::wire::address::GID_SLOTS;
use crate::{Access, LinkLayer, QpState};
use std::os::fd::RawFd;

const MTU_4096: u32 = 5;
const UDP_KEY: u32 = 0x0123_4567;

/// A header, and the command after it.
pub(crate) struct Request<'r>(&'r [u8]);

impl<'r> Request<'r> {
    /// # Safety
    /// Every address in the command is valid as the kernel's ABI demands.
    pub unsafe fn new(bytes: &'r [u8]) -> Self {
        Self(bytes)
    }

    fn header(&self) -> abi::rdma_ucm_cmd_hdr {
        from_bytes(self.0)
    }

    pub fn waits(&self) -> bool {
        self.header().cmd == abi::RDMA_USER_CM_CMD_GET_EVENT
    }

    pub fn destroys(&self) -> bool {
        self.header().cmd == abi::RDMA_USER_CM_CMD_DESTROY_ID
    }

    fn body<T: Plain>(&self) -> T {
        from_bytes(
            self.0
                .get(size_of::<abi::rdma_ucm_cmd_hdr>()..)
                .unwrap_or_default(),
        )
    }

    fn reply<T: Plain>(&self, address: u64, value: &T) -> Result<()> {
        let (from, to) = (
            bytes_of(value),
            std::ptr::with_exposed_provenance_mut::<u8>(address as usize),
        );
        // SAFETY: by the constructor's contract the address has room for `out` bytes.
        unsafe { to.copy_from(from.as_ptr(), from.len().min(self.header().out.into())) };
        Ok(())
    }
}

fn ip_address(raw: &address::Raw) -> Result<std::net::SocketAddr> {
    address::decode(raw).ok_or_else(|| Error::new(libc::EAFNOSUPPORT, "the address is not IP"))
}

impl Manager {
    pub fn serve(&mut self, channel: RawFd, request: &Request) -> Result<()> {
        match request.header().cmd {
            abi::RDMA_USER_CM_CMD_CREATE_ID => {
                let abi::rdma_ucm_create_id {
                    uid, response, ps, ..
                } = request.body();
                request.reply(response, &self.add(Id::new(channel, uid, ps)))
            }
            abi::RDMA_USER_CM_CMD_DESTROY_ID => {
                let abi::rdma_ucm_destroy_id { response, id, .. } = request.body();
                let events_read = self.id(id)?.events_read;
                if self.spares_reader(id) {
                    return Err(Error::new(libc::EAGAIN, "the id has an unread event"));
                }
                // Requests that the program never saw go with their listener.
                for number in self
                    .withdraw(id)
                    .iter()
                    .map(|event| event.subject)
                    .chain([id])
                {
                    self.ids.remove(&number);
                }
                request.reply(response, &events_read)
            }
            abi::RDMA_USER_CM_CMD_MIGRATE_ID => {
                let abi::rdma_ucm_migrate_id { response, id, .. } = request.body();
                let events_read = self.id(id)?.events_read;
                let unread = self.withdraw(id);
                self.watch(id, false)?;
                for number in unread.iter().map(|event| event.subject).chain([id]) {
                    self.id(number)?.channel = channel;
                }
                self.watch(id, true)?;
                unread.into_iter().for_each(|event| self.post(event));
                request.reply(response, &events_read)
            }
            abi::RDMA_USER_CM_CMD_BIND_IP => {
                let abi::rdma_ucm_bind_ip { addr, id, .. } = request.body();
                self.bind(id, ip_address(&addr)?)
            }
            abi::RDMA_USER_CM_CMD_RESOLVE_IP => {
                let abi::rdma_ucm_resolve_ip {
                    src_addr,
                    dst_addr,
                    id,
                    ..
                } = request.body();
                self.resolve_address(id, address::decode(&src_addr), ip_address(&dst_addr)?)
            }
            abi::RDMA_USER_CM_CMD_RESOLVE_ROUTE => self.resolve_route(request.body()),
            abi::RDMA_USER_CM_CMD_LISTEN => self.listen(request.body()),
            abi::RDMA_USER_CM_CMD_DISCONNECT => self.disconnect(request.body()),
            abi::RDMA_USER_CM_CMD_CONNECT => {
                let abi::rdma_ucm_connect { conn_param, id, .. } = request.body();
                self.connect(id, self.within_limits(conn_param)?)
            }
            abi::RDMA_USER_CM_CMD_ACCEPT => {
                let abi::rdma_ucm_accept {
                    uid,
                    conn_param,
                    id,
                    ..
                } = request.body();
                self.accept(id, uid, self.within_limits(conn_param)?)
            }
            abi::RDMA_USER_CM_CMD_REJECT => {
                let asked: abi::rdma_ucm_reject = request.body();
                let parameters = abi::rdma_ucm_conn_param {
                    private_data: asked.private_data,
                    private_data_len: asked.private_data_len,
                    ..Default::default()
                };
                let reason = Some(asked.reason.into()).filter(|reason| *reason != 0);
                self.reject(asked.id, reason.unwrap_or(BY_THE_PROGRAM), parameters)
            }
            // The word that a connection is ready is never lost here.
            abi::RDMA_USER_CM_CMD_NOTIFY => self.id(request.body()).map(drop),
            abi::RDMA_USER_CM_CMD_SET_OPTION => self.set_option(request.body()),
            abi::RDMA_USER_CM_CMD_QUERY_ROUTE => {
                let abi::rdma_ucm_query { response, id, .. } = request.body();
                request.reply(response, &self.route(id)?)
            }
            abi::RDMA_USER_CM_CMD_INIT_QP_ATTR => {
                let abi::rdma_ucm_init_qp_attr {
                    response,
                    id,
                    qp_state,
                } = request.body();
                request.reply(response, &self.qp_attributes(id, qp_state)?)
            }
            abi::RDMA_USER_CM_CMD_GET_EVENT => {
                request.reply(request.body(), &self.next_event(channel)?)
            }
            abi::RDMA_USER_CM_CMD_JOIN_IP_MCAST | abi::RDMA_USER_CM_CMD_JOIN_MCAST => {
                Err(Error::lacking("multicast"))
            }
            // librdmacm tries an AF_IB address, and on this answer keeps to the commands above.
            other => Err(Error::new(
                libc::EOPNOTSUPP,
                format!("the sim has no rdma_cm command {other}"),
            )),
        }
    }

    fn next_event(&mut self, fd: RawFd) -> Result<abi::rdma_ucm_event_resp> {
        self.collect(fd);
        let event = self.channels.get_mut(&fd).and_then(|channel| {
            channel.reader = Some(std::thread::current().id());
            let event = channel.events.pop_front();
            channel.show_pending();
            event
        });
        let event = event.ok_or_else(|| Error::new(libc::EAGAIN, "no event is waiting"))?;
        let owner = self.id(event.owner)?;
        owner.events_read += 1;
        let mut reply = abi::rdma_ucm_event_resp {
            uid: owner.user_handle,
            id: event.subject,
            event: event.what as u32,
            status: event.status as u32,
            ..Default::default()
        };
        let (said, class) = (event.parameters, owner.said[0].type_of_service);
        if !owner.is_datagram() {
            reply.param.conn = said;
            return Ok(reply);
        }
        let mut service = abi::rdma_ucm_ud_param {
            private_data: said.private_data,
            private_data_len: said.private_data_len,
            ..Default::default()
        };
        if event.what == Happening::Established {
            (service.qp_num, service.ah_attr) = (said.qp_num, self.path(class));
            service.qkey = if said.qkey == 0 { UDP_KEY } else { said.qkey };
        }
        reply.param.ud = service;
        Ok(reply)
    }

    fn set_option(&mut self, option: abi::rdma_ucm_set_option) -> Result<()> {
        const OF_THE_ID: u32 = 0;
        const TYPE_OF_SERVICE: u32 = 0;
        const REUSE_ADDRESS: u32 = 1;
        const ONE_FAMILY: u32 = 2;
        const ACK_TIMEOUT: u32 = 3;
        let id = self.id(option.id)?;
        let length = match (option.level, option.optname) {
            (OF_THE_ID, TYPE_OF_SERVICE | ACK_TIMEOUT) => 1,
            (OF_THE_ID, REUSE_ADDRESS | ONE_FAMILY) => 4,
            _ => return Err(Error::new(libc::EOPNOTSUPP, "the sim has no such option")),
        };
        require!(
            option.optlen as usize == length,
            "the option has {length} bytes, not {}",
            option.optlen
        );
        let address = std::ptr::with_exposed_provenance::<u8>(option.optval as usize);
        // SAFETY: by the request's contract the option has that many bytes.
        let value = unsafe { std::slice::from_raw_parts(address, length) };
        match option.optname {
            TYPE_OF_SERVICE => id.said[0].type_of_service = value[0].into(),
            ACK_TIMEOUT => {
                require!(
                    !id.is_datagram(),
                    "a datagram has no acknowledgement to wait for"
                );
                id.timeout = value[0];
            }
            ONE_FAMILY => self.keep_to_family(option.id, value != [0; 4])?,
            // A fabric's port is free as soon as its id is gone.
            _ => {}
        }
        Ok(())
    }

    fn path(&self, type_of_service: u32) -> abi::ib_uverbs_ah_attr {
        let (sgid_index, dgid) = self.gid();
        abi::ib_uverbs_ah_attr {
            grh: abi::ib_uverbs_global_route {
                dgid,
                sgid_index,
                hop_limit: 64,
                traffic_class: type_of_service as u8,
                ..Default::default()
            },
            dlid: self.port.lid(),
            is_global: (self.port.link_layer == LinkLayer::Roce).into(),
            port_num: 1,
            ..Default::default()
        }
    }

    /// Both ends of every path are this port, with the address that a kernel would choose.
    fn gid(&self) -> (u8, [u8; 16]) {
        let roce = self.port.link_layer == LinkLayer::Roce;
        let engine = &mut self.node.sim.lock().engine;
        let mut table =
            (0..GID_SLOTS).filter_map(|index| Some((index, self.node.gid(engine, index)?)));
        let found = table.find(|(_, it)| !roce || it.roce_v2 && it.gid == self.port.ipv4());
        found.map(|(index, it)| (index, it.gid)).unwrap_or_default()
    }

    fn route(&mut self, number: u32) -> Result<abi::rdma_ucm_query_route_resp> {
        let (port, gid) = (self.port, self.gid().1);
        let id = self.id(number)?;
        let mut reply = abi::rdma_ucm_query_route_resp {
            src_addr: address::encode(id.source),
            dst_addr: address::encode(id.destination),
            // Without it librdmacm finds the device by its GUID.
            ibdev_index: u32::MAX,
            ..Default::default()
        };
        if id.has_device {
            (reply.node_guid, reply.port_num) = (port.guid().to_be(), 1);
            let unrouted = matches!(
                id.stage,
                Stage::Bound | Stage::Listening | Stage::AddressKnown
            );
            reply.num_paths = (!unrouted).into();
            reply.ib_route[0] = abi::ib_user_path_rec {
                dgid: gid,
                sgid: gid,
                dlid: port.lid().to_be(),
                slid: port.lid().to_be(),
                reversible: 1,
                mtu: MTU_4096,
                pkey: 0xffff,
                numb_path: 1,
                ..Default::default()
            };
        }
        Ok(reply)
    }

    fn qp_attributes(&mut self, number: u32, state: u32) -> Result<abi::ib_uverbs_qp_attr> {
        let class = self.id(number)?.said[0].type_of_service;
        let ah_attr = self.path(class);
        let pkey_index = self.profile.default_pkey_index();
        let id = self.id(number)?;
        require!(id.has_device, "the id has no device yet");
        let [ours, theirs] = id.said.map(|it| it.parameters);
        let met = theirs.valid != 0;
        let mut rights = Access::REMOTE_WRITE;
        rights.set(
            Access::REMOTE_READ | Access::REMOTE_ATOMIC,
            ours.responder_resources != 0,
        );
        let mask = match (state, !id.is_datagram()) {
            (1, true) => Mask::PKEY_INDEX | Mask::PORT | Mask::ACCESS_FLAGS,
            (_, false) => Mask::PKEY_INDEX | Mask::PORT | Mask::QKEY,
            (2, true) if met => {
                let peer = Mask::AV | Mask::PATH_MTU | Mask::DEST_QPN | Mask::RQ_PSN;
                peer | Mask::MAX_DEST_RD_ATOMIC | Mask::MIN_RNR_TIMER
            }
            (3, true) if met => {
                let retries = Mask::TIMEOUT | Mask::RETRY_CNT | Mask::RNR_RETRY;
                retries | Mask::SQ_PSN | Mask::MAX_QP_RD_ATOMIC
            }
            _ => {
                return Err(Error::invalid(format!(
                    "the id knows no attributes for state {state} yet"
                )));
            }
        };
        const _: () = assert!(QpState::Init as u32 == 1 && QpState::ReadyToSend as u32 == 3);
        Ok(abi::ib_uverbs_qp_attr {
            ah_attr,
            qp_attr_mask: (mask | Mask::STATE).bits(),
            qp_state: state,
            port_num: 1,
            pkey_index,
            qkey: UDP_KEY,
            qp_access_flags: rights.bits() * u32::from(met),
            path_mtu: MTU_4096,
            dest_qp_num: theirs.qp_num,
            sq_psn: id.said[0].first_psn,
            rq_psn: id.said[1].first_psn,
            max_rd_atomic: ours.initiator_depth,
            max_dest_rd_atomic: ours.responder_resources,
            timeout: id.timeout,
            retry_cnt: ours.retry_count.min(7),
            // Each side says how patient the other is to be with it.
            rnr_retry: theirs.rnr_retry_count.min(7),
            ..Default::default()
        })
    }

    fn within_limits(
        &self,
        parameters: abi::rdma_ucm_conn_param,
    ) -> Result<abi::rdma_ucm_conn_param> {
        let most = parameters
            .responder_resources
            .max(parameters.initiator_depth);
        let limit = self.profile.limits(self.port.device).fetches;
        require!(most <= limit, "{most} READs at once are more than {limit}");
        Ok(parameters)
    }
}
