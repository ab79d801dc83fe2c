//! Where the token comes from. No flag takes it, since other users can read a command line.

use std::env;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use kernel::config::{self, Config, Scheme, Token};
use runner::read_file;

const VARIABLE: &str = "POLLUX_TOKEN";

/// What a file says of how to reach its appliance.
#[derive(Default)]
pub(super) struct Access {
    pub token: Option<Token>,
    pub port: Option<u16>,
    pub scheme: Option<Scheme>,
}

impl Access {
    /// Only the appliance can check a file that keeps its secrets. So a mistake is an error here
    /// only if it hides the token.
    pub fn in_config(file: &[u8]) -> Result<Self> {
        let Ok(table) = config::decode(file)?.parse::<toml::Table>() else {
            // Ours says more than the TOML parser's, and repeats no secret.
            return Config::parse(file)
                .map(|_| Self::default())
                .map_err(Into::into);
        };
        let setting = |key| table.get("management")?.get(key);
        let port = setting("service").and_then(|value| match value.as_str() {
            Some(text) => text.trim().parse().ok(),
            None => value.as_integer()?.try_into().ok(),
        });
        let token = setting("token").and_then(|value| Token::parse(value.as_str()?.trim()));
        let is_plain = setting("tls").is_some_and(|value| match value.as_str() {
            Some(text) => text.trim().eq_ignore_ascii_case("false"),
            None => value.as_bool() == Some(false),
        });
        let scheme = Some(Scheme::with_tls(!is_plain));
        Ok(Self {
            token,
            port,
            scheme,
        })
    }

    pub fn token(&self) -> Result<&Token> {
        self.token.as_ref().context(
            "no token: set POLLUX_TOKEN, or give --token-file the appliance's configuration",
        )
    }

    /// The flag's token, or else the environment's, or else that of the file that is applied.
    pub fn choose(token_file: Option<&Path>, own: Self) -> Result<Self> {
        if let Some(path) = token_file {
            let named = read_file(path, |bytes| Self::in_token_file(&bytes))?;
            return Ok(Self {
                port: named.port.or(own.port),
                scheme: named.scheme.or(own.scheme),
                ..named
            });
        }
        let Some(text) = env::var_os(VARIABLE).filter(|text| !text.is_empty()) else {
            return Ok(own);
        };
        let token = text.to_str().and_then(|text| Token::parse(text.trim()));
        let token = token.with_context(|| {
            format!("${VARIABLE} is not a token: set it to management.token alone")
        })?;
        Ok(Self {
            token: Some(token),
            ..own
        })
    }

    fn in_token_file(file: &[u8]) -> Result<Self> {
        let config = Self::in_config(file).ok().filter(|it| it.token.is_some());
        let alone = Token::parse(config::decode(file)?.trim());
        config
            .or(alone.map(|token| Self { token: Some(token), ..Self::default() }))
            .ok_or_else(|| anyhow!("there is no token in it: name a file with the token alone, or a configuration that has it"))
    }
}
