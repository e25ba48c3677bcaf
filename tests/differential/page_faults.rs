//! A page fault on an SRQ: libmlx5 hides it and posts the receive again, as does `ibv_compat`.

use ringbell::RC;
use ringbell::verbs::sys::*;

use crate::receives::entry;
use crate::rig::{Cqe, bytes_at, seeded};
use crate::stock::{Setup, Stock};

const PAGE_FAULT: [u8; 2] = [0x93, 0x22];

/// Plays the NIC, which follows the SRQ's links.
struct Nic {
    stock: Stock,
    next: u16,
}

impl Nic {
    /// Completes the next receive. Returns its scatter list, and each id and status that is polled.
    fn complete(&mut self, opcode: u8, codes: [u8; 2]) -> (Vec<u8>, Vec<(u64, ibv_wc_status)>) {
        let (stock, sim) = (&self.stock, self.stock.device.sim());
        let mut ring = stock.srq.unwrap().ring;
        // libmlx5 keeps as many entries again, to swap in for those that faulted.
        ring.count *= 2;
        let wqe = entry(ring, self.next);
        let user_index = sim.user_index(stock.qp.qpn).unwrap();
        let cqe = Cqe::new(opcode, stock.qp.qpn, self.next)
            .with(32, &user_index.to_be_bytes())
            .with(54, &codes);
        sim.inject_cqe(stock.cq.cqn, &cqe.0).unwrap();
        self.next = u16::from_be_bytes([wqe[2], wqe[3]]);
        let polled = stock.poll(2).into_iter().map(|it| (it.wr_id, it.status));
        (wqe[16..].to_vec(), polled.collect())
    }

    fn post(&self, id: u64, slices: u32) {
        let slice = |nth| ibv_sge {
            addr: id << 16 | u64::from(nth) << 8,
            length: 100 + nth,
            lkey: 0x1234,
        };
        let mut list = Vec::from_iter((0..slices).map(slice));
        let receive = ibv_recv_wr {
            wr_id: id,
            sg_list: list.as_mut_ptr(),
            num_sge: slices as i32,
            ..Default::default()
        };
        assert_eq!(self.stock.post_receive(&mut [receive]), 1);
    }

    fn posted(&self) -> Vec<u8> {
        bytes_at(self.stock.srq.unwrap().record, 4)
    }
}

#[test]
fn a_receive_that_met_a_page_fault_is_posted_again_unreported() {
    for is_attached in [false, true] {
        let mut setup = Setup::nth::<RC>(8, &mut seeded());
        (setup.limits.max_recv_wr, setup.limits.max_recv_sge) = (7, 3);
        println!("attached: {is_attached}");
        let stock = Stock::new::<RC>(&setup);
        if is_attached {
            stock.attach_receives();
        }
        let mut nic = Nic { stock, next: 0 };
        for round in 1..=20_u8 {
            let id = 2 * u64::from(round);
            nic.post(id, 1 + u32::from(round % 3));
            nic.post(id + 1, 1);
            let (list, polled) = nic.complete(Cqe::RECEIVE_ERROR, PAGE_FAULT);
            assert_eq!((polled, nic.posted()), (vec![], vec![0, 0, 0, 3 * round]));

            // Neither a timestamp that ends in those bytes, nor an abort of another cause, is hidden.
            let (opcode, codes, status) = match round % 2 {
                0 => (Cqe::RECEIVED, PAGE_FAULT, IBV_WC_SUCCESS),
                _ => (Cqe::RECEIVE_ERROR, [0x99, 0x22], IBV_WC_REM_ABORT_ERR),
            };
            assert_eq!(nic.complete(opcode, codes).1, [(id + 1, status)]);
            let again = nic.complete(Cqe::RECEIVED, [0; 2]);
            assert_eq!(again, (list, vec![(id, IBV_WC_SUCCESS)]));
        }
    }
}

/// The kernel reads the entry to find its pages, at some time after the CQE.
#[test]
fn an_entry_that_met_a_page_fault_waits_before_it_is_written_again() {
    for is_attached in [false, true] {
        let mut setup = Setup::nth::<RC>(8, &mut seeded());
        (setup.limits.max_recv_wr, setup.limits.max_recv_sge) = (7, 1);
        println!("attached: {is_attached}");
        let stock = Stock::new::<RC>(&setup);
        if is_attached {
            stock.attach_receives();
        }
        let (mut nic, mut faulted) = (Nic { stock, next: 0 }, Vec::new());
        let mut ring = nic.stock.srq.unwrap().ring;
        ring.count *= 2;
        for round in 0..7 {
            nic.post(1000 + round, 1);
            let at = nic.next;
            faulted.push((at, nic.complete(Cqe::RECEIVE_ERROR, PAGE_FAULT).0));
            assert_eq!(nic.complete(Cqe::RECEIVED, [0; 2]).1[0].0, 1000 + round);
            for id in 0..40 {
                nic.post(id, 1);
                let polled = nic.complete(Cqe::RECEIVED, [0; 2]).1;
                assert_eq!(polled, [(id, IBV_WC_SUCCESS)]);
            }
            for (at, list) in &faulted {
                assert_eq!(&entry(ring, *at)[16..], list);
            }
        }
    }
}
