//! A controller's life, in the order that Linux leads it.

use std::net::SocketAddrV4;

use erdma::Machine;
use erdma::smoltcp::phy;
use nvmf::tcp::Settings;
use nvmf::wire::codes::{fabrics, feature, property};
use nvmf::wire::{ConnectData, DISCOVERY_NQN};
use zerocopy::{FromZeros, IntoBytes};

use crate::{Host, Queue, QueueOptions, Request, Result};

const ADMIN_ENTRIES: u16 = 32;

/// CC: commands of 64 bytes and responses of 16.
const ENTRY_SIZES: u32 = 6 << 16 | 4 << 20;
const ENABLE: u32 = 1;
const NORMAL_SHUTDOWN: u32 = 1 << 14;
/// CSTS.
const READY: u64 = 1;
const SHUTDOWN_STATE: u64 = 3 << 2;
const SHUTDOWN_COMPLETE: u64 = 2 << 2;
/// The Connect attribute that turns SQ flow control off.
const NO_FLOW_CONTROL: u32 = 1 << 2;

/// Who connects to what.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ControllerOptions {
    /// The target's address and port.
    pub target: SocketAddrV4,
    /// The subsystem's NQN.
    pub subsystem: String,
    /// The host's NQN.
    pub host: String,
    /// The host's identifier.
    pub host_id: [u8; 16],
    /// In milliseconds. Default: 0, none. Sending Keep Alive is up to the caller.
    pub keep_alive: u32,
    /// How many I/O queues to ask for. Default: one, or none for discovery.
    pub io_queues: u16,
    /// The entries in each. Default: 32.
    pub io_entries: u16,
    /// Whether responses are to report the submission queue's head. Default: yes.
    pub flow_control: bool,
    /// If set, it connects over TCP and asks for these. Default: RDMA.
    pub tcp: Option<Settings>,
    /// If set too, it uses TLS.
    pub psk: Option<crate::Psk>,
}

impl ControllerOptions {
    /// The defaults, for `subsystem` at `target`.
    pub fn new(target: SocketAddrV4, subsystem: &str) -> Self {
        Self {
            target,
            subsystem: subsystem.into(),
            host: "nqn.2026-12.example.pollux:initiator".into(),
            host_id: *b"pollux-initiator",
            keep_alive: 0,
            io_queues: (subsystem != DISCOVERY_NQN).into(),
            io_entries: 32,
            flow_control: true,
            tcp: None,
            psk: None,
        }
    }

    /// How to open a queue.
    pub fn queue(&self, queue_id: u16, entries: u16, controller_id: u16) -> QueueOptions {
        QueueOptions {
            tcp: self.tcp,
            psk: self.psk.clone(),
            ..QueueOptions::new(queue_id, entries, controller_id)
        }
    }

    /// The Connect command for a queue. A name that is too long fills its field, unterminated.
    pub fn connect_command(&self, queue_id: u16, entries: u16, controller_id: u16) -> Request {
        let mut data = ConnectData {
            host_id: self.host_id,
            controller_id: controller_id.into(),
            ..ConnectData::new_zeroed()
        };
        for (field, name) in [
            (&mut data.subsystem_nqn, &self.subsystem),
            (&mut data.host_nqn, &self.host),
        ] {
            field
                .iter_mut()
                .zip(name.bytes())
                .for_each(|(to, from)| *to = from);
        }
        let attributes = if self.flow_control {
            0
        } else {
            NO_FLOW_CONTROL
        };
        Request::fabrics(fabrics::CONNECT)
            .dword::<10>(u32::from(queue_id) << 16)
            .dword::<11>(u32::from(entries.wrapping_sub(1)) | attributes << 16)
            .dword::<12>(if queue_id == 0 { self.keep_alive } else { 0 })
            .send(data.as_bytes())
    }
}

