//! Compiled to assembly, and never run: one function for each way to ring.
#![no_std]

use ringbell::{Inline, RemoteAddress, SendQueue, Slice};

/// By BlueFlame from registers, or by a plain doorbell where there is no BlueFlame.
#[unsafe(no_mangle)]
fn lone_write(queue: &mut SendQueue, data: &Slice, to: &RemoteAddress) {
    let mut batch = queue.batch();
    if batch.write(*data, *to).push().is_ok() {
        batch.ring();
    }
}

/// By BlueFlame from the ring.
#[unsafe(no_mangle)]
fn long_send(queue: &mut SendQueue, data: &[u8; 100]) {
    let mut batch = queue.batch();
    if batch.send(Inline(data)).push().is_ok() {
        batch.ring();
    }
}

/// By one plain doorbell.
#[unsafe(no_mangle)]
fn two_writes(queue: &mut SendQueue, data: &Slice, to: &RemoteAddress) {
    let mut batch = queue.batch();
    if batch.write(*data, *to).push().is_ok() && batch.write(*data, *to).push().is_ok() {
        batch.ring();
    }
}
