//! Management on a card of its own.

use super::*;

const ADDRESS: &str = "192.0.2.20";

#[test]
fn it_answers_only_there_and_a_missing_card_costs_no_storage() {
    let network = format!("network = {{ mac = '52:54:00:00:00:14', address = '{ADDRESS}/24' }}");
    for other_card in [Some(0x14), None] {
        let (lab, _) = start(Setup {
            other_card,
            ..Setup::standard(2, &format!("{MANAGEMENT}{network}"))
        });
        lab.connect().io[0].ok(RAM.read(0, 1));
        let mut client = Client::with_token(&lab, 50, TOKEN);
        assert!(client.connect(PORT).is_none());
        if other_card.is_none() {
            assert!(console().contains("no card has the address"));
            continue;
        }
        client.tcp.aim_at(ADDRESS.parse().unwrap());
        assert_eq!(client.status()["address"], "192.0.2.10");
        assert!(client.tcp.connect(TARGET.port()).is_none());
    }
}
