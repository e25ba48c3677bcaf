//! What the fuzz targets share.

mod heap;
mod input;
mod wqe;

pub use heap::Heap;
pub use input::Input;
pub use wqe::World;
