//! The commands that concern one function alone.

use erdma::abi::command::{
    ATTRIBUTE_DELAYED_ACKS, Capabilities0, Capabilities1, CommonOpcode, DeviceFlags,
    DoorbellCommand, ExtendedAttributes, OUTPUT_MAGIC, OutputHeader, Query, RdmaOpcode, Stats,
};
use erdma::abi::mpa::CONGESTION_CONTROL_CUBIC;
use zerocopy::IntoBytes;

use super::access::LOCAL_DMA_KEY;
use super::roce::{LOG_ADDRESS_HANDLES, LOG_GIDS};
use super::{Answer, Command, Device, LOG_MAX_CQ, LOG_MAX_RQ, Operation, QP_BLOCKS};
use crate::violation::{Checked, breach, require};

/// 0.2.0. Alibaba's driver insists on 0.2.
const FIRMWARE_VERSION: u64 = 0x00_02_00;
/// What IPv4 allows.
const MTUS: std::ops::RangeInclusive<u32> = 68..=65535;

impl Device {
    pub fn execute(&mut self, operation: Operation, command: &Command) -> Checked<Answer> {
        use Operation::{Common, Rdma};
        let (extended, roce) = (self.settings.extended_doorbells, self.settings.roce);
        match operation {
            Rdma(RdmaOpcode::QueryDevice) => return Ok(Some(self.capabilities())),
            Rdma(RdmaOpcode::DestroyQp) => self.destroy_qp(command.body()),
            Rdma(RdmaOpcode::Reflush) => self.reflush(command.body()),
            Rdma(RdmaOpcode::CreateCq) => self.create_cq(command.body()),
            Rdma(RdmaOpcode::DestroyCq) => self.destroy_cq(command.body()),
            Rdma(RdmaOpcode::RegisterMr) => self.register_mr(command.body()),
            Rdma(RdmaOpcode::DeregisterMr) => self.deregister_mr(command.body()),
            Rdma(RdmaOpcode::SetGid) if roce => self.addresses.set_gid(command.body()),
            Rdma(RdmaOpcode::CreateAh) if roce => self.addresses.create_handle(command.body()),
            Rdma(RdmaOpcode::DestroyAh) if roce => self.addresses.destroy_handle(command.body()),
            Rdma(RdmaOpcode::QueryQp) if roce => return self.query_qp(command.body()),
            Common(CommonOpcode::CreateEq) => self.create_eq(command.body()),
            Common(CommonOpcode::DestroyEq) => self.destroy_eq(command.body()),
            Common(CommonOpcode::QueryFirmware) => return Ok(Some([FIRMWARE_VERSION, 0])),
            Common(CommonOpcode::ConfigureMtu) => self.set_mtu(command.body()),
            Common(CommonOpcode::GetStats) => self.write_stats(command.body()),
            Common(CommonOpcode::SetRetransmissions) => {
                self.tuning.retransmissions = Some(command.body());
                Ok(())
            }
            Common(CommonOpcode::SetExtendedAttributes) => {
                let attributes: ExtendedAttributes = command.body();
                if attributes.mask & ATTRIBUTE_DELAYED_ACKS != 0 {
                    self.tuning.delayed_acks = Some(attributes.delayed_acks);
                }
                Ok(())
            }
            Common(CommonOpcode::ConfigureDevice) if extended => {
                self.doorbell_pages.configure(command.body())
            }
            Common(CommonOpcode::AllocateDoorbells) if extended => {
                let pages = self.doorbell_pages.allocate(command.body())?;
                return Ok(pages.map(|pages| [pages, 0]));
            }
            Common(CommonOpcode::FreeDoorbells) if extended => self.free_doorbells(command.body()),
            _ => Err(breach!(Command, "the adapter does not offer it")),
        }
        .map(|()| Some([0; 2]))
    }

    fn capabilities(&self) -> [u64; 2] {
        let mut flags = DeviceFlags::empty();
        flags.set(DeviceFlags::ATOMICS, self.settings.atomics);
        flags.set(DeviceFlags::MULTI_LEVEL_MTT, self.settings.multi_level_mtt);
        flags.set(
            DeviceFlags::EXTENDED_DOORBELLS,
            self.settings.extended_doorbells,
        );
        let first = Capabilities0::new()
            .with_log_max_mr_size(self.log_max_mr_size())
            .with_log_address_handles(LOG_ADDRESS_HANDLES)
            .with_log_max_rq(LOG_MAX_RQ)
            .with_flags(flags.bits())
            .with_log_max_cq(LOG_MAX_CQ)
            .with_log_gids(LOG_GIDS);
        let second = Capabilities1::new()
            .with_qp_blocks(QP_BLOCKS)
            .with_congestion_control(CONGESTION_CONTROL_CUBIC)
            .with_local_dma_key(LOCAL_DMA_KEY);
        [first.into_bits(), second.into_bits()]
    }

    fn set_mtu(&mut self, mtu: u32) -> Checked {
        require!(
            MTUS.contains(&mtu),
            Command,
            "an MTU of {mtu} is outside {MTUS:?}"
        );
        self.mtu = mtu;
        Ok(())
    }

    fn write_stats(
        &mut self,
        Query {
            output,
            output_length,
            ..
        }: Query,
    ) -> Checked {
        let length = size_of::<Stats>();
        require!(
            output_length as usize >= length,
            Command,
            "{output_length} bytes are too few"
        );
        let header = OutputHeader {
            magic: OUTPUT_MAGIC,
            length: length as u8,
            ..Default::default()
        };
        self.memory.write(
            output,
            Stats {
                header,
                ..self.stats
            }
            .as_bytes(),
        )
    }

    fn free_doorbells(&mut self, command: DoorbellCommand) -> Checked {
        let owner = self.doorbell_pages.named_by(command)?;
        let in_use = self.qps.values().any(|qp| qp.doorbells == owner)
            || self.cqs.values().any(|cq| cq.doorbells == owner);
        require!(
            !in_use,
            Number,
            "a queue is still rung through page {}",
            command.sq
        );
        self.doorbell_pages.free(owner);
        Ok(())
    }
}
