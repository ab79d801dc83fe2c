//! Admin commands.

use erdma::PAGE_SIZE;

use crate::controller::{Command, Controller, Ring};

const CREATE_SQ: u8 = 0x01;
const GET_LOG_PAGE: u8 = 0x02;
const CREATE_CQ: u8 = 0x05;
const IDENTIFY: u8 = 0x06;
const SET_FEATURES: u8 = 0x09;
const NUMBER_OF_QUEUES: u32 = 0x07;
const INVALID_FIELD: u16 = 0x4002;
/// The format in use. It is beyond 15, so that its index has both its parts.
const FORMAT: usize = 17;

struct Page([u8; PAGE_SIZE]);

impl Page {
    fn put(&mut self, offset: usize, bytes: impl AsRef<[u8]>) {
        self.0[offset..][..bytes.as_ref().len()].copy_from_slice(bytes.as_ref());
    }
}

impl Controller {
    /// Returns the status and the result.
    pub(crate) fn execute_admin(&mut self, command: &Command) -> (u16, u32) {
        match command.opcode() {
            CREATE_SQ | CREATE_CQ => self.create_ring(command),
            IDENTIFY => match self.identify(command.dword(10), command.dword(1)) {
                Some(mut page) => {
                    if let Some(garble) = &mut self.garble {
                        garble(&mut page.0);
                    }
                    self.transfer(command, &mut page.0, true);
                }
                None => return (INVALID_FIELD, 0),
            },
            GET_LOG_PAGE => {
                let asked = (command.dword(1), command.dword(10));
                assert_eq!(asked, (u32::MAX, 127 << 16 | 2), "not the whole SMART log");
                let mut page = self.smart.clone();
                page.resize(512, 0);
                self.transfer(command, &mut page, true);
            }
            SET_FEATURES if command.dword(10) == NUMBER_OF_QUEUES => {
                let last = u32::from(self.spec.queues - 1);
                return (0, last << 16 | last);
            }
            opcode => panic!("admin command {opcode:#x}"),
        }
        (0, 0)
    }

    fn create_ring(&mut self, command: &Command) {
        let (id, entries) = (command.dword(10) as u16, (command.dword(10) >> 16) + 1);
        assert!((1..=self.spec.queues).contains(&id), "queue not granted");
        assert!(entries <= self.spec.entries.into(), "ring too long");
        assert_eq!(command.dword(11) as u16, 1, "not contiguous and polled");
        let rings = if command.opcode() == CREATE_SQ {
            assert_eq!(command.dword(11) >> 16, id.into(), "rings are not paired");
            assert!(self.completions.contains_key(&id), "no completion ring");
            &mut self.submissions
        } else {
            &mut self.completions
        };
        let old = rings.insert(id, Ring::new(command.qword(6), entries));
        assert!(old.is_none(), "ring {id} exists");
    }

    fn identify(&self, structure: u32, id: u32) -> Option<Page> {
        let spec = &self.spec;
        assert!(structure < 2 || spec.version > (1, 0), "CNS is one bit");
        let mut page = Page([0; PAGE_SIZE]);
        match structure {
            0 => {
                if let Some(namespace) = spec.namespaces.iter().find(|found| found.id == id) {
                    page.put(0, namespace.blocks.to_le_bytes());
                    page.put(
                        25,
                        [FORMAT, FORMAT & 0xf | FORMAT >> 4 << 5].map(|n| n as u8),
                    );
                    page.put(99, [namespace.read_only.into()]);
                    page.put(128 + 4 * FORMAT, namespace.metadata.to_le_bytes());
                    page.put(130 + 4 * FORMAT, [namespace.block_shift]);
                }
            }
            1 => {
                let last = spec.namespaces.last().map_or(0, |namespace| namespace.id);
                page.put(4, format!("{:20}{:40}", spec.serial, spec.model));
                page.put(77, [spec.max_transfer]);
                page.put(516, last.to_le_bytes());
                page.put(520, [if spec.optional_commands { 0b1100 } else { 0 }]);
                page.put(525, [1]);
            }
            2 => {
                let later = spec.namespaces.iter().filter(|namespace| namespace.id > id);
                for (offset, namespace) in (0..PAGE_SIZE).step_by(4).zip(later) {
                    page.put(offset, namespace.id.to_le_bytes());
                }
            }
            _ => return None,
        }
        Some(page)
    }
}
