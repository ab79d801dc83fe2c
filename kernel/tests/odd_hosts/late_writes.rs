//! A write that had not even started when its connection died without a word.

use crate::harness::*;

#[test]
fn a_write_that_still_waited_never_lands_on_its_successors() {
    for seed in 0..8 {
        let lab = Setup {
            seed,
            ..Setup::new(STANDARD)
        }
        .start();
        let mut old = lab.connect();
        // The second write waits for the first, which the drive holds.
        lab.full_drive().stall();
        old.io[0].submit(FULL.write(0, &[0x9; 4096])).unwrap();
        lab.turns(50);
        old.io[0].submit(FULL.write(0, &[0xa; 4096])).unwrap();
        lab.turns(50);
        assert_eq!(lab.full_drive().outstanding(), 1);

        let mut new = Controller::connect_admin(&lab.host(), lab.options()).unwrap();
        new.enable().unwrap();
        let mut io = lab.open(1, 32, new.id);
        io.submit(lab.options().connect_command(1, 32, new.id))
            .unwrap();
        let resumes = lab.fabric.time() + seconds(1);
        let mut replies = 0;
        lab.until(|| {
            if lab.fabric.time() > resumes {
                lab.full_drive().resume();
            }
            if let Some(reply) = io.poll().unwrap() {
                reply.ok().unwrap();
                replies += 1;
                if replies == 1 {
                    io.submit(FULL.write(0, &[0xb; 4096])).unwrap();
                }
            }
            replies == 2
        });
        lab.turns(200);
        assert_same(&lab.full_drive().durable_block(1, 0).unwrap(), &[0xb; 4096]);
    }
}
