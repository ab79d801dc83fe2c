//! Scrolling text, in VGA text mode or on a framebuffer.

use alloc::vec;
use alloc::vec::Vec;

use font8x8::legacy::BASIC_LEGACY as FONT;

use crate::pci::Registers;

const VGA_ADDRESS: u64 = 0xb_8000;
const VGA_COLUMNS: usize = 80;
const VGA_ROWS: usize = 25;
const VGA_GREY_ON_BLACK: u16 = 0x0700;
const GLYPH_WIDTH: usize = 8;
/// Each of the font's eight rows is drawn twice.
const GLYPH_HEIGHT: usize = 16;

/// A linear framebuffer of direct colours. Text is white on black, so their order is no matter.
#[derive(Clone, Copy)]
pub(crate) struct Framebuffer {
    pub address: u64,
    /// The bytes from one row of pixels to the next.
    pub pitch: usize,
    pub width: usize,
    pub height: usize,
    /// The bytes in a pixel.
    pub pixel_size: usize,
}

pub(super) struct Screen {
    memory: Registers,
    framebuffer: Option<Framebuffer>,
    columns: usize,
    /// What each cell shows. Video memory is slow, so it is never read and only changes are drawn.
    cells: Vec<u8>,
    /// The cell for the next character. It is one row past the end when a scroll is due.
    cursor: usize,
    /// Whether the last character filled its row.
    wrapped: bool,
}

impl Screen {
    pub fn open(framebuffer: Option<Framebuffer>) -> Option<Self> {
        let (address, size, columns, rows) = match framebuffer {
            Some(it) => {
                let (columns, rows) = (it.width / GLYPH_WIDTH, it.height / GLYPH_HEIGHT);
                (it.address, it.pitch * it.height, columns, rows)
            }
            None => {
                let size = VGA_COLUMNS * VGA_ROWS * size_of::<u16>();
                (VGA_ADDRESS, size, VGA_COLUMNS, VGA_ROWS)
            }
        };
        let screen = Self {
            // SAFETY: this is video memory by the loader's word, or by the PC's layout.
            memory: unsafe { Registers::map(address, size) }?,
            framebuffer,
            columns,
            cells: vec![b' '; columns * rows],
            cursor: 0,
            wrapped: false,
        };
        (0..screen.cells.len()).for_each(|cell| screen.draw(cell));
        (!screen.cells.is_empty()).then_some(screen)
    }

    pub fn put(&mut self, character: char) {
        match character {
            '\r' => {}
            '\n' if self.wrapped => self.wrapped = false,
            '\n' => {
                self.make_room();
                self.cursor = (self.cursor + 1).next_multiple_of(self.columns);
            }
            _ => {
                self.make_room();
                let byte = u8::try_from(character).ok().filter(u8::is_ascii);
                self.set(self.cursor, byte.unwrap_or(b'?'));
                self.cursor += 1;
                self.wrapped = self.cursor.is_multiple_of(self.columns);
            }
        }
    }

    /// A scroll redraws most of the screen, so it makes room for many lines at once.
    fn make_room(&mut self) {
        if self.cursor == self.cells.len() {
            let room = (self.cells.len() / self.columns).div_ceil(2) * self.columns;
            for cell in 0..self.cells.len() {
                let below = self.cells.get(cell + room);
                self.set(cell, below.copied().unwrap_or(b' '));
            }
            self.cursor -= room;
        }
    }

    fn set(&mut self, cell: usize, byte: u8) {
        if core::mem::replace(&mut self.cells[cell], byte) != byte {
            self.draw(cell);
        }
    }

    fn draw(&self, cell: usize) {
        let byte = self.cells[cell];
        let Some(framebuffer) = self.framebuffer else {
            let entry = VGA_GREY_ON_BLACK | u16::from(byte);
            // SAFETY: video memory only changes the picture.
            return unsafe { self.memory.write(cell * size_of::<u16>(), entry) };
        };
        let left = cell % self.columns * GLYPH_WIDTH;
        let top = cell / self.columns * GLYPH_HEIGHT;
        for y in 0..GLYPH_HEIGHT {
            let row = FONT[usize::from(byte)][y / 2];
            for x in 0..GLYPH_WIDTH {
                let offset = (top + y) * framebuffer.pitch + (left + x) * framebuffer.pixel_size;
                self.paint(offset, framebuffer.pixel_size, row >> x & 1 != 0);
            }
        }
    }

    fn paint(&self, offset: usize, pixel_size: usize, lit: bool) {
        let colour = if lit { u32::MAX } else { 0 };
        // SAFETY: video memory only changes the picture.
        unsafe {
            if pixel_size == size_of::<u32>() {
                self.memory.write(offset, colour);
            } else {
                (offset..offset + pixel_size).for_each(|at| self.memory.write(at, colour as u8));
            }
        }
    }
}
