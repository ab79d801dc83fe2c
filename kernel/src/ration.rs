//! How much of the control core handshakes get, and who has had it.

use alloc::collections::VecDeque;
use core::time::Duration;

/// A pause of this many times its length follows each handshake, so they get a quarter of the core.
const PAUSE_FACTOR: u32 = 3;
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
/// A turn may also be long because a hypervisor took the processor away.
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// How many handshakes count as recent.
const RECENT: usize = 16;

/// A `Client` tells clients apart.
pub(crate) struct Ration<Client> {
    /// When the last turn began, if it worked on a handshake.
    spending_since: Option<Duration>,
    due: Duration,
    recent: VecDeque<Client>,
}

impl<Client> Default for Ration<Client> {
    fn default() -> Self {
        Self {
            spending_since: None,
            due: Duration::ZERO,
            recent: VecDeque::new(),
        }
    }
}

impl<Client: Copy + PartialEq> Ration<Client> {
    /// Call it as each turn begins, which is how it learns what the last one took.
    #[inline]
    pub fn settle(&mut self, now: Duration) {
        if let Some(start) = self.spending_since.take() {
            let pause = now.saturating_sub(start).saturating_mul(PAUSE_FACTOR);
            self.due = now + pause.clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        }
    }

    /// When the next handshake may begin.
    pub fn due(&self) -> Duration {
        self.due
    }

    pub fn spend(&mut self, now: Duration, client: Client) {
        self.spending_since = Some(now);
        self.recent.truncate(RECENT - 1);
        self.recent.push_front(client);
    }

    /// How many of the recent handshakes were this client's.
    pub fn share_of(&self, client: Client) -> usize {
        self.recent.iter().filter(|&&it| it == client).count()
    }
}

#[test]
fn handshakes_get_a_quarter_of_the_time_however_long_they_take() {
    for cost in [1, 7, 100].map(Duration::from_millis) {
        let (mut ration, mut now, mut spent) = (Ration::default(), Duration::ZERO, Duration::ZERO);
        while now < Duration::from_secs(20) {
            ration.settle(now);
            if now >= ration.due() {
                ration.spend(now, ());
                (now, spent) = (now + cost, spent + cost);
            }
            now += Duration::from_micros(10);
        }
        assert!((0.24..0.26).contains(&spent.div_duration_f64(now)));
    }
}
