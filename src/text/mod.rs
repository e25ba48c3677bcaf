//! What the core's types print as. A program that prints nothing links none of it.

mod debug;
mod outcomes;
