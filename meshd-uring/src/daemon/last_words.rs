//! Agents' last words, kept for their coordinators to ask for.

use std::collections::VecDeque;

use meshd_client::control::protocol::Token;
use meshd_node::links::LastWord;

use super::Daemon;
use super::clients::Purpose;

/// A coordinator whose word is pushed out waits for the grace period instead.
const REMEMBERED: usize = 1024;

#[derive(Default)]
pub(super) struct LastWords(VecDeque<LastWord>);

impl LastWords {
    pub(super) fn cause(&self, token: &Token) -> Option<u8> {
        self.0.iter().rfind(|word| word.token == *token).map(|word| word.cause)
    }
}

impl Daemon {
    /// Each ends the stream to its agent, which wakes the coordinator.
    pub(super) fn take_last_words(&mut self) {
        while let Some(word) = self.engine.links.last_words.pop() {
            for client in self.clients.iter().flatten() {
                if let Purpose::Relay(relay) = &client.purpose
                    && relay.token == Some(word.token)
                {
                    self.engine.links.streams.end(relay.stream);
                }
            }
            self.last_words.0.truncate(REMEMBERED - 1);
            self.last_words.0.push_front(word);
        }
    }
}
