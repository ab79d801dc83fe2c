//! The choice of a firmware on the boot disk, and an NTP server's answer.

use kernel::mgmt::testing::ntp_time;
use kernel::upgrade::{CHOICE_SIZE, Choice, Slot};

const NONCE: u64 = 0x0102_0304_0506_0708;

/// No upgrade overwrites the firmware that is kept, and no answer without the nonce is believed.
pub fn run(bytes: &[u8]) -> bool {
    let time = ntp_time(bytes, NONCE);
    assert!(time.is_none() || bytes[24..32] == NONCE.to_be_bytes());
    let mut block = bytes.to_vec();
    block.resize(CHOICE_SIZE, b'#');
    let choice = Choice::parse(&block).inspect(|&choice| {
        assert_eq!(Choice::parse(&choice.to_bytes()), Some(choice));
        let (spare, _, meanwhile) = choice.vacate();
        assert!(
            meanwhile.kept == choice.kept
                && ![Some(meanwhile.kept), meanwhile.previous, meanwhile.trial]
                    .contains(&Some(spare))
        );
    });
    time.is_some() || choice.is_some()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let mut answer = vec![0x24; 48];
    answer[1] = 2;
    answer[24..32].copy_from_slice(&NONCE.to_be_bytes());
    vec![
        answer,
        Choice::default()
            .keeping(Slot::B)
            .trying(Slot::A, Some(3))
            .to_bytes(),
    ]
}
