//! News from other threads, for one that waits in `poll`.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, mpsc};

use rustix::event::{EventfdFlags, eventfd};

pub(crate) struct Inbox<T> {
    news: mpsc::Receiver<T>,
    post: Post<T>,
}

pub(crate) struct Post<T> {
    news: mpsc::Sender<T>,
    bell: Arc<OwnedFd>,
}

impl<T> Inbox<T> {
    pub(crate) fn new() -> io::Result<Self> {
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?.into();
        let (sender, news) = mpsc::channel();
        Ok(Self { news, post: Post { news: sender, bell } })
    }

    pub(crate) fn post(&self) -> Post<T> {
        self.post.clone()
    }

    /// At least one.
    pub(crate) fn wait(&self) -> Vec<T> {
        self.news.recv().into_iter().chain(self.take()).collect()
    }

    pub(crate) fn take(&self) -> Vec<T> {
        let _ = rustix::io::read(&self.post.bell, &mut [0; 8]);
        self.news.try_iter().collect()
    }
}

impl<T> AsFd for Inbox<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.post.bell.as_fd()
    }
}

impl<T> Clone for Post<T> {
    fn clone(&self) -> Self {
        Self { news: self.news.clone(), bell: self.bell.clone() }
    }
}

impl<T> Post<T> {
    /// Nobody minds news that comes too late.
    pub(crate) fn send(&self, news: T) {
        let _ = self.news.send(news);
        let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }
}
