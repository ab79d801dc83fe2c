//! The common commands, well formed.

use nvmf::wire::codes::{FABRICS, admin, fabrics, nvm, property};

use crate::Request;

const IDENTIFY_BYTES: usize = 4096;

impl Request {
    /// A Fabrics command of the given type.
    pub fn fabrics(kind: u8) -> Self {
        Self::new(FABRICS).namespace(kind.into())
    }

    /// Property Get, at the property's own width.
    pub fn get_property(offset: u32) -> Self {
        let wide = offset == property::CAPABILITIES;
        Self::fabrics(fabrics::PROPERTY_GET)
            .dword::<10>(wide.into())
            .dword::<11>(offset)
    }

    /// Property Set, of four bytes.
    pub fn set_property(offset: u32, value: u32) -> Self {
        Self::fabrics(fabrics::PROPERTY_SET)
            .dword::<11>(offset)
            .dword::<12>(value)
    }

    /// Identify.
    pub fn identify(cns: u8, namespace: u32) -> Self {
        Self::new(admin::IDENTIFY)
            .namespace(namespace)
            .dword::<10>(cns.into())
            .receive(IDENTIFY_BYTES)
    }

    /// Get Log Page, for `length` bytes at `offset`.
    pub fn log(id: u8, offset: u64, length: usize) -> Self {
        let dwords_minus_one = (length as u32 / 4).wrapping_sub(1);
        Self::new(admin::GET_LOG_PAGE)
            .dword::<10>(u32::from(id) | dwords_minus_one << 16)
            .dword::<11>(dwords_minus_one >> 16)
            .dword::<12>(offset as u32)
            .dword::<13>((offset >> 32) as u32)
            .receive(length)
    }

    /// Get Features, for the current value.
    pub fn get_feature(id: u8) -> Self {
        Self::new(admin::GET_FEATURES).dword::<10>(id.into())
    }

    /// Set Features.
    pub fn set_feature(id: u8, value: u32) -> Self {
        Self::new(admin::SET_FEATURES)
            .dword::<10>(id.into())
            .dword::<11>(value)
    }

    /// Any command on `blocks` blocks from `first`, as yet without data.
    pub fn on_blocks(opcode: u8, namespace: u32, first: u64, blocks: u32) -> Self {
        Self::new(opcode)
            .namespace(namespace)
            .dword::<10>(first as u32)
            .dword::<11>((first >> 32) as u32)
            .dword::<12>(blocks.wrapping_sub(1) & u32::from(u16::MAX))
    }

    /// Read.
    pub fn read(namespace: u32, first: u64, blocks: u32, block_size: usize) -> Self {
        Self::on_blocks(nvm::READ, namespace, first, blocks).receive(blocks as usize * block_size)
    }

    /// Write.
    pub fn write(namespace: u32, first: u64, data: &[u8], block_size: usize) -> Self {
        Self::on_blocks(
            nvm::WRITE,
            namespace,
            first,
            (data.len() / block_size) as u32,
        )
        .send(data)
    }
}
