//! Partitions and volumes, through `apply` and `status`.

use serde_json::json;

use super::*;
use crate::volumes;

#[test]
fn a_dry_run_reads_labels_and_the_status_says_what_each_namespace_is_on() {
    let namespaces = "{ id = 1, drive = 'GPT', partition = 2 }, { id = 2, volume = 'vg0/mixed' }";
    let (lab, _) = start(Setup {
        drives: volumes::drives(true),
        ..Setup::new(&volumes::file(""))
    });
    let client = Client::new(&lab, 50);
    let good = file(&volumes::file(namespaces));
    let (code, reply) = client.put("?dry_run=1", &good.replace("mixed", "thin"));
    assert!(
        code == 422 && reply["cause"].to_string().contains("a thin volume"),
        "{reply}"
    );
    assert_eq!(client.put("?dry_run=1", &good).0, 200);
    assert_eq!(client.status()["namespaces"], json!([]));

    assert_eq!(client.put("", &good).0, 200);
    let status = client.status();
    let keys = ["drive", "partition", "volume", "bytes"];
    let shown = [0, 1].map(|it| keys.map(|key| &status["namespaces"][it][key]));
    let expected = json!([
        ["GPT", "2", null, 2 << 20],
        [null, null, "vg0/mixed", 4 << 20]
    ]);
    assert_eq!(json!(shown), expected);
    let disks = status["drives"].as_array().unwrap().iter();
    assert_eq!(disks.filter(|it| it["exported"] == true).count(), 3);

    let (_, reply) = client.put("?dry_run=1", &good.replace("'PV1'", "'PV1', 'PV2'"));
    assert_eq!(reply["changes"][0]["what"], "volume group vg0", "{reply}");
    let (code, reply) = client.put("", &good.replace(", 'PV1'", ""));
    assert!(
        code == 422 && reply["cause"].to_string().contains("missing"),
        "{reply}"
    );
}

#[test]
fn the_same_file_again_serves_a_partition_whose_table_has_been_mended() {
    let (drives, config) = (
        volumes::drives(true),
        volumes::file("{ id = 1, drive = 'GPT', partition = 2 }"),
    );
    let header = drives[0].durable_block(1, 1).unwrap();
    drives[0].preload(1, 1, &[0; 512]);
    let (lab, _) = start(Setup {
        drives,
        ..Setup::new(&config)
    });
    let client = Client::new(&lab, 50);
    assert_eq!(client.put("", &file(&config)).0, 200);
    let problem = client.status()["namespaces"][0]["problem"].to_string();
    assert!(
        problem.contains("has no header; check it in Linux"),
        "{problem}"
    );
    lab.setup.drives[0].preload(1, 1, &header);
    assert_eq!(client.put("", &file(&config)).0, 200);
    assert_eq!(client.status()["namespaces"][0]["served"], true);
}
