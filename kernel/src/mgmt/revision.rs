//! The running configuration as clients see it, and its ETag.

use alloc::format;
use alloc::string::String;
use alloc::sync::Arc;

use sha2::{Digest, Sha256};

use crate::config::Config;

/// The ETag counts the changes since the boot, and names the boot. A hash of the configuration
/// would let its reader test guesses at the secrets.
pub(super) struct Revision {
    config: Arc<Config>,
    boot: u64,
    number: u64,
}

impl Revision {
    pub fn new(config: Arc<Config>, boot_id: u128) -> Self {
        // The boot's id also seeds TCP's sequence numbers, so it is not shown as it is.
        let digest = Sha256::digest(boot_id.to_le_bytes());
        Self {
            config,
            boot: u64::from_le_bytes(core::array::from_fn(|index| digest[index])),
            number: 0,
        }
    }

    /// Catches up with the `running` configuration.
    pub fn follow(&mut self, running: &Config) -> &Self {
        if *self.config != *running {
            self.config = Arc::new(running.clone());
            self.number += 1;
        }
        self
    }

    /// A copy that no change disturbs while a reply walks it.
    pub fn config(&self) -> Arc<Config> {
        self.config.clone()
    }

    /// What tells this boot from every other.
    pub fn boot(&self) -> String {
        format!("{:016x}", self.boot)
    }

    /// With its quotes, as the header has it.
    pub fn etag(&self) -> String {
        format!("\"{}-{}\"", self.boot(), self.number)
    }

    /// Whether an `If-Match` header's list allows this revision. A shell may have eaten the quotes.
    pub fn matches(&self, list: &[u8]) -> bool {
        let etag = self.etag();
        let spellings = ["*", &etag, etag.trim_matches('"')].map(str::as_bytes);
        let mut tags = list.split(|&byte| byte == b',');
        tags.any(|tag| spellings.contains(&tag.trim_ascii()))
    }
}
