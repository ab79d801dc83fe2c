//! How the machine's own parts are used: `[pool]`, `[polling]`, `[drives]`, `[adapter]`,
//! `[log]`, `[time]` and `[state]`.

use alloc::{format, string::String};
use core::net::SocketAddr;

use crate::schema::table;
use crate::table::Table;
use crate::value::Value;
use crate::{Error, Size, Subsystem};

const MIB: u64 = 1 << 20;
const PAGE: u64 = 4096;
/// The largest transfer must fit in the pool.
const SMALLEST_POOL: u64 = MIB;

table! {
    /// The `[pool]` table. Sizes are in bytes, and multiples of 4 KiB.
    #[derive(Copy)]
    pub struct Pool in "[pool]", read(key) {
        /// The step by which the pool grows and shrinks: not 0, and at most `max`.
        unit: u64 = key.or(2 * MIB, |it| it.size_in_steps(PAGE, PAGE))?,
        /// What an idle pool keeps: at most `max`.
        min: u64 = key.or(4 * MIB, |it| it.size_in_steps(PAGE, 0))?,
        /// What the pool may grow to: at least 1 MiB.
        max: u64 = key.or(unit.max(min).max(256 * MIB), |it| it.size_in_steps(PAGE, SMALLEST_POOL))?,
        /// Each host's budget for in-capsule receive buffers, apart from the pool. 0 turns them off.
        in_capsule: u64 = key.or(16 * MIB, |it| it.size_in_steps(PAGE, 0))?,
    }
}

table! {
    /// The `[polling]` table.
    #[derive(Copy)]
    pub struct Polling in "[polling]", read(key) {
        /// Whether idle cores keep polling instead of sleeping briefly.
        spin: bool = key.or(false, Value::boolean)?,
    }
}

table! {
    /// The `[drives]` table.
    #[derive(Copy)]
    pub struct Drives in "[drives]", read(key) {
        /// The seconds for which a drive may hold a command before it is reset.
        timeout: u32 = key.or(Drives::DEFAULT.timeout, |it| it.number(2..=900))?,
    }
}

impl Drives {
    pub(crate) const DEFAULT: Self = Self { timeout: 20 };
}

table! {
    /// The `[adapter]` table: the guesses about the erdma adapter that only hardware can confirm.
    #[derive(Copy)]
    pub struct Adapter in "[adapter]", read(key) {
        /// The milliseconds to wait once its event queues exist.
        start_delay_ms: u32 = key.or(Adapter::DEFAULT.start_delay_ms, |it| it.number(0..=2000))?,
        /// The microseconds between stopping a queue pair and flushing it.
        flush_delay_us: u32 = key.or(Adapter::DEFAULT.flush_delay_us, |it| it.number(0..=10_000))?,
        /// How often it resends a packet. 0 leaves its own setting.
        retransmissions: u32 = key.or(Adapter::DEFAULT.retransmissions, |it| it.number(0..=255))?,
        /// Whether it may go on delaying its ACKs.
        delayed_acks: bool = key.or(Adapter::DEFAULT.delayed_acks, Value::boolean)?,
        /// Whether one doorbell announces all new receives.
        batch_receives: bool = key.or(Adapter::DEFAULT.batch_receives, Value::boolean)?,
        /// Whether a response invalidates the key of a host that asks for that.
        invalidate_keys: bool = key.or(Adapter::DEFAULT.invalidate_keys, Value::boolean)?,
        /// Whether its status register can say that it has failed.
        watch_status: bool = key.or(Adapter::DEFAULT.watch_status, Value::boolean)?,
    }
}

impl Adapter {
    /// What a file without the table gets.
    pub const DEFAULT: Self = Self {
        start_delay_ms: 0,
        flush_delay_us: 100,
        retransmissions: 24,
        delayed_acks: false,
        batch_receives: true,
        invalidate_keys: true,
        watch_status: true,
    };
}

table! {
    /// The `[log]` table.
    #[derive(Copy)]
    pub struct Log in "[log]", read(key) {
        /// The server that gets each line, over UDP.
        syslog: SocketAddr = key.required("\"192.0.2.5\"")?.server(514)?,
    }
}

table! {
    /// The `[time]` table.
    #[derive(Copy)]
    pub struct Time in "[time]", read(key) {
        /// The server that is asked for the time.
        ntp: SocketAddr = key.required("\"192.0.2.5\"")?.server(123)?,
    }
}

table! {
    /// The `[state]` table.
    pub struct State in "[state]", read(key) {
        /// The serial number of the drive to save on, without padding. No namespace is on it.
        drive: String = key.required("\"SERIAL\"")?.drive_serial()?,
    }
}

/// A default gives way to the sizes that the file sets, so any one key can stand alone.
pub(crate) fn pool(table: Table<'_>) -> Result<Pool, Error> {
    let mut pool = Pool::read(table)?;
    let max = pool.max;
    for (name, size) in [("min", &mut pool.min), ("unit", &mut pool.unit)] {
        if let Some(value) = table.key(name).get().filter(|_| *size > max) {
            return Err(value.place.error(
                format!("`{name}` ({}) is above `max` ({})", Size(*size), Size(max)),
                format!("lower `{name}` or raise `max`"),
            ));
        }
        *size = max.min(*size);
    }
    Ok(pool)
}

/// A host that fails over waits only so long for the old appliance's drive to let go of a write.
pub(crate) fn drives(table: Table<'_>, subsystems: &[Subsystem]) -> Result<Drives, Error> {
    let (drives, most) = (Drives::read(table)?, Drives::DEFAULT.timeout);
    if drives.timeout > most && subsystems.iter().any(|it| it.shared) {
        return Err(table.key("timeout").place().error(
            format!("with a `timeout` above {most}, a late write could outlast a failover"),
            "lower it, or share no subsystem with another appliance",
        ));
    }
    Ok(drives)
}
