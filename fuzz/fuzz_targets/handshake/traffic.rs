//! The modules of `ringbell lat` and `ringbell bw` that talk to the peer.

#[path = "../../../crates/cli/src/traffic/driver.rs"]
pub mod driver;
#[path = "../../../crates/cli/src/traffic/endpoint.rs"]
pub mod endpoint;
#[path = "../../../crates/cli/src/traffic/link.rs"]
pub mod link;
#[path = "../../../crates/cli/src/traffic/manager.rs"]
pub mod manager;
#[path = "../../../crates/cli/src/traffic/memory.rs"]
pub mod memory;
#[path = "../../../crates/cli/src/traffic/message.rs"]
pub mod message;
#[path = "../../../crates/cli/src/traffic/meter.rs"]
pub mod meter;
#[path = "../../../crates/cli/src/traffic/native.rs"]
pub mod native;
#[path = "../../../crates/cli/src/traffic/options.rs"]
pub mod options;
#[path = "../../../crates/cli/src/traffic/session.rs"]
pub mod session;
#[path = "../../../crates/cli/src/traffic/stock.rs"]
pub mod stock;
