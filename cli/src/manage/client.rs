//! Requests to an appliance, and what their failures mean.

use std::io::Read;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, bail, ensure};
use kernel::config::{Scheme, Token};
use serde_json::Value;
use ureq::http::{Response, Uri};
use ureq::{Agent, Body, SendBody};

use super::report::text;
use super::tls::{self, Verifier};
use super::token::Access;

const DEFAULT_PORT: u16 = 8080;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const STATUS_TIMEOUT: Duration = Duration::from_secs(20);
/// The appliance answers within a minute of having the file.
const APPLY_TIMEOUT: Duration = Duration::from_secs(90);
const UPGRADE_TIMEOUT: Duration = Duration::from_secs(900);
/// How long to wait for another operator's change to end.
const BUSY_PATIENCE: Duration = Duration::from_secs(10);
const MAX_REPLY: u64 = 64 << 20;

/// How a file is to be applied.
#[derive(Clone, Copy)]
pub(super) struct Terms<'a> {
    pub dry_run: bool,
    pub force: bool,
    pub no_save: bool,
    pub if_match: Option<&'a str>,
}

/// No whole reply came, so the same request may yet succeed.
#[derive(Debug)]
pub(super) struct Unanswered(String);

impl std::fmt::Display for Unanswered {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

pub(super) struct Client {
    /// A host and a port.
    address: String,
    token: Token,
    /// `None` for plain HTTP.
    verifier: Option<Verifier>,
}

impl Client {
    /// It speaks plain HTTP only if the URL or the configuration says so.
    pub fn new(to: &str, access: Access) -> Result<Self> {
        let (scheme, address) = address(to, access.port.unwrap_or(DEFAULT_PORT))?;
        let mut client = Self {
            address,
            token: access.token()?.clone(),
            verifier: None,
        };
        // A file with `tls = false` may be the one that is to turn TLS off.
        if scheme.or(access.scheme) != Some(Scheme::Http) || client.meets_tls()? {
            ensure!(
                scheme != Some(Scheme::Http),
                "{} speaks HTTPS, so the token was not sent: leave http:// out of --to",
                client.address
            );
            client.verifier = Some(Verifier::new(&client.token, &client.address)?);
        }
        Ok(client)
    }

    /// Asks without the token, which must not cross in the clear to a port that has TLS.
    fn meets_tls(&self) -> Result<bool> {
        let request = self
            .agent(STATUS_TIMEOUT)
            .get(format!("http://{}/", self.address));
        let mut reply = (request.call()).map_err(|error| self.explain(error, "try again"))?;
        let body = serde_json::from_str::<Value>(&self.body(&mut reply, "try again")?);
        Ok(body.is_ok_and(|it| it["error"] == "needs_tls"))
    }

    /// Gives the JSON of one of the API's routes, as it came and parsed.
    pub fn get(&self, route: &str) -> Result<(String, Value)> {
        let (json, value) = self.read(self.request(route), "try again")?;
        ensure!(value.get("error").is_none(), complaint(&value));
        Ok((json, value))
    }

    /// The running configuration, and its ETag without quotes.
    pub fn config(&self) -> Result<(String, String)> {
        let mut reply = self.request("config");
        if let Ok(reply) = &mut reply
            && let Some(etag) = reply.headers().get("ETag")
            && reply.status() == 200
            && reply.body().mime_type() == Some("application/toml")
        {
            let etag = String::from_utf8_lossy(etag.as_bytes());
            let etag = etag.trim_matches('"').escape_debug().to_string();
            return Ok((self.body(reply, "try again")?, etag));
        }
        bail!(complaint(&self.read(reply, "try again")?.1))
    }

    /// Asks for `reboot` or `rollback`, and gives the reply.
    pub fn restart(&self, route: &str) -> Result<Value> {
        let request = self.agent(APPLY_TIMEOUT).post(self.url(route));
        self.expect_restart(
            request
                .header("Authorization", self.credentials())
                .send(&[][..]),
        )
    }

