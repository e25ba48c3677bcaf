//! The [`results`]. They are printed as JSON, CSV or [`text`], and drawn by [`plot`].

mod plot;
mod results;
mod text;

pub use results::Report;
