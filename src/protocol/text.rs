//! Small pieces of text for people.

use std::fmt;

use crate::protocol::wire::Rank;

/// Ranks in rising order, shown as "rank 3" or "ranks 0, 2-5".
pub struct Ranks<'a>(pub &'a [Rank]);

impl fmt::Display for Ranks<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(if self.0.len() == 1 { "rank" } else { "ranks" })?;
        for (index, run) in self
            .0
            .chunk_by(|a, b| a.checked_add(1) == Some(*b))
            .enumerate()
        {
            out.write_str(if index == 0 { " " } else { ", " })?;
            match run {
                [first, _, .., last] => write!(out, "{first}-{last}")?,
                [first, last] => write!(out, "{first}, {last}")?,
                _ => write!(out, "{}", run[0])?,
            }
        }
        Ok(())
    }
}

/// Someone else's text, with whatever a terminal would act on written as an escape.
pub fn printable(text: &str) -> String {
    let escape = |c: char| match c {
        '"' | '\'' | '\\' => c.to_string(),
        _ => c.escape_debug().to_string(),
    };
    text.chars().map(escape).collect()
}

/// A line of JSON with the same meaning, in ASCII, since JSON leaves some control characters bare.
pub fn printable_json(json: &str) -> String {
    let escape = |unit: u16| match u8::try_from(unit) {
        Ok(byte @ b' '..=b'~') => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    json.encode_utf16().map(escape).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_are_shown_in_runs() {
        assert_eq!(Ranks(&[3]).to_string(), "rank 3");
        assert_eq!(Ranks(&[0, 1, 3, 4, 5, 9]).to_string(), "ranks 0, 1, 3-5, 9");
    }

    #[test]
    fn control_characters_are_escaped() {
        assert_eq!(
            printable("é \"a\"\x1b[2J\n\u{202e}"),
            r#"é "a"\u{1b}[2J\n\u{202e}"#
        );
    }
}