    /// Sends a firmware of this length and SHA-256, and gives the reply.
    pub fn upgrade(&self, mut firmware: impl Read, length: usize, sha256: &str) -> Result<Value> {
        let request = self.agent(UPGRADE_TIMEOUT).put(self.url("firmware"));
        let request = request
            .query("sha256", sha256)
            .header("Content-Length", length);
        let request = request
            .header("Expect", "100-continue")
            .header("Authorization", self.credentials());
        self.expect_restart(request.send(SendBody::from_reader(&mut firmware)))
    }

    fn expect_restart(&self, reply: Result<Response<Body>, ureq::Error>) -> Result<Value> {
        let (_, reply) = self.read(reply, "see with `pollux status` whether it has restarted")?;
        ensure!(reply["restarting"] == true, complaint(&reply));
        Ok(reply)
    }

    /// Gives the groups that remain, as [`get`](Self::get) would.
    pub fn delete_volume(&self, volume: &str) -> Result<(String, Value)> {
        let request = self.agent(APPLY_TIMEOUT).delete(self.url("volumes"));
        let request = request
            .query("volume", volume)
            .header("Authorization", self.credentials());
        let (json, reply) = self.read(
            request.call(),
            "see with `pollux volume` whether it is gone",
        )?;
        ensure!(reply.get("error").is_none(), complaint(&reply));
        Ok((json, reply))
    }

    fn request(&self, route: &str) -> Result<Response<Body>, ureq::Error> {
        let request = self.agent(STATUS_TIMEOUT).get(self.url(route));
        request.header("Authorization", self.credentials()).call()
    }

    fn url(&self, route: &str) -> String {
        match &self.verifier {
            Some(verifier) => format!("{}/api/v1/{route}", verifier.origin()),
            None => format!("http://{}/api/v1/{route}", self.address),
        }
    }

    /// The token goes to the address that the user gave, and to no proxy or redirection.
    fn agent(&self, timeout: Duration) -> Agent {
        let config = Agent::config_builder().proxy(None).max_redirects(0);
        let config = config.http_status_as_error(false);
        let config = config
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_global(Some(timeout));
        match &self.verifier {
            Some(verifier) => verifier.agent(config),
            None => config.build().into(),
        }
    }

    fn body(&self, reply: &mut Response<Body>, if_cut_off: &str) -> Result<String> {
        let body = reply.body_mut().with_config().limit(MAX_REPLY);
        (body.read_to_string()).map_err(|error| self.explain(error, if_cut_off))
    }

    /// Gives a refusal of the file as a reply too.
    pub fn apply(&self, file: &[u8], terms: Terms<'_>) -> Result<Value> {
        let options = [
            ("dry_run", terms.dry_run),
            ("force", terms.force),
            ("no_save", terms.no_save),
        ];
        let chosen = options.into_iter().filter(|&(_, is_on)| is_on);
        let query = Vec::from_iter(chosen.map(|(name, _)| format!("{name}=true"))).join("&");
        let url = self.url(&format!("config?{query}"));
        let if_cut_off = match terms.dry_run {
            true => "try again",
            false => "see with --dry-run whether the change was made",
        };
        let start = Instant::now();
        loop {
            let request = self
                .agent(APPLY_TIMEOUT)
                .put(&url)
                .content_type("application/toml");
            let mut request = request.header("Expect", "100-continue");
            if let Some(etag) = terms.if_match {
                request = request.header("If-Match", etag);
            }
            let reply = request
                .header("Authorization", self.credentials())
                .send(file);
            let (_, reply) = self.read(reply, if_cut_off)?;
            if reply["error"] != "busy" || start.elapsed() > BUSY_PATIENCE {
                return Ok(reply);
            }
            std::thread::sleep(Duration::from_millis(500));
        }
    }

    fn credentials(&self) -> String {
        format!("Bearer {}", self.token.reveal())
    }

