//! Text for a shell, or for GRUB, which quotes alike.

/// Makes any text one word.
pub(crate) fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}