/// A controller and its queues. Dropping it disconnects them all, without a shutdown.
#[non_exhaustive]
pub struct Controller<M: Machine, C> {
    /// The I/O queues, in the order that they were connected.
    pub io: Vec<Queue<M, C>>,
    /// The admin queue.
    pub admin: Queue<M, C>,
    /// The id that the target gave it.
    pub id: u16,
    /// What it was connected with.
    pub options: ControllerOptions,
    host: Host<M, C>,
}

impl<M: Machine, C: phy::Device> Controller<M, C> {
    /// Connects and enables a controller, with as many of its I/O queues as the target grants.
    pub fn connect(host: &Host<M, C>, options: ControllerOptions) -> Result<Self> {
        let mut controller = Self::connect_admin(host, options)?;
        controller.enable()?;
        controller.connect_io_queues()?;
        Ok(controller)
    }

    /// Connects the admin queue, and leaves the controller disabled.
    pub fn connect_admin(host: &Host<M, C>, options: ControllerOptions) -> Result<Self> {
        let mut admin = Queue::open(host, options.target, &options.queue(0, ADMIN_ENTRIES, 0))?;
        let connect = options.connect_command(0, ADMIN_ENTRIES, ConnectData::ANY_CONTROLLER);
        let id = admin.run(connect)?.result() as u16;
        Ok(Self {
            io: Vec::new(),
            admin,
            id,
            options,
            host: host.clone(),
        })
    }

    /// Asks for the options' I/O queues, opens all that are granted, then sends each its Connect.
    pub fn connect_io_queues(&mut self) -> Result<()> {
        let Some(wanted) = self.options.io_queues.checked_sub(1) else {
            return Ok(());
        };
        let both = u32::from(wanted) << 16 | u32::from(wanted);
        let granted = self
            .admin
            .run(Request::set_feature(feature::QUEUE_COUNT, both))?
            .result();
        let count = wanted.min(granted as u16).min((granted >> 16) as u16) + 1;
        let queues: Result<Vec<_>> = (1..=count).map(|id| self.dial_io_queue(id)).collect();
        (1..)
            .zip(queues?)
            .try_for_each(|(id, queue)| self.attach(id, queue))
    }

    /// Connects one more I/O queue.
    pub fn connect_io_queue(&mut self, queue_id: u16) -> Result<()> {
        self.attach(queue_id, self.dial_io_queue(queue_id)?)
    }

    fn dial_io_queue(&self, queue_id: u16) -> Result<Queue<M, C>> {
        let options = self
            .options
            .queue(queue_id, self.options.io_entries, self.id);
        Queue::dial(&self.host, self.options.target, &options)
    }

    fn attach(&mut self, queue_id: u16, mut queue: Queue<M, C>) -> Result<()> {
        queue.wait_open()?;
        queue.run(
            self.options
                .connect_command(queue_id, self.options.io_entries, self.id),
        )?;
        self.io.push(queue);
        Ok(())
    }

    /// Sets CC.EN, and waits until the controller is ready.
    pub fn enable(&mut self) -> Result<()> {
        self.configure(ENABLE, READY, READY)
    }

    /// Closes the I/O queues, clears CC.EN, and waits until the controller is no longer ready.
    pub fn reset(&mut self) -> Result<()> {
        self.io.clear();
        self.configure(0, READY, 0)
    }

    /// Closes the I/O queues, asks for a shutdown, and waits until it is complete.
    pub fn shut_down(&mut self) -> Result<()> {
        self.io.clear();
        self.configure(ENABLE | NORMAL_SHUTDOWN, SHUTDOWN_STATE, SHUTDOWN_COMPLETE)
    }

    /// Writes CC, then reads CSTS until its bits under `mask` are `expected`.
    fn configure(&mut self, bits: u32, mask: u64, expected: u64) -> Result<()> {
        self.admin.run(Request::set_property(
            property::CONFIGURATION,
            ENTRY_SIZES | bits,
        ))?;
        self.host.wait("the controller's status", || {
            let status = self
                .admin
                .run(Request::get_property(property::STATUS))?
                .result();
            Ok((status & mask == expected).then_some(()))
        })
    }
}
