//! The first serial port.

use uart_16550::backend::PioBackend;
use uart_16550::spec::registers::{IER, LSR};
use uart_16550::{BaudRate, Config, Uart16550};

use crate::clock;

const COM1: u16 = 0x3f8;

pub(super) struct Serial {
    port: Uart16550<PioBackend>,
    /// Whether the port took nothing for a long while, and has taken nothing since.
    stalled: bool,
}

impl Serial {
    pub fn open() -> Option<Self> {
        // SAFETY: on a PC this is a serial port or nothing, and only the console uses it.
        let mut port = unsafe { Uart16550::new_port(COM1) }.ok()?;
        let config = Config {
            baud_rate: BaudRate::Baud115200,
            interrupts: IER::empty(),
            check_cts_before_sending: false,
            ..Config::default()
        };
        port.init(config).ok()?;
        let stalled = false;
        Some(Self { port, stalled })
    }

    /// A port that nobody drains loses text. It must not stop the kernel, or its restart.
    pub fn send(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let mut send_some = || {
                let sent = self.port.send_bytes(bytes);
                bytes = &bytes[sent..];
                sent > 0
            };
            self.stalled = !send_some() && (self.stalled || !clock::spin_until(send_some));
            if self.stalled {
                return;
            }
        }
    }

    pub fn is_idle(&mut self) -> bool {
        self.port.lsr().contains(LSR::TRANSMITTER_EMPTY)
    }
}
