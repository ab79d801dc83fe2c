//! The little of HTTP/1.1 that the service speaks.

use alloc::format;
use alloc::string::String;

pub(super) const MAX_HEAD: usize = 8 << 10;
const MAX_HEADERS: usize = 64;

/// A request's line and headers.
pub(super) struct Head<'a> {
    /// The bytes before the body.
    pub size: usize,
    pub method: &'a str,
    pub path: &'a str,
    pub query: &'a str,
    pub bearer: Option<&'a [u8]>,
    pub if_match: Option<&'a [u8]>,
    /// `None` if the request does not say, or sends its body in chunks.
    pub length: Option<u64>,
    pub expects_continue: bool,
    /// Whether the client speaks HTTP/1.1, and so understands a reply in chunks.
    pub takes_chunks: bool,
}

/// Why a request is refused. No text repeats any of the request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Problem {
    pub status: Status,
    pub cause: &'static str,
    pub cure: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Status {
    Ok,
    BadRequest,
    NeedsTls,
    Unauthorized,
    Forbidden,
    NotFound,
    /// With the methods that are allowed.
    WrongMethod(&'static str),
    TooSlow,
    NeedsForce,
    CannotSave,
    NeedsLength,
    Stale,
    TooLarge,
    Invalid,
    HeadTooLarge,
    SaveFailed,
    SaveInDoubt,
    Busy,
    Unfinished,
    NoMemory,
}

impl Status {
    /// The code, its phrase, and the name that an error's body gives it.
    pub fn names(self) -> (u16, &'static str, &'static str) {
        match self {
            Self::Ok => (200, "OK", "ok"),
            Self::BadRequest => (400, "Bad Request", "bad_request"),
            Self::NeedsTls => (400, "Bad Request", "needs_tls"),
            Self::Unauthorized => (401, "Unauthorized", "unauthorized"),
            Self::Forbidden => (403, "Forbidden", "forbidden"),
            Self::NotFound => (404, "Not Found", "not_found"),
            Self::WrongMethod(_) => (405, "Method Not Allowed", "wrong_method"),
            Self::TooSlow => (408, "Request Timeout", "too_slow"),
            Self::NeedsForce => (409, "Conflict", "needs_force"),
            Self::CannotSave => (409, "Conflict", "cannot_save"),
            Self::NeedsLength => (411, "Length Required", "needs_length"),
            Self::Stale => (412, "Precondition Failed", "stale"),
            Self::TooLarge => (413, "Content Too Large", "too_large"),
            Self::Invalid => (422, "Unprocessable Content", "invalid"),
            Self::HeadTooLarge => (431, "Request Header Fields Too Large", "head_too_large"),
            Self::SaveFailed => (500, "Internal Server Error", "save_failed"),
            Self::SaveInDoubt => (500, "Internal Server Error", "save_in_doubt"),
            Self::Busy => (503, "Service Unavailable", "busy"),
            Self::Unfinished => (504, "Gateway Timeout", "unfinished"),
            Self::NoMemory => (507, "Insufficient Storage", "no_memory"),
        }
    }

    pub const fn because(self, cause: &'static str, cure: &'static str) -> Problem {
        Problem {
            status: self,
            cause,
            cure,
        }
    }
}

const MALFORMED: Problem = Status::BadRequest.because(
    "this is not a valid HTTP request",
    "use HTTP/1.1, and no TLS if [management] has tls = false",
);
const HEAD_TOO_LARGE: Problem = Status::HeadTooLarge.because(
    "the request has more than 8 KiB of headers, or more than 64",
    "send fewer",
);

impl<'a> Head<'a> {
    /// Reads the start of a connection. Gives `None` until the whole head is there.
    pub fn parse(bytes: &'a [u8]) -> Result<Option<Self>, Problem> {
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        let size = match request.parse(&bytes[..bytes.len().min(MAX_HEAD)]) {
            Ok(httparse::Status::Complete(size)) => size,
            Ok(httparse::Status::Partial) if bytes.len() < MAX_HEAD => return Ok(None),
            Ok(_) | Err(httparse::Error::TooManyHeaders) => return Err(HEAD_TOO_LARGE),
            Err(_) => return Err(MALFORMED),
        };
        let header = |name: &str| {
            let mut all = (request.headers.iter()).filter(|it| it.name.eq_ignore_ascii_case(name));
            let first = all.next().map(|header| header.value.trim_ascii());
            all.next().map_or(Ok(first), |_| Err(MALFORMED))
        };
        let target = request.path.ok_or(MALFORMED)?;
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let length = header("content-length")?.map(length).transpose()?;
        let is_chunked = header("transfer-encoding")?.is_some();
        let is_modern = request.version == Some(1);
        let expectation = header("expect")?.unwrap_or_default();
        Ok(Some(Self {
            size,
            method: request.method.ok_or(MALFORMED)?,
            path,
            query,
            bearer: header("authorization")?.and_then(bearer),
            if_match: header("if-match")?,
            length: length.filter(|_| !is_chunked),
            expects_continue: is_modern && expectation.eq_ignore_ascii_case(b"100-continue"),
            takes_chunks: is_modern,
        }))
    }
}

/// One that is past 64 bits is too large like any other.
fn length(digits: &[u8]) -> Result<u64, Problem> {
    let add = |sum: u64, &digit: &u8| {
        let value = char::from(digit).to_digit(10)?;
        Some(sum.saturating_mul(10).saturating_add(value.into()))
    };
    let length = digits.iter().try_fold(0, add);
    length.filter(|_| !digits.is_empty()).ok_or(MALFORMED)
}

fn bearer(credentials: &[u8]) -> Option<&[u8]> {
    let (scheme, token) = credentials.split_at_checked("Bearer ".len())?;
    (scheme.eq_ignore_ascii_case(b"Bearer ")).then(|| token.trim_ascii())
}

/// How the client finds a body's end.
#[derive(Clone, Copy)]
pub(super) enum Framing {
    Length(usize),
    Chunks,
    Close,
}

pub(super) const CONTINUE: &[u8] = b"HTTP/1.1 100 Continue\r\n\r\n";

/// The status page may load and call only what the appliance serves.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
    connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

pub(super) fn reply_head(
    status: Status,
    content_type: &str,
    etag: Option<&str>,
    framing: Framing,
) -> String {
    let (code, phrase, _) = status.names();
    let mut head = format!(
        "HTTP/1.1 {code} {phrase}\r\nContent-Type: {content_type}\r\nConnection: close\r\n\
         Cache-Control: no-store\r\nX-Content-Type-Options: nosniff\r\n"
    );
    if content_type.starts_with("text/html") {
        head += &format!("Content-Security-Policy: {POLICY}\r\n");
    }
    if let Some(etag) = etag {
        head += &format!("ETag: {etag}\r\n");
    }
    match status {
        Status::Unauthorized => head += "WWW-Authenticate: Bearer\r\n",
        Status::WrongMethod(allowed) => head += &format!("Allow: {allowed}\r\n"),
        Status::Busy => head += "Retry-After: 1\r\n",
        _ => {}
    }
    match framing {
        Framing::Length(length) => head += &format!("Content-Length: {length}\r\n"),
        Framing::Chunks => head += "Transfer-Encoding: chunked\r\n",
        Framing::Close => {}
    }
    head + "\r\n"
}
