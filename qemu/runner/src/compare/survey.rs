//! Puts cases to one target, and words its answers so that they can be compared.

use std::fmt::Display;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use erdma_model::{Function, Rule};
use initiator::{ControllerOptions, Error, Reply, Request};
use nvmf::wire::codes::identify;
use nvmf::wire::{DISCOVERY_NQN, Status};

use crate::bench::{ADDRESS, NQN, Session};
use crate::lab::Card;

pub(super) type Host = initiator::Host<Function, Card>;
pub(super) type Controller = initiator::Controller<Function, Card>;
pub(super) type Queue = initiator::Queue<Function, Card>;
/// An answer in words. An error is an answer too, unless it is the host's own.
pub(super) type Answer = initiator::Result<String>;

/// A command that has had no response for this long gets none.
const PATIENCE: Duration = Duration::from_secs(5);
const RESPONSE: &str = "a case's response";

/// Which of a running controller's queues a command goes to.
#[derive(Clone, Copy)]
pub(super) enum Place {
    Admin,
    Io,
    Discovery,
}

impl Place {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Admin => "admin",
            Self::Io => "io",
            Self::Discovery => "discovery",
        }
    }

    pub(super) fn options(self) -> ControllerOptions {
        let is_discovery = matches!(self, Self::Discovery);
        let mut options =
            ControllerOptions::new(ADDRESS, if is_discovery { DISCOVERY_NQN } else { NQN });
        options.io_queues = matches!(self, Self::Io).into();
        options
    }
}

pub(super) struct Survey<'a, 'lab, 'plan> {
    session: &'a mut Session<'lab, 'plan>,
    /// For each place, the controller that its cases share.
    shared: [Option<Controller>; 3],
    pub(super) answers: Vec<(String, String)>,
}

impl<'a, 'lab, 'plan> Survey<'a, 'lab, 'plan> {
    pub(super) fn new(session: &'a mut Session<'lab, 'plan>) -> Self {
        // Some cases are meant to break the adapter's rules, and `record` judges each.
        session.fabric.configure(|settings| settings.quiet = true);
        Self {
            session,
            shared: Default::default(),
            answers: Vec::new(),
        }
    }

    /// A case that makes its own connections.
    pub(super) fn alone(
        &mut self,
        case: impl Display,
        ask: impl FnOnce(&Host) -> Answer,
    ) -> Result<()> {
        let answer = ask(&self.session.host);
        self.record(case.to_string(), answer)
    }

    /// A case on the controller of `place`, which is replaced if the case breaks it.
    pub(super) fn at(
        &mut self,
        place: Place,
        case: impl Display,
        ask: impl FnOnce(&Host, &mut Queue) -> Answer,
    ) -> Result<()> {
        let (host, shared) = (&self.session.host, &mut self.shared[place as usize]);
        let case = format!("{}/{case}", place.name());
        let mut controller = match shared.take() {
            Some(controller) => controller,
            None => connect(host, place.options()).with_context(|| format!("before {case}"))?,
        };
        let answer = ask(
            host,
            controller.io.first_mut().unwrap_or(&mut controller.admin),
        );
        *shared = answer.is_ok().then_some(controller);
        self.record(case, answer)
    }

    /// A case of one command.
    pub(super) fn send(
        &mut self,
        place: Place,
        case: impl Display,
        request: Request,
    ) -> Result<()> {
        self.at(place, case, |host, queue| ask(host, queue, request))
    }

    /// Gives later cases new controllers, with their settings and timers as at the start.
    pub(super) fn start_afresh(&mut self) {
        self.shared = Default::default();
    }

    fn record(&mut self, case: String, answer: Answer) -> Result<()> {
        let mut words = match answer {
            Ok(words) => words,
            Err(Error::Rejected(data)) => match data.get(2) {
                Some(status) => format!("rejected {status}"),
                None => "rejected".into(),
            },
            Err(Error::Disconnected(_)) => "closed".into(),
            Err(Error::Timeout(RESPONSE)) => "silent".into(),
            Err(Error::Protocol(rule)) => rule.into(),
            Err(error) => return Err(error).context(case),
        };
        for violation in self.session.fabric.take_violations() {
            match violation.rule {
                // A target cannot know that a host's key is bad, nor refuse what it sends.
                Rule::RemoteAccess | Rule::ReceiveTooShort => words += " by the adapter",
                _ => bail!("{case}: {violation}"),
            }
        }
        self.session.lab.attend().with_context(|| case.clone())?;
        self.answers.push((case, words));
        Ok(())
    }
}

/// Connects as Linux does: Identify comes before the I/O queues, and settles their capsules.
pub(super) fn connect(host: &Host, options: ControllerOptions) -> initiator::Result<Controller> {
    let mut controller = Controller::connect_admin(host, options)?;
    controller.enable()?;
    (controller.admin).run(Request::identify(identify::CONTROLLER, 0))?;
    controller.connect_io_queues()?;
    Ok(controller)
}

/// The next reply on `queue`.
pub(super) fn reply(host: &Host, queue: &mut Queue) -> initiator::Result<Reply> {
    let start = Instant::now();
    host.wait(RESPONSE, || match queue.poll()? {
        None if start.elapsed() > PATIENCE => Err(Error::Timeout(RESPONSE)),
        reply => Ok(reply),
    })
}

pub(super) fn execute(
    host: &Host,
    queue: &mut Queue,
    request: Request,
) -> initiator::Result<Reply> {
    queue.submit(request)?;
    reply(host, queue)
}

/// Sends a command, and words its status.
pub(super) fn ask(host: &Host, queue: &mut Queue, request: Request) -> Answer {
    Ok(status(&execute(host, queue, request)?))
}

/// Sends a command, and words its result if it succeeds.
pub(super) fn ask_result(host: &Host, queue: &mut Queue, request: Request) -> Answer {
    let reply = execute(host, queue, request)?;
    Ok(match reply.status() {
        Status::SUCCESS => format!("={:#x}", reply.result()),
        _ => status(&reply),
    })
}

/// The status, and whatever is odd about the data that came with it.
pub(super) fn status(reply: &Reply) -> String {
    let status = reply.status();
    let is_untouched = |bytes: &[u8]| bytes.iter().all(|&byte| byte == Reply::UNTOUCHED);
    if status == Status::SUCCESS {
        let is_short = reply
            .data
            .last_chunk::<4>()
            .is_some_and(|end| is_untouched(end));
        return if is_short { "ok short" } else { "ok" }.into();
    }
    let mut words = format!("{:#05x}", status.code());
    if status.code() == Status::CONNECT_PARAMETER.code() {
        words += &format!(" at {:#x}", reply.result());
    }
    if !status.do_not_retry() {
        words += " retry";
    }
    if !is_untouched(&reply.data) {
        words += " with data";
    }
    words
}
