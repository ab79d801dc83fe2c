//! The explained kinds of difference, read from the page that explains them.
//!
//! A kind is a table row of four cells: cases, Pollux's answers, nvmet's, and the reason. The
//! first three hold patterns in backquotes, in which `*` stands for any text.

use anyhow::{Result, bail, ensure};

/// The heading of each table of kinds.
const HEADING: [&str; 4] = ["Cases", "Pollux", "nvmet", "Why"];

#[derive(Clone, Copy)]
pub(super) struct Answers<'a> {
    pub(super) case: &'a str,
    pub(super) pollux: &'a str,
    pub(super) nvmet: &'a str,
}

struct Pattern<'a> {
    text: &'a str,
    is_used: bool,
}

struct Kind<'a> {
    line: usize,
    /// For the case, Pollux's answer and nvmet's.
    patterns: [Vec<Pattern<'a>>; 3],
}

pub(super) struct Kinds<'a>(Vec<Kind<'a>>);

impl<'a> Kinds<'a> {
    pub(super) fn parse(page: &'a str) -> Result<Self> {
        let (mut kinds, mut is_in_table) = (Vec::new(), false);
        for (line, text) in (1..).zip(page.lines()) {
            let row = text.trim().trim_matches('|');
            let cells = Vec::from_iter(row.split('|').map(str::trim));
            if cells == HEADING || row.is_empty() {
                is_in_table = cells == HEADING;
            } else if is_in_table && !row.chars().all(|each| "|-: ".contains(each)) {
                let [case, pollux, nvmet, why] = cells[..] else {
                    bail!("line {line} must have four cells");
                };
                let patterns = [case, pollux, nvmet].map(patterns);
                ensure!(
                    patterns.iter().all(|cell| !cell.is_empty()) && !why.is_empty(),
                    "line {line} must have patterns in backquotes in three cells, then a reason"
                );
                kinds.push(Kind { line, patterns });
            }
        }
        Ok(Self(kinds))
    }

    pub(super) fn count(&self) -> usize {
        self.0.len()
    }

    /// Whether a kind covers this difference. Only the first that does counts as used.
    pub(super) fn explain(&mut self, answers: Answers) -> bool {
        let texts = [answers.case, answers.pollux, answers.nvmet];
        self.0.iter_mut().any(|kind| {
            let found = (kind.patterns.iter_mut().zip(texts))
                .map(|(cell, text)| cell.iter_mut().find(|each| matches(each.text, text)));
            let Some(found) = found.collect::<Option<Vec<_>>>() else {
                return false;
            };
            found.into_iter().for_each(|each| each.is_used = true);
            true
        })
    }

    /// The patterns that have explained nothing.
    pub(super) fn unused(&self) -> Vec<String> {
        let of_kind = |kind: &Kind| {
            let unused = kind.patterns.iter().flatten().filter(|each| !each.is_used);
            Vec::from_iter(unused.map(|each| format!("line {}: {}", kind.line, each.text)))
        };
        self.0.iter().flat_map(of_kind).collect()
    }
}

fn patterns(cell: &str) -> Vec<Pattern<'_>> {
    let quoted = cell.split('`').skip(1).step_by(2);
    let is_used = false;
    quoted.map(|text| Pattern { text, is_used }).collect()
}

fn matches(pattern: &str, text: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else {
        return pattern == text;
    };
    text.strip_prefix(start).is_some_and(|text| {
        (0..=text.len()).any(|at| text.get(at..).is_some_and(|end| matches(rest, end)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const PAGE: &str = "\
| Answer | Meaning |
|---|---|
| `ok` | Success |

| Cases | Pollux | nvmet | Why |
|---|---|---|---|
| `log/*/size`, `abort` | `ok` | `0x002`, `0x00f` | A reason. |
";

    #[test]
    fn only_listed_answers_are_explained_and_each_pattern_must_occur() {
        let mut kinds = Kinds::parse(PAGE).unwrap();
        let mut explain = |case, pollux, nvmet| {
            kinds.explain(Answers {
                case,
                pollux,
                nvmet,
            })
        };
        assert!(explain("log/0x01/size", "ok", "0x002"));
        assert!(!explain("log/0x01/sizes", "ok", "0x002"));
        assert!(!explain("abort", "closed", "0x00f"));
        assert!(!explain("abort", "ok", "0x001"));
        assert_eq!(kinds.unused(), ["line 7: abort", "line 7: 0x00f"]);
    }

    #[test]
    fn a_kind_needs_its_patterns_and_a_reason() {
        for (from, to) in [("A reason.", ""), ("| `ok` | `0", "| ok | `0"), ("A ", "|")] {
            assert!(Kinds::parse(&PAGE.replace(from, to)).is_err(), "{from}");
        }
    }

    #[test]
    fn the_page_can_be_read() {
        let kinds = Kinds::parse(include_str!("../../../../docs/internals/differences.md"));
        assert!(kinds.unwrap().count() > 0);
    }
}
