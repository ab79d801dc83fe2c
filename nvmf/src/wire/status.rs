//! The status field of a response (Base, "Status Field Definition").

use core::fmt;

/// How a command ended: the code and its type, a retry delay and the do-not-retry bit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Status(u16);

const CODE: u16 = 0x7ff;
const RETRY_DELAY: u16 = 3 << 11;
const FIRST_RETRY_DELAY: u16 = 1 << 11;
const DO_NOT_RETRY: u16 = 1 << 14;

#[expect(missing_docs, reason = "the names are those of the specification")]
impl Status {
    pub const SUCCESS: Self = Self(0);
    pub const INVALID_OPCODE: Self = Self::lasting(0x001);
    pub const INVALID_FIELD: Self = Self::lasting(0x002);
    pub const INTERNAL_ERROR: Self = Self::lasting(0x006);
    pub const ABORT_REQUESTED: Self = Self(0x007);
    pub const FAILED_FUSED: Self = Self::lasting(0x009);
    pub const MISSING_FUSED: Self = Self::lasting(0x00a);
    pub const INVALID_NAMESPACE: Self = Self::lasting(0x00b);
    pub const SEQUENCE_ERROR: Self = Self::lasting(0x00c);
    pub const SGL_LENGTH: Self = Self::lasting(0x00f);
    pub const SGL_TYPE: Self = Self::lasting(0x011);
    pub const ATOMIC_UNIT_EXCEEDED: Self = Self::lasting(0x014);
    pub const SGL_OFFSET: Self = Self::lasting(0x016);
    pub const HOST_ID_FORMAT: Self = Self::lasting(0x018);
    pub const WRITE_PROTECTED: Self = Self::lasting(0x020);
    pub const TRANSIENT_TRANSPORT_ERROR: Self = Self(0x022);
    pub const HOST_ID_NOT_SET: Self = Self::lasting(0x027);
    pub const LBA_OUT_OF_RANGE: Self = Self::lasting(0x080);
    pub const CAPACITY_EXCEEDED: Self = Self::lasting(0x081);
    pub const NAMESPACE_NOT_READY: Self = Self(0x082);
    pub const RESERVATION_CONFLICT: Self = Self::lasting(0x083);
    pub const ABORT_LIMIT: Self = Self(0x103);
    pub const ASYNC_EVENT_LIMIT: Self = Self::lasting(0x105);
    pub const NOT_SAVEABLE: Self = Self::lasting(0x10d);
    pub const NOT_CHANGEABLE: Self = Self::lasting(0x10e);
    pub const CONNECT_FORMAT: Self = Self::lasting(0x180);
    /// Never do-not-retry: that would make a reconnecting host give the controller up.
    pub const CONNECT_BUSY: Self = Self(0x181);
    pub const CONNECT_PARAMETER: Self = Self::lasting(0x182);
    pub const COMMAND_SIZE_LIMIT: Self = Self::lasting(0x183);
    pub const CONNECT_HOST: Self = Self::lasting(0x184);
    pub const AUTHENTICATION_REQUIRED: Self = Self::lasting(0x191);
    pub const WRITE_FAULT: Self = Self::lasting(0x280);
    pub const UNRECOVERED_READ: Self = Self::lasting(0x281);
    pub const COMPARE_FAILURE: Self = Self::lasting(0x285);
    /// Never do-not-retry: that would keep the host from trying another path.
    pub const ANA_INACCESSIBLE: Self = Self(0x302);
}

impl Status {
    const fn lasting(code: u16) -> Self {
        Self(code | DO_NOT_RETRY)
    }

    /// Takes the status field of a response, without its lowest bit.
    pub const fn from_bits(bits: u16) -> Self {
        Self(bits)
    }

    /// The inverse of [`from_bits`](Self::from_bits).
    pub const fn bits(self) -> u16 {
        self.0
    }

    /// The status code, with its type in bits 10:8.
    pub const fn code(self) -> u16 {
        self.0 & CODE
    }

    /// Whether the host is told that trying again cannot help.
    pub const fn do_not_retry(self) -> bool {
        self.0 & DO_NOT_RETRY != 0
    }

    /// The same error as one that may pass: the host should wait, then try again.
    pub const fn retry_later(self) -> Self {
        Self(self.code() | FIRST_RETRY_DELAY)
    }

    pub(crate) const fn without_delay(self) -> Self {
        Self(self.0 & !RETRY_DELAY)
    }
}

impl fmt::Debug for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Status({:#06x})", self.0)
    }
}
