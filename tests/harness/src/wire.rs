//! The specification's numbers, and ways to send commands and look at replies.

use super::{Queue, Reply, Request};

pub const DISCOVERY: &str = "nqn.2014-08.org.nvmexpress.discovery";

pub const DO_NOT_RETRY: u16 = 1 << 14;
pub const SUCCESS: u16 = 0;
pub const INVALID_OPCODE: u16 = 0x001 | DO_NOT_RETRY;
pub const INVALID_FIELD: u16 = 0x002 | DO_NOT_RETRY;
pub const INVALID_NAMESPACE: u16 = 0x00b | DO_NOT_RETRY;
pub const SEQUENCE_ERROR: u16 = 0x00c | DO_NOT_RETRY;
pub const SGL_LENGTH: u16 = 0x00f | DO_NOT_RETRY;
pub const WRITE_PROTECTED: u16 = 0x020 | DO_NOT_RETRY;
pub const OUT_OF_RANGE: u16 = 0x080 | DO_NOT_RETRY;
pub const COMPARE_FAILURE: u16 = 0x285 | DO_NOT_RETRY;

/// Properties.
pub const CAP: u32 = 0x00;
pub const VS: u32 = 0x08;
pub const CC: u32 = 0x14;
pub const CSTS: u32 = 0x1c;
/// CC with the entry sizes that Linux sets.
pub const DISABLED: u32 = 0x46_0000;
pub const ENABLED: u32 = DISABLED | 1;
pub const SHUTTING_DOWN: u32 = ENABLED | 1 << 14;

/// In dword 12.
pub const FUA: u32 = 1 << 30;

pub fn keep_alive() -> Request {
    Request::new(0x18)
}

pub fn event_request() -> Request {
    Request::new(0x0c)
}

pub fn identify_controller() -> Request {
    Request::identify(0x01, 0)
}

/// Tells the controller that the host honours retry delays, as Linux does.
pub fn accept_retry_delays() -> Request {
    let mut behavior = [0; 512];
    behavior[0] = 1;
    Request::set_feature(0x16, 0).send(behavior)
}

pub fn status_of(reply: &Reply) -> u16 {
    reply.response.status.get() >> 1
}

/// Shorthands for a conversation on one queue.
pub trait Ask {
    fn status(&mut self, request: Request) -> u16;
    /// The rest expect success.
    fn result(&mut self, request: Request) -> u64;
    fn data(&mut self, request: Request) -> Vec<u8>;
    fn ok(&mut self, request: Request);
    /// Sends all the requests with one doorbell, and gives their replies in the same order.
    fn together(&mut self, requests: impl IntoIterator<Item = Request>) -> Vec<Reply>;
}

impl Ask for Queue {
    #[track_caller]
    fn status(&mut self, request: Request) -> u16 {
        status_of(&self.execute(request).unwrap())
    }

    #[track_caller]
    fn result(&mut self, request: Request) -> u64 {
        self.run(request).unwrap().result()
    }

    #[track_caller]
    fn data(&mut self, request: Request) -> Vec<u8> {
        self.run(request).unwrap().data
    }

    #[track_caller]
    fn ok(&mut self, request: Request) {
        self.run(request).unwrap();
    }

    fn together(&mut self, requests: impl IntoIterator<Item = Request>) -> Vec<Reply> {
        let ids: Vec<_> = requests
            .into_iter()
            .map(|request| self.post(request).unwrap())
            .collect();
        self.ring();
        ids.into_iter().map(|id| self.wait(id).unwrap()).collect()
    }
}

/// Reads the fields of Identify data and log pages.
pub trait Fields {
    /// A little-endian number of up to eight bytes.
    fn number(&self, offset: usize, width: usize) -> u64;
    /// Text without its padding.
    fn text(&self, offset: usize, width: usize) -> &str;
    fn is_zero(&self) -> bool;
}

impl Fields for [u8] {
    fn number(&self, offset: usize, width: usize) -> u64 {
        let mut bytes = [0; 8];
        bytes[..width].copy_from_slice(&self[offset..][..width]);
        u64::from_le_bytes(bytes)
    }

    fn text(&self, offset: usize, width: usize) -> &str {
        str::from_utf8(&self[offset..][..width])
            .unwrap()
            .trim_end_matches([' ', '\0'])
    }

    fn is_zero(&self) -> bool {
        self.iter().all(|&byte| byte == 0)
    }
}
