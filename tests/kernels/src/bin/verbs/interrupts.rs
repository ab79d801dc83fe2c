//! Armed queues raise MSI-X interrupts, and only when they should.

use core::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use core::time::Duration;

use boot::erdma::{Adapter, Bar0};
use boot::log::info;
use boot::pci::Msix;
use boot::{clock, cpu};
use erdma::{Device, Notify, Payload, Request, Result};
use test_kernels::{Channel, wait_until};

const COMMAND_VECTOR: u16 = 0;
const EVENT_QUEUE: u8 = 1;
/// How long an interrupt that should not come is given to show itself.
const QUIET_TIME: Duration = Duration::from_millis(100);

/// How the CQ is armed, whether the peer's message solicits, and whether that must interrupt.
const ROUNDS: [(Option<Notify>, bool, bool); 6] = [
    (None, true, false),
    (Some(Notify::Next), false, true),
    (None, false, false),
    (Some(Notify::Next), true, true),
    (Some(Notify::Solicited), false, false),
    (Some(Notify::Solicited), true, true),
];

static COMMAND_INTERRUPTS: AtomicUsize = AtomicUsize::new(0);
static COMPLETION_INTERRUPTS: AtomicUsize = AtomicUsize::new(0);

/// Counts commands' interrupts on this core, and completions' on the last.
pub fn route(adapter: &mut Adapter) -> Msix {
    let count = |counter: &'static AtomicUsize| move || _ = counter.fetch_add(1, SeqCst);
    let mut msix = adapter.msix().unwrap();
    let last_core = cpu::count() - 1;
    msix.route(COMMAND_VECTOR, 0, count(&COMMAND_INTERRUPTS))
        .unwrap();
    msix.route(EVENT_QUEUE.into(), last_core, count(&COMPLETION_INTERRUPTS))
        .unwrap();
    msix
}

/// Steps the device only when it has interrupted. Each command's answer must still be seen.
pub fn a_command_interrupts(device: &mut Device<Bar0>) -> Result<()> {
    for _ in 0..3 {
        let mut counters = device.counters();
        device.step();
        loop {
            wait_until(|| COMMAND_INTERRUPTS.swap(0, SeqCst) > 0);
            device.step();
            assert_eq!(device.poll_event(), None);
            if counters.poll().transpose()?.is_some() {
                break;
            }
        }
    }
    Ok(())
}

pub fn sleep_on_completions(channel: &mut Channel) -> Result<()> {
    let mut events = channel
        .station
        .node
        .device
        .take_event_queue(EVENT_QUEUE)
        .unwrap();
    for (round, (arming, _, interrupts)) in ROUNDS.into_iter().enumerate() {
        if let Some(notify) = arming {
            channel.cq.arm(notify);
        }
        // Unsignalled, so that only the peer's answer completes.
        channel
            .qp
            .post_batch([Request::send(Payload::Inline(&[]))])?;
        if interrupts {
            wait_until(|| COMPLETION_INTERRUPTS.swap(0, SeqCst) > 0);
            assert_eq!(events.poll(), Some(channel.cq.number()));
            channel.cq.acknowledge_event();
        }
        assert_eq!(events.poll(), None);
        assert_eq!(channel.receive()?.bytes, [round as u8]);
        clock::delay(QUIET_TIME);
        let strays = (COMPLETION_INTERRUPTS.load(SeqCst), events.poll());
        assert_eq!(strays, (0, None), "round {round}");
    }
    info!("armed CQs interrupted, and only those");
    Ok(())
}

pub fn wake_the_peer(channel: &mut Channel) -> Result<()> {
    for (round, (_, solicits, _)) in ROUNDS.into_iter().enumerate() {
        channel.hear::<()>()?;
        let round = [round as u8];
        let answer = Request::send(Payload::Inline(&round));
        channel.run(if solicits { answer.solicited() } else { answer })?;
    }
    Ok(())
}
