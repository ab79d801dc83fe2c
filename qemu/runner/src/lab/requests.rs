//! Serves the Linux host's `appliance` command.
//!
//! A request is a file with one line, `VERB NUMBER ARGUMENT`. Its answer is a file of the same name
//! in another folder: `ok` or `error`, a space, and the text to show. The request then disappears.

use std::fs;

use anyhow::{Context, Result, bail};

use super::faults::DriveFault;
use super::{Lab, Rack};
use crate::plan::Bus;

const REQUESTS: &str = "requests";
const ANSWERS: &str = "answers";

pub(super) fn prepare(rack: &Rack) -> Result<()> {
    fs::create_dir(rack.exchange(REQUESTS))?;
    Ok(fs::create_dir(rack.exchange(ANSWERS))?)
}

impl Lab<'_> {
    pub(super) fn serve_requests(&mut self) -> Result<()> {
        for request in fs::read_dir(self.rack.exchange(REQUESTS))? {
            let request = request?;
            let text = fs::read(request.path())?;
            let Some(line) = text.strip_suffix(b"\n") else {
                continue;
            };
            let answer = match self.serve(&String::from_utf8_lossy(line))? {
                Ok(text) => format!("ok {text}"),
                Err(refusal) => format!("error {refusal:#}"),
            };
            let answers = self.rack.exchange(ANSWERS);
            fs::write(answers.join(request.file_name()), answer)?;
            fs::remove_file(request.path())?;
        }
        Ok(())
    }

    /// The outer error ends the lab, and the inner one goes to the script.
    fn serve(&mut self, line: &str) -> Result<Result<String>> {
        let unknown = || format!("the Linux host made an unknown request, {line:?}");
        let mut words = line.splitn(3, ' ');
        let verb = words.next().unwrap_or_default();
        let number = words.next().and_then(|number| number.parse::<usize>().ok());
        let appliance = number.and_then(|number| self.appliances.get_mut(number));
        let appliance = appliance.with_context(unknown)?;
        let serial = words.next().unwrap_or_default();

        let mut outcome = Ok(());
        match verb {
            "cut" => appliance.cut_power(),
            "start" => appliance.power_on(&self.rack)?,
            "unplug" => outcome = appliance.set_unplugged(true),
            "plug" => outcome = appliance.set_unplugged(false),
            "slow" => outcome = appliance.set_drive_fault(serial, Some(DriveFault::Slow)),
            "stall" => outcome = appliance.set_drive_fault(serial, Some(DriveFault::Stalled)),
            "fail" => outcome = appliance.set_drive_fault(serial, Some(DriveFault::Failing)),
            "heal" => outcome = appliance.set_drive_fault(serial, None),
            "detach" => outcome = appliance.detach(serial),
            "attach" | "attach-virtio" | "grow" => {
                let (bytes, serial) = serial.split_once(' ').with_context(unknown)?;
                let bytes = bytes.parse().with_context(unknown)?;
                outcome = match verb {
                    "grow" => appliance.grow(&self.rack, serial, bytes),
                    "attach" => appliance.attach(&self.rack, serial, (bytes, Bus::Nvme)),
                    _ => appliance.attach(&self.rack, serial, (bytes, Bus::Virtio)),
                };
            }
            "break" => outcome = appliance.ask_adapter(&self.rack, "fail").map(drop),
            "hang" => outcome = appliance.ask_adapter(&self.rack, "hang").map(drop),
            "objects" => return Ok(appliance.ask_adapter(&self.rack, "objects")),
            "cut-host" => {
                let host = self.host.take().with_context(unknown)?;
                self.host = Some(host.cut_power_and_restart(&self.rack, self.plan)?);
            }
            _ => bail!(unknown()),
        }
        Ok(outcome.map(|()| String::new()))
    }
}
