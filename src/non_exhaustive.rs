//! What lets a struct with public fields gain more.

/// The type of a hidden field. Users cannot name it, so they end each literal with
/// `..Default::default()`, which `#[non_exhaustive]` would forbid.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NonExhaustive;
