//! Whole-system tests: the two commands and the library, over real sockets.

mod attached;
mod block;
mod clients;
mod commands;
mod copying;
mod cuda;
mod embedded;
mod epoll;
mod events;
mod fleet;
mod golden;
mod hostile;
mod jobs;
mod lasting;
mod lateness;
mod links;
mod members;
mod operations;
mod own_code;
mod ports;
mod process;
mod programs;
mod proxy;
mod queue;
mod ranks;
mod refusals;
