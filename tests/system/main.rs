//! Whole-system tests: the two commands and the library, over real sockets.

mod attached;
mod block;
mod commands;
mod embedded;
mod events;
mod fleet;
mod hostile;
mod links;
mod members;
mod process;
mod programs;
mod proxy;
mod refusals;
