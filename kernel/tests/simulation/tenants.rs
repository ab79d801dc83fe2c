//! A run of its own kind: LVM2 volumes are made, grown and deleted while a host writes to them, and
//! the power fails in the middle of those changes, and again in the boots that follow.

use std::collections::BTreeMap;

use fastrand::Rng;
use serde_json::Value;

use crate::harness::{Controller, Lab, Namespace, SUBSYSTEM, Setup, SimulatedDrive, TcpClient};
use crate::scene::{Checked, Promise};
use crate::tally::{Count, Tally};

const SERIALS: [&str; 3] = ["A", "B", "C"];
const TOKEN: &str = "s3cret-token-of-tests";
const EXTENT: u64 = 4 << 20;
const EXTENTS_PER_DRIVE: u64 = 5;
const BLOCK: usize = 4096;
/// The host uses the first block of each MiB.
const STRIDE: u64 = 256;
const MOST_WRITES: usize = 4;

/// Each volume's extents, by the number in its name, which is also its namespace's id.
type Sizes = BTreeMap<u32, u64>;

#[derive(Clone, Default)]
struct Group {
    drives: usize,
    sizes: Sizes,
}

impl Group {
    fn file(&self) -> String {
        let namespaces = self.sizes.iter().map(|(id, extents)| {
            let size = extents * EXTENT;
            format!("{{ id = {id}, volume = 'vg0/v{id}', size = {size} }},")
        });
        format!(
            "management = {{ token = '{TOKEN}', tls = false }}\n\
             volume_group = [{{ name = 'vg0', drives = {:?} }}]\n\
             [[subsystem]]\nnqn = '{SUBSYSTEM}'\nallow_any_host = true\nnamespace = [{}]\n",
            &SERIALS[..self.drives],
            String::from_iter(namespaces),
        )
    }

    /// The request that applies it.
    fn put(&self) -> String {
        let file = format!("network.address = '192.0.2.10/24'\n{}", self.file());
        request("PUT /api/v1/config?force=1", &file)
    }

    fn free_extents(&self) -> u64 {
        self.drives as u64 * EXTENTS_PER_DRIVE - self.sizes.values().sum::<u64>()
    }

    /// The volume and the number of each block that the host uses.
    fn places(&self) -> Vec<(u32, u64)> {
        let places = self.sizes.iter().flat_map(|(&id, extents)| {
            let blocks = 0..extents * EXTENT / BLOCK as u64;
            blocks.step_by(STRIDE as usize).map(move |it| (id, it))
        });
        places.collect()
    }
}

fn request(line: &str, body: &str) -> String {
    let length = body.len();
    format!(
        "{line} HTTP/1.1\r\nHost: pollux\r\nAuthorization: Bearer {TOKEN}\r\n\
         Content-Length: {length}\r\n\r\n{body}"
    )
}

fn namespace(id: u32) -> Namespace {
    Namespace::new(id, BLOCK, 0)
}

/// What the write with this number puts in a block. Number 0 stands for new space.
fn content(write: u64) -> Vec<u8> {
    write.to_le_bytes().repeat(BLOCK / 8)
}

struct Tenants {
    rng: Rng,
    tally: Tally,
    /// What the last acknowledged change has left.
    group: Group,
    /// The writes that each block may hold, where that is not only number 0.
    reference: BTreeMap<(u32, u64), Vec<u64>>,
    writes: u64,
    clients: u8,
}

pub fn run(seed: u64) -> Checked<Tally> {
    let mut rng = Rng::with_seed(seed);
    let drives = SERIALS.map(|serial| {
        let mut drive = SimulatedDrive::full();
        let geometry = &mut drive.geometry;
        geometry.blocks = (EXTENTS_PER_DRIVE + 1) * EXTENT / BLOCK as u64;
        geometry.force_unit_access = rng.bool();
        geometry.max_zero_blocks *= u32::from(rng.bool());
        drive.serial = serial;
        drive
    });
    let group = Group {
        drives: 1,
        sizes: [(1, 1)].into(),
    };
    let setup = Setup {
        drives: drives.into(),
        cores: rng.usize(1..=3),
        has_console: false,
        ..Setup::new(&group.file())
    };
    let mut tenants = Tenants {
        rng,
        tally: Tally::default(),
        group,
        reference: BTreeMap::new(),
        writes: 0,
        clients: 0,
    };
    let mut lab = tenants.boot(setup);
    // What an earlier owner has left in the free extents, which start after the first MiB.
    for mebibyte in 1 + (EXTENT >> 20)..=EXTENTS_PER_DRIVE * (EXTENT >> 20) {
        lab.setup.drives[0].preload(1, mebibyte * STRIDE, &content(u64::MAX));
    }
    for id in 2..7 {
        lab = tenants.change(lab, id)?;
        tenants.check_blocks(&lab)?;
    }
    Ok(tenants.tally)
}

impl Tenants {
    /// Makes one change, which may bring the volume `id`.
    fn change(&mut self, mut lab: Lab, id: u32) -> Checked<Lab> {
        let (old, mut new) = (self.group.sizes.clone(), self.group.clone());
        new.drives += usize::from(new.drives < SERIALS.len() && self.rng.bool());
        let any = self.rng.choice(old.keys().copied()).unwrap();
        let is_deletion = old.len() > 1 && (new.free_extents() == 0 || self.rng.u8(..4) == 0);
        let asked = if is_deletion {
            new.sizes.remove(&any);
            self.ask(&lab, &new.put())?;
            self.group = new.clone();
            self.reference.retain(|(volume, _), _| *volume != any);
            request(&format!("DELETE /api/v1/volumes?volume=vg0/v{any}"), "")
        } else {
            for volume in [id, any] {
                let more = self.rng.u64(..=new.free_extents().min(2));
                if more > 0 {
                    *new.sizes.entry(volume).or_default() += more;
                }
            }
            new.put()
        };
        let is_done = self.interrupt(&lab, &asked)?;
        self.tally[Count::CutInMetadata] += u64::from(!is_done);
        lab = self.cut_power(lab);

        let found = self.sizes(&lab)?;
        if found != new.sizes && (is_done || found != old) {
            let how = format!("the volumes are {found:?}, after a change from {old:?}");
            return Err(Promise::NoLostWrite.broken(format!("{how} to {:?}", new.sizes)));
        }
        if found != new.sizes || !is_deletion {
            self.ask(&lab, &asked)?;
        }
        self.group = new;
        Ok(lab)
    }

