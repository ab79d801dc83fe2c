//! A reply on its way into a socket.

use alloc::borrow::Cow;
use alloc::boxed::Box;
use alloc::format;
use alloc::string::String;
use alloc::sync::Arc;
use core::time::Duration;

use smoltcp::socket::tcp::Socket;

use super::api::Api;
use super::http::{Framing, Head, Problem, Status, reply_head};
use super::json::{Json, object};
use super::log_page::LogPage;
use super::metrics::Metrics;
use super::revision::Revision;
use super::status::Report;
use super::stream::Stream;
use super::{Appliance, Platform};
use crate::config::{Config, Secrets};

/// A turn stops writing once it has this many bytes, or has taken this many steps.
const SLICE_SIZE: usize = 4 << 10;
const SLICE_STEPS: usize = 64;
const JSON: &str = "application/json";

/// How the client wants its reply.
#[derive(Clone, Copy)]
pub(super) struct Manner {
    has_body: bool,
    takes_chunks: bool,
}

impl Manner {
    pub const PLAIN: Self = Self {
        has_body: true,
        takes_chunks: false,
    };

    pub fn of(head: &Head<'_>) -> Self {
        Self {
            has_body: head.method != "HEAD",
            takes_chunks: head.takes_chunks,
        }
    }
}

/// What is still to be written.
enum Rest {
    Nothing,
    Whole(Cow<'static, str>),
    Status(Report),
    /// With the boot's name.
    Log(LogPage, String),
    Metrics(Box<Metrics>),
    /// From this part on.
    Config(Arc<Config>, usize),
}

pub(super) struct Reply {
    pub status: Status,
    /// Written, and in the socket as far as `sent`.
    ready: Cow<'static, str>,
    sent: usize,
    rest: Rest,
    in_chunks: bool,
}

impl Reply {
    pub fn refusal(problem: Problem, manner: Manner) -> Self {
        let Problem {
            status,
            cause,
            cure,
        } = problem;
        let mut body = String::new();
        object! { "error": status.names().2, "cause": cause, "cure": cure }.write(&mut body);
        Self::json(status, body, None, manner)
    }

    pub fn json(status: Status, body: String, etag: Option<&str>, manner: Manner) -> Self {
        Self::new(
            status,
            JSON,
            etag,
            Rest::Whole((body + "\n").into()),
            manner,
        )
    }

    pub fn page(content_type: &str, content: &'static str, manner: Manner) -> Self {
        let rest = Rest::Whole(content.into());
        Self::new(Status::Ok, content_type, None, rest, manner)
    }

    pub fn log(revision: &Revision, from: u64, manner: Manner) -> Self {
        let rest = Rest::Log(LogPage::from(from), revision.boot());
        Self::new(Status::Ok, JSON, None, rest, manner)
    }

    pub fn status(revision: &Revision, platform: &dyn Platform, manner: Manner) -> Self {
        let rest = Rest::Status(Report::new(revision, platform));
        Self::new(Status::Ok, JSON, None, rest, manner)
    }

    pub fn config(revision: &Revision, manner: Manner) -> Self {
        let (etag, rest) = (revision.etag(), Rest::Config(revision.config(), 0));
        Self::new(Status::Ok, "application/toml", Some(&etag), rest, manner)
    }

    pub fn metrics(
        revision: &Revision,
        now: Duration,
        appliance: &dyn Appliance,
        manner: Manner,
    ) -> Self {
        let rest = Rest::Metrics(Box::new(Metrics::new(revision.config(), now, appliance)));
        let content_type = "text/plain; version=0.0.4; charset=utf-8";
        Self::new(Status::Ok, content_type, None, rest, manner)
    }

    fn new(
        status: Status,
        content_type: &str,
        etag: Option<&str>,
        rest: Rest,
        manner: Manner,
    ) -> Self {
        let framing = match &rest {
            Rest::Whole(body) => Framing::Length(body.len()),
            _ if manner.takes_chunks => Framing::Chunks,
            _ => Framing::Close,
        };
        Self {
            status,
            ready: reply_head(status, content_type, etag, framing).into(),
            sent: 0,
            rest: if manner.has_body { rest } else { Rest::Nothing },
            in_chunks: matches!(framing, Framing::Chunks),
        }
    }

    pub fn awaits_adapter(&self) -> bool {
        matches!(&self.rest, Rest::Metrics(metrics) if metrics.awaits_adapter())
    }

    pub fn is_sent(&self) -> bool {
        self.sent == self.ready.len() && matches!(self.rest, Rest::Nothing)
    }

    /// Gives the stream what it has room for. Returns whether that was anything.
    pub fn send(&mut self, stream: &mut Stream, socket: &mut Socket<'_>) -> bool {
        let has_flushed = stream.flush(socket);
        let taken = stream.send(socket, &self.ready.as_bytes()[self.sent..]);
        self.sent += taken;
        has_flushed || taken > 0
    }

    /// Writes the next slice, once the socket has the last. Returns whether it did.
    pub fn write_slice<Q>(
        &mut self,
        now: Duration,
        appliance: &dyn Appliance,
        api: &Api<Q>,
    ) -> bool {
        if let Rest::Metrics(metrics) = &mut self.rest {
            metrics.hear_adapter(now);
        }
        if self.sent < self.ready.len() || self.awaits_adapter() {
            return false;
        }
        let (mut slice, has_ended) = match &mut self.rest {
            Rest::Nothing => return false,
            Rest::Whole(body) => (core::mem::take(body), true),
            Rest::Status(report) => fill(|out| report.write_next(out, now, appliance, api)),
            Rest::Log(page, boot) => fill(|out| page.write_next(out, boot, &*api.platform)),
            Rest::Metrics(metrics) => fill(|out| metrics.write_next(out, now, appliance, api)),
            Rest::Config(config, next) => {
                let mut parts = config.parts().skip(*next);
                fill(|out| {
                    *next += 1;
                    parts
                        .next()
                        .map(|part| part.write(out, Secrets::Hidden))
                        .is_some()
                })
            }
        };
        // An empty chunk is the end.
        if self.in_chunks && !slice.is_empty() {
            slice = format!("{:x}\r\n{slice}\r\n", slice.len()).into();
        }
        if has_ended {
            self.rest = Rest::Nothing;
            if self.in_chunks {
                slice += "0\r\n\r\n";
            }
        }
        (self.ready, self.sent) = (slice, 0);
        true
    }
}

/// Makes a slice, and says whether it is the last. `write_next` returns whether there is more.
fn fill(mut write_next: impl FnMut(&mut String) -> bool) -> (Cow<'static, str>, bool) {
    let mut slice = String::with_capacity(2 * SLICE_SIZE);
    for _ in 0..SLICE_STEPS {
        if !write_next(&mut slice) {
            return (slice.into(), true);
        }
        if slice.len() >= SLICE_SIZE {
            break;
        }
    }
    (slice.into(), false)
}
