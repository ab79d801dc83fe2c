//! A well-behaved host, with a queue on each core.

use crate::harness::*;

pub struct Bystander {
    controller: Controller,
    round: u64,
}

impl Bystander {
    /// Past the blocks that the other hosts use.
    const BLOCK: u64 = 900;

    pub fn new(lab: &Lab) -> Self {
        let mut options = lab.options();
        options.host = "nqn.2026-12.example.host:bystander".into();
        options.io_queues = kernel::polling_cores(lab.setup.cores) as u16;
        let mut bystander = Self {
            controller: Lab::connect_from(&lab.add_host(99), options),
            round: 0,
        };
        bystander.write();
        bystander
    }

    fn write(&mut self) {
        self.round += 1;
        for namespace in [RAM_4K, FULL] {
            let data = namespace.pattern(self.round, 2);
            self.controller.io[0].ok(namespace.write(Self::BLOCK, &data));
        }
    }

    /// Its data is as it left it, each queue answers at once, and no command of its has failed.
    #[track_caller]
    pub fn assert_undisturbed(&mut self, lab: &Lab) {
        let asked = lab.fabric.time();
        for queue in &mut self.controller.io {
            for namespace in [RAM_4K, FULL] {
                let data = queue.data(namespace.read(Self::BLOCK, 2));
                assert_same(&data, &namespace.pattern(self.round, 2));
            }
        }
        self.write();
        assert!(
            self.controller
                .admin
                .data(Request::log(0x01, 0, 64))
                .is_zero()
        );
        assert!(lab.fabric.time() - asked < Duration::from_millis(50));
    }
}
