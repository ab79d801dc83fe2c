//! Why a Connect fails: the status for the host, and the cause and cure for the console.

use core::fmt;
use core::mem::offset_of;

use super::Outcome;
use crate::wire::{ConnectData, Status};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Refusal {
    SecondConnect,
    DataLength,
    Format,
    OtherQueueId,
    QueueSize,
    SubsystemName,
    HostName,
    NoSuchSubsystem,
    NotOnPort,
    StaticController,
    NotAllowed,
    OtherIdentity,
    RemovedKey,
    PortNeedsTls,
    HostNeedsTls,
    NoControllerId,
    OverShare,
    NoSuchController,
    NotGranted,
    OtherHostId,
    NotEnabled,
    QueueIdInUse,
    NoCapsuleRoom,
}

impl Refusal {
    /// Connect Invalid Parameters points at the field: its offset, and whether it is in the data.
    pub fn outcome(self) -> Outcome {
        const IN_DATA: usize = 1 << 16;
        let field = match self {
            Self::SecondConnect | Self::NotEnabled | Self::QueueIdInUse => {
                return Status::SEQUENCE_ERROR.into();
            }
            Self::NoControllerId | Self::OverShare | Self::NoCapsuleRoom => {
                return Status::CONNECT_BUSY.into();
            }
            Self::DataLength => return Status::SGL_LENGTH.into(),
            Self::Format => return Status::CONNECT_FORMAT.into(),
            Self::NotAllowed
            | Self::OtherIdentity
            | Self::RemovedKey
            | Self::PortNeedsTls
            | Self::HostNeedsTls => return Status::CONNECT_HOST.into(),
            Self::OtherQueueId | Self::NotGranted => 42, // QID
            Self::QueueSize => 44,                       // SQSIZE
            Self::OtherHostId => IN_DATA | offset_of!(ConnectData, host_id),
            Self::StaticController | Self::NoSuchController => {
                IN_DATA | offset_of!(ConnectData, controller_id)
            }
            Self::SubsystemName | Self::NoSuchSubsystem | Self::NotOnPort => {
                IN_DATA | offset_of!(ConnectData, subsystem_nqn)
            }
            Self::HostName => IN_DATA | offset_of!(ConnectData, host_nqn),
        };
        Outcome {
            result: field as u64,
            ..Status::CONNECT_PARAMETER.into()
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::SecondConnect => "the connection has already had a Connect",
            Self::DataLength => "the Connect's data is not 1,024 bytes",
            Self::Format => "the Connect's record format is unknown",
            Self::OtherQueueId => "the queue id is over 128, or not that of the connection request",
            Self::QueueSize => {
                "a queue must have 2 to 128 entries, and no more than its connection asked for"
            }
            Self::SubsystemName => {
                "a subsystem's NQN must be 1 to 223 bytes of text without control characters"
            }
            Self::HostName => {
                "a host's NQN must be at most 223 bytes of text without control characters"
            }
            Self::NoSuchSubsystem => "that is not a subsystem here",
            Self::NotOnPort => "this port does not serve it: use one that discovery lists for it",
            Self::StaticController => "controllers are dynamic: ask for controller id 0xffff",
            Self::NotAllowed => "add it to allowed_hosts",
            Self::OtherIdentity => "its TLS identity has other names: use a key made for these two",
            Self::RemovedKey => "its TLS key has been removed",
            Self::PortNeedsTls => "the port needs TLS: connect with --tls",
            Self::HostNeedsTls => "it has a tls_key: connect with --tls, to a port with tls = true",
            Self::NoControllerId => {
                "no controller is free: disconnect some, or widen controller_ids"
            }
            Self::OverShare => {
                "it has its share of connections, controllers or memory: \
                 disconnect some, or add memory"
            }
            Self::NoSuchController => {
                "it has no such controller on this transport; \
                 a host with a key must connect all its queues from one address"
            }
            Self::NotGranted => "the queue id is over its grant: use fewer I/O queues",
            Self::OtherHostId => "the host identifier is not that of the admin queue",
            Self::NotEnabled => "the controller is not enabled",
            Self::QueueIdInUse => "the controller already has that queue",
            Self::NoCapsuleRoom => {
                "the connection was made without room for in-capsule data: \
                 connect it after Identify, from the admin queue's address"
            }
        })
    }
}
