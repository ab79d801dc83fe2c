//! Cases about what Identify and the discovery log say, a field at a time.

use anyhow::Result;
use initiator::Request;
use nvmf::wire::Status;
use nvmf::wire::codes::{identify, log};

use super::survey::{Place, Survey, execute, status};
use super::{ABSENT_NAMESPACE, LARGE_BLOCK_NAMESPACE};
use crate::bench::{DRIVE_NAMESPACE, RAM_NAMESPACE};

/// Its name in the specification, its offset and its size.
type Field = (&'static str, usize, usize);

const CONTROLLER: &[Field] = &[
    ("SN", 4, 20),
    ("MN", 24, 40),
    ("CMIC", 76, 1),
    ("MDTS", 77, 1),
    ("VER", 80, 4),
    ("OAES", 92, 4),
    ("CTRATT", 96, 4),
    ("CNTRLTYPE", 111, 1),
    ("OACS", 256, 2),
    ("ACL", 258, 1),
    ("AERL", 259, 1),
    ("FRMW", 260, 1),
    ("LPA", 261, 1),
    ("ELPE", 262, 1),
    ("KAS", 320, 2),
    ("SQES", 512, 1),
    ("CQES", 513, 1),
    ("MAXCMD", 514, 2),
    ("NN", 516, 4),
    ("ONCS", 520, 2),
    ("FUSES", 522, 2),
    ("VWC", 525, 1),
    ("AWUN", 526, 2),
    ("AWUPF", 528, 2),
    ("NWPC", 531, 1),
    ("SGLS", 536, 4),
    ("SUBNQN", 768, 256),
    ("IOCCSZ", 1792, 4),
    ("IORCSZ", 1796, 4),
    ("ICDOFF", 1800, 2),
    ("FCATT", 1802, 1),
    ("MSDBD", 1803, 1),
];
const NAMESPACE: &[Field] = &[
    ("NSZE", 0, 8),
    ("NCAP", 8, 8),
    ("NUSE", 16, 8),
    ("NSFEAT", 24, 1),
    ("NLBAF", 25, 1),
    ("FLBAS", 26, 1),
    ("DPC", 28, 1),
    ("NMIC", 30, 1),
    ("RESCAP", 31, 1),
    ("DLFEAT", 33, 1),
    ("ANAGRPID", 92, 4),
    ("NSATTR", 99, 1),
    ("LBAF0", 128, 4),
];
const DISCOVERY_ENTRY: &[Field] = &[
    ("TRTYPE", 0, 1),
    ("ADRFAM", 1, 1),
    ("SUBTYPE", 2, 1),
    ("TREQ", 3, 1),
    ("CNTLID", 6, 2),
    ("ASQSZ", 8, 2),
    ("EFLAGS", 10, 2),
    ("TRSVCID", 32, 32),
    ("SUBNQN", 256, 256),
    ("TRADDR", 512, 256),
    ("TSAS", 768, 4),
];

pub(super) fn ask(survey: &mut Survey) -> Result<()> {
    survey.start_afresh();
    for place in [Place::Admin, Place::Discovery] {
        let request = Request::identify(identify::CONTROLLER, 0);
        fields(survey, place, "controller", &request, CONTROLLER)?;
    }
    for (name, id) in [
        ("ram", RAM_NAMESPACE),
        ("drive", DRIVE_NAMESPACE),
        ("ram-4k", LARGE_BLOCK_NAMESPACE),
        ("absent", ABSENT_NAMESPACE),
    ] {
        let request = Request::identify(identify::NAMESPACE, id);
        fields(survey, Place::Admin, name, &request, NAMESPACE)?;
    }
    for after in 0..=LARGE_BLOCK_NAMESPACE {
        let request = Request::identify(identify::ACTIVE_NAMESPACES, after);
        let list = [("first", 0, 8), ("next", 8, 8)];
        fields(
            survey,
            Place::Admin,
            &format!("list-{after}"),
            &request,
            &list,
        )?;
    }
    let page = |index: u64| Request::log(log::DISCOVERY, index * 1024, 1024);
    fields(
        survey,
        Place::Discovery,
        "header",
        &page(0),
        &[("NUMREC", 8, 8), ("RECFMT", 16, 2)],
    )?;
    for index in 1..=2 {
        fields(
            survey,
            Place::Discovery,
            &format!("entry-{index}"),
            &page(index),
            DISCOVERY_ENTRY,
        )?;
    }
    Ok(())
}

fn fields(
    survey: &mut Survey,
    place: Place,
    name: &str,
    request: &Request,
    fields: &[Field],
) -> Result<()> {
    for &(field, at, size) in fields {
        survey.at(place, format!("field/{name}/{field}"), |host, queue| {
            let reply = execute(host, queue, request.clone())?;
            Ok(match reply.status() {
                Status::SUCCESS => value(&reply.data[at..][..size]),
                _ => status(&reply),
            })
        })?;
    }
    Ok(())
}

/// A number if it is short enough, else text without its padding.
fn value(bytes: &[u8]) -> String {
    if bytes.len() > size_of::<u64>() {
        let text = String::from_utf8_lossy(bytes);
        return format!("{:?}", text.trim_end_matches([' ', '\0']));
    }
    let number = (bytes.iter().rev()).fold(0, |number, &byte| number << 8 | u64::from(byte));
    format!("={number:#x}")
}
