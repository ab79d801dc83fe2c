//! An I/O command, as a worker checks it.

use nvmf::io::{self, Extent, Operation};
use nvmf::wire::{Command, Status};
use nvmf::{Access, Namespace};

pub fn check_io(
    command: &Command,
    length: u32,
    all: &[Namespace],
    sent: &[u8],
) -> Result<(), Status> {
    let request = io::decode(command, length, all, true)?;
    let (namespace, operation) = (request.namespace, request.operation);
    assert_eq!(namespace.id, command.namespace.get());
    let read = |offset: usize, bytes: &mut [u8]| {
        assert!(offset + bytes.len() <= length as usize);
        for (at, byte) in (offset..).zip(bytes) {
            *byte = sent.get(at).copied().unwrap_or(0);
        }
    };
    operation.check_data(namespace, read)?;
    _ = io::check_fused_half(command.fuse(), operation);
    let listed = |list: io::ExtentList| (0..).map_while(move |index| list.get(index, read));
    let (extents, changes): (Vec<Extent>, _) = match operation {
        Operation::Read(extent) | Operation::Compare(extent) | Operation::Write(extent) => {
            assert_eq!(extent.blocks << namespace.block_shift, length);
            (vec![extent], matches!(operation, Operation::Write(_)))
        }
        Operation::Verify(extent) => (vec![extent], false),
        Operation::WriteZeroes { extent, .. } => (vec![extent], true),
        Operation::Deallocate(list) => (listed(list).collect(), true),
        Operation::Copy {
            sources,
            destination: start,
        } => {
            let blocks = listed(sources).map(|extent| extent.blocks).sum();
            (
                listed(sources).chain([Extent { start, blocks }]).collect(),
                true,
            )
        }
        _ => (Vec::new(), false),
    };
    assert!(!changes || !namespace.read_only && namespace.access == Access::Full);
    assert!(namespace.access <= Access::WriteReserved);
    for extent in extents {
        assert!(extent.start + u64::from(extent.blocks) <= namespace.blocks);
    }
    Ok(())
}