    /// Keeps the host writing from the start of a request until the power is to fail. Returns
    /// whether the request had succeeded by then.
    fn interrupt(&mut self, lab: &Lab, asked: &str) -> Checked<bool> {
        let (mut controller, places) = (lab.connect(), self.group.places());
        let client = self.client(lab);
        let stream = client.connect(8080).unwrap();
        stream.send(asked.as_bytes());
        let (mut answer, mut outstanding) = (Vec::new(), BTreeMap::new());
        for _ in 0..self.rng.u32(..400) {
            let place = places[self.rng.usize(..places.len())];
            if outstanding.len() < MOST_WRITES && outstanding.values().all(|(it, _)| *it != place) {
                self.writes += 1;
                let write = namespace(place.0).write(place.1, &content(self.writes));
                outstanding.insert(
                    controller.io[0].submit(write).unwrap(),
                    (place, self.writes),
                );
                self.reference
                    .entry(place)
                    .or_insert(vec![0])
                    .push(self.writes);
            }
            lab.turns(1);
            self.take_replies(&mut controller, &mut outstanding)?;
            answer.extend(stream.receive());
        }
        Ok(answer.starts_with(b"HTTP/1.1 200"))
    }

    fn take_replies(
        &mut self,
        controller: &mut Controller,
        outstanding: &mut BTreeMap<u16, ((u32, u64), u64)>,
    ) -> Checked {
        while let Some(reply) = controller.io[0].poll().unwrap() {
            let (place, write) = outstanding.remove(&reply.id()).unwrap();
            reply.ok().map_err(|it| Promise::NoDisturbance.broken(it))?;
            self.reference.insert(place, vec![write]);
            self.tally[Count::TenantWrite] += 1;
        }
        Ok(())
    }

    /// A boot may finish the change, so the power sometimes fails again during that.
    fn cut_power(&mut self, mut lab: Lab) -> Lab {
        loop {
            let setup = lab.setup.clone();
            drop(lab);
            for drive in setup.drives.iter().chain(&setup.store) {
                drive.cut_power(|| self.rng.bool());
            }
            if self.rng.u8(..3) != 0 {
                return self.boot(setup);
            }
            lab = self.start(setup);
            lab.turns(self.rng.usize(..100));
        }
    }

    fn start(&mut self, setup: Setup) -> Lab {
        let seed = self.rng.u64(..);
        Setup { seed, ..setup }.start()
    }

    fn boot(&mut self, setup: Setup) -> Lab {
        let (lab, status) = (self.start(setup), request("GET /api/v1/status", ""));
        lab.turns(10);
        lab.until(|| {
            !self
                .ask(&lab, &status)
                .unwrap()
                .contains("\"changing\":true")
        });
        lab
    }

    /// Each has an address of its own, since it knows nothing of the last one's ports.
    fn client<'a>(&mut self, lab: &'a Lab) -> TcpClient<'a> {
        self.clients = (self.clients + 1) % 200;
        TcpClient::new(lab, 50 + self.clients)
    }

    fn ask(&mut self, lab: &Lab, request: &str) -> Checked<String> {
        let client = self.client(lab);
        let stream = client.connect(8080).unwrap();
        stream.send(request.as_bytes());
        let answer = String::from_utf8(stream.receive_to_end()).unwrap();
        match answer.starts_with("HTTP/1.1 200") {
            true => Ok(answer),
            false => Err(Promise::NoDisturbance.broken(answer)),
        }
    }

    /// As the drives have them.
    fn sizes(&mut self, lab: &Lab) -> Checked<Sizes> {
        let answer = self.ask(lab, &request("GET /api/v1/volumes", ""))?;
        let json = &answer[answer.find('{').unwrap()..=answer.rfind('}').unwrap()];
        let listing: Value = serde_json::from_str(json).unwrap();
        let volumes = listing["groups"][0]["volumes"].as_array().unwrap().iter();
        let size = |volume: &Value| {
            let id = volume["name"].as_str()?.strip_prefix('v')?.parse().ok()?;
            Some((id, volume["bytes"].as_u64()? / EXTENT))
        };
        Ok(volumes.map(|it| size(it).unwrap()).collect())
    }

    fn check_blocks(&mut self, lab: &Lab) -> Checked {
        let mut controller = lab.connect();
        for (id, block) in self.group.places() {
            let reply = controller.io[0].run(namespace(id).read(block, 1));
            let data = reply.map_err(|it| Promise::NoDisturbance.broken(it))?.data;
            let allowed = self.reference.entry((id, block)).or_insert(vec![0]);
            let promise = match allowed[..] {
                [0] => Promise::NoForeignBytes,
                _ => Promise::NoLostWrite,
            };
            let Some(&write) = allowed.iter().find(|&&it| content(it) == data) else {
                let how = format!("block {block} of volume {id} starts with {:?}", &data[..8]);
                return Err(promise.broken(format!("{how}, and is none of the writes {allowed:?}")));
            };
            *allowed = vec![write];
        }
        Ok(())
    }
}
