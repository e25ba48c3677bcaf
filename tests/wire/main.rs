//! The wire formats alone, against bytes that are written out here.

#[allow(dead_code)]
#[path = "../../src/mlx5/mod.rs"]
mod mlx5;

mod cqe;
mod wqe;
