//! Arm's MPS2 with the AN386 image: a UART, a timer for the clock and one for an alarm.

#![allow(unsafe_code)]

use cortex_m::peripheral::NVIC;
use mesh_core::Instant;

const NANOS_PER_TICK: u64 = 40;

const UART_DATA: Register = Register(0x4000_4000);
const UART_STATE: Register = Register(0x4000_4004);
const UART_CONTROL: Register = Register(0x4000_4008);
const UART_CLEAR: Register = Register(0x4000_400c);
const UART_DIVIDER: Register = Register(0x4000_4010);
const TX: u32 = 1;
const RX: u32 = 2;
const RX_INTERRUPT: u32 = 8;

/// Both timers count down.
const CLOCK_CONTROL: Register = Register(0x4000_0000);
const CLOCK_VALUE: Register = Register(0x4000_0004);
const CLOCK_RELOAD: Register = Register(0x4000_0008);
const ALARM_CONTROL: Register = Register(0x4000_1000);
const ALARM_RELOAD: Register = Register(0x4000_1008);
const ALARM_CLEAR: Register = Register(0x4000_100c);
const RUN: u32 = 1;
const TIMER_INTERRUPT: u32 = 8;

/// The UART's receiver is interrupt 0, and the alarm 9.
const WAKERS: u32 = 1 | 1 << 9;

#[derive(Clone, Copy)]
struct Register(usize);

impl Register {
    fn read(self) -> u32 {
        // SAFETY: each `Register` is the address of a device's word, outside all of Rust's memory.
        unsafe { (self.0 as *const u32).read_volatile() }
    }

    fn write(self, word: u32) {
        // SAFETY: as in `read`, and none of these devices writes to memory.
        unsafe { (self.0 as *mut u32).write_volatile(word) }
    }
}

pub struct Board {
    nvic: NVIC,
    ticks: u64,
    last_value: u32,
}

impl Board {
    pub fn take() -> Self {
        // SAFETY: the program takes the board once, and uses the core's peripherals nowhere else.
        let nvic = unsafe { cortex_m::Peripherals::steal() }.NVIC;
        cortex_m::interrupt::disable();
        // SAFETY: interrupts stay masked, so these only end a WFI, and no handler runs.
        unsafe { nvic.iser[0].write(WAKERS) };
        UART_DIVIDER.write(16);
        UART_CONTROL.write(TX | RX | RX_INTERRUPT);
        CLOCK_RELOAD.write(u32::MAX);
        CLOCK_CONTROL.write(RUN);
        Self { nvic, ticks: 0, last_value: CLOCK_VALUE.read() }
    }

    /// The timer wraps in 171 s, and a member looks at the time far more often.
    pub fn now(&mut self) -> Instant {
        let value = CLOCK_VALUE.read();
        self.ticks += u64::from(self.last_value.wrapping_sub(value));
        self.last_value = value;
        Instant(self.ticks * NANOS_PER_TICK)
    }

    pub fn write(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            while UART_STATE.read() & TX != 0 {}
            UART_DATA.write(byte.into());
        }
    }

    /// The next byte, or `None` at `deadline`. The UART holds one, so its line needs flow control.
    pub fn read(&mut self, deadline: Instant) -> Option<u8> {
        while UART_STATE.read() & RX == 0 {
            let left = deadline.0.checked_sub(self.now().0)? / NANOS_PER_TICK;
            self.sleep(u32::try_from(left + 1).unwrap_or(u32::MAX));
        }
        Some(UART_DATA.read().to_le_bytes()[0])
    }

    /// Until the UART has a byte, or for that many ticks.
    fn sleep(&mut self, ticks: u32) {
        UART_CLEAR.write(RX);
        ALARM_CLEAR.write(1);
        // SAFETY: no handler runs, so none can miss these.
        unsafe { self.nvic.icpr[0].write(WAKERS) };
        ALARM_RELOAD.write(ticks);
        ALARM_CONTROL.write(RUN | TIMER_INTERRUPT);
        if UART_STATE.read() & RX == 0 {
            cortex_m::asm::wfi();
        }
        ALARM_CONTROL.write(0);
    }
}

/// The bytes of RAM that statics take, and the most that the stack has taken so far.
pub fn ram_used() -> (usize, usize) {
    unsafe extern "C" {
        static _ram_start: u32;
        static _stack_end: u32;
        static _stack_start: u32;
    }
    let (ram, floor, top) = (&raw const _ram_start, &raw const _stack_end, &raw const _stack_start);
    // SAFETY: the start-up code painted the stack, and the search ends at the first word in use.
    let is_paint = |&at: &usize| unsafe { (at as *const u32).read_volatile() } == 0xcccc_cccc;
    let untouched = 4 * (floor as usize..top as usize).step_by(4).take_while(is_paint).count();
    (floor as usize - ram as usize, top as usize - floor as usize - untouched)
}
