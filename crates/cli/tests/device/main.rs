//! Tests that hold on any device, so that they hold the sim to what a real kernel does.
//!
//! Each starts itself again under `ringbell sim`. If `RINGBELL_TEST_ADDRESS` is set, it uses the
//! device that has that IP address instead, as in `make test-soft-roce`.

mod cm;
mod events;
mod rig;
mod rping;
mod set_up;
mod teardown;
mod traffic;