    fn read(
        &self,
        reply: Result<Response<Body>, ureq::Error>,
        if_cut_off: &str,
    ) -> Result<(String, Value)> {
        let address = &self.address;
        let mut reply = reply.map_err(|error| self.explain(error, if_cut_off))?;
        let json = self.body(&mut reply, if_cut_off)?;
        let is_ours = |it: &Value| {
            ["cure", "applied", "log", "restarting", "groups"]
                .iter()
                .any(|key| it.get(key).is_some())
        };
        let value = serde_json::from_str(&json).ok().filter(is_ours).with_context(|| {
            format!("what answers at {address} is not Pollux ({}): check the address and management.service", reply.status())
        })?;
        ensure!(
            value["error"] != "unauthorized",
            "{address} refuses the token: put the one that it has now in POLLUX_TOKEN or --token-file"
        );
        Ok((json, value))
    }

    fn explain(&self, error: ureq::Error, if_cut_off: &str) -> Error {
        use std::io::ErrorKind::{ConnectionRefused, HostUnreachable, NetworkUnreachable};
        let address = &self.address;
        if let Some(complaint) = tls::complaint(&error, address) {
            return Error::msg(complaint);
        }
        let never_connected = match &error {
            ureq::Error::Io(error) => {
                matches!(
                    error.kind(),
                    ConnectionRefused | HostUnreachable | NetworkUnreachable
                ) || error.to_string().contains("lookup")
            }
            ureq::Error::Timeout(during) => {
                matches!(during, ureq::Timeout::Connect | ureq::Timeout::Resolve)
            }
            error => matches!(
                error,
                ureq::Error::HostNotFound | ureq::Error::ConnectionFailed
            ),
        };
        if never_connected {
            return Error::msg(Unanswered(format!(
                "cannot reach {address} ({error}): check the address, and that the appliance has [management] with this port"
            )));
        }
        Error::msg(Unanswered(format!(
            "no whole reply from {address} ({error}): check that it is the management port, and {if_cut_off}"
        )))
    }
}

/// A refusal's cause and cure.
pub(super) fn complaint(reply: &Value) -> String {
    format!("{}; {}", text(&reply["cause"]), text(&reply["cure"]))
}

/// The text is not repeated, since the page's URL may have the token in it.
fn address(to: &str, default_port: u16) -> Result<(Option<Scheme>, String)> {
    let (scheme, rest) = match to.trim().split_once("://") {
        None => (None, to.trim()),
        Some(("https", rest)) => (Some(Scheme::Https), rest),
        Some(("http", rest)) => (Some(Scheme::Http), rest),
        Some(_) => bail!("give --to an address, or a URL that starts with https:// or http://"),
    };
    let wrong = "--to is not an address: write it as 192.0.2.10 or 192.0.2.10:8080";
    let authority = rest.split(['/', '#', '?']).next().unwrap_or_default();
    let uri: Uri = format!("http://{authority}/").parse().ok().context(wrong)?;
    let host = uri.host().filter(|host| !host.is_empty()).context(wrong)?;
    let port = match authority.strip_prefix(host).context(wrong)? {
        "" => Some(default_port),
        _ => uri.port_u16(),
    };
    Ok((scheme, format!("{host}:{}", port.context(wrong)?)))
}

#[test]
fn addresses_come_in_many_forms() {
    for (to, expected) in [
        ("192.0.2.10", Some("192.0.2.10:81")),
        (" shelf:9000 ", Some("shelf:9000")),
        ("http://127.0.0.1:9000/#token=a", Some("127.0.0.1:9000")),
        ("[::1]:9000", Some("[::1]:9000")),
        ("https://shelf", Some("shelf:81")),
        ("ftp://shelf", None),
        ("shelf:99999", None),
        ("me@shelf", None),
        ("a b", None),
        ("", None),
    ] {
        let found = address(to, 81).ok().map(|(_, address)| address);
        assert_eq!(found.as_deref(), expected, "{to}");
    }
}
