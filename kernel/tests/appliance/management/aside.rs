//! Reading a file is left to the platform, and hosts are served meanwhile.

use std::cell::RefCell;

use super::*;

type Work = Box<dyn FnOnce() + Send>;

/// A machine whose other core is as slow as the test says.
struct Slow(Rc<RefCell<Option<Work>>>);

impl Platform for Slow {
    fn free_memory(&self) -> u64 {
        64 << 20
    }

    fn set_aside(&self, _: usize) -> bool {
        true
    }

    fn log_line(&self, _: u64) -> Option<LogLine> {
        None
    }

    fn run_aside(&self, work: Work) {
        assert!(self.0.replace(Some(work)).is_none());
    }
}

#[test]
fn tcp_and_admin_queues_go_on_while_a_file_is_read() {
    let boot = format!("{BOTH_PORTS}{MANAGEMENT}");
    let (lab, held) = (Setup::standard(2, &boot).start(), Rc::default());
    lab.control().use_platform(Slow(Rc::clone(&held)));
    let mut host = lab.connect_with(lab.options_over_tcp(Default::default()));
    let new = file(&format!(
        "{STANDARD}{boot}[[referral]]\naddress = '192.0.2.11'\n"
    ));
    let client = Client::new(&lab, 50);
    let stream = client.connect(PORT).unwrap();
    stream.send((put_head("", new.len()) + &new).as_bytes());
    // Decoding, parsing, and checking what was parsed.
    for _ in 0..3 {
        lab.until(|| held.borrow().is_some());
        host.io[0].ok(FULL.read(0, 1));
        host.admin.ok(keep_alive());
        assert!(lab.control().config().referrals.is_empty());
        held.take().unwrap()();
    }
    assert_eq!(Answer::parse(stream.receive_to_end()).code, 200);
    assert_eq!(lab.control().config().referrals.len(), 1);
}
