//! A decoded frame: a list of fields that prints as a line of text or as a JSON object.

use std::fmt;

use serde::ser::{Serialize, SerializeMap, Serializer};

/// The value of a field.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(untagged)]
pub enum Value {
    /// A number.
    Number(i64),
    /// A number that people read in hexadecimal.
    Hex(u32),
    /// Words of ours. Never bytes from the frame.
    Text(String),
}

impl fmt::Display for Value {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => write!(out, "{number}"),
            Self::Hex(number) => write!(out, "{number:#x}"),
            Self::Text(text) if text.contains(' ') => write!(out, "{text:?}"),
            Self::Text(text) => out.write_str(text),
        }
    }
}

/// What a frame says.
#[derive(Clone, Debug)]
pub struct Record {
    /// The sender: its IP address and port if the frame has them, and otherwise its MAC.
    pub source: String,
    /// The receiver, likewise.
    pub destination: String,
    /// The innermost protocol that was understood.
    pub protocol: &'static str,
    /// Whether the ICRC is right, for a RoCEv2 frame that was captured whole.
    pub icrc: Option<bool>,
    fields: Vec<(&'static str, Value)>,
}

impl Default for Record {
    fn default() -> Self {
        Self {
            source: "?".into(),
            destination: "?".into(),
            protocol: "ethernet",
            icrc: None,
            fields: Vec::new(),
        }
    }
}

impl Record {
    /// The field called `name`.
    pub fn get(&self, name: &str) -> Option<&Value> {
        let field = self.fields.iter().find(|field| field.0 == name);
        field.map(|field| &field.1)
    }

    /// Adds a number, of which no header has more than 48 bits.
    pub(super) fn number(&mut self, name: &'static str, number: impl Into<i128>) {
        self.fields
            .push((name, Value::Number(number.into() as i64)));
    }

    pub(super) fn hex(&mut self, name: &'static str, number: impl Into<u32>) {
        self.fields.push((name, Value::Hex(number.into())));
    }

    pub(super) fn text(&mut self, name: &'static str, text: impl ToString) {
        self.fields.push((name, Value::Text(text.to_string())));
    }

    fn verdict(&self) -> Option<&'static str> {
        self.icrc.map(|ok| if ok { "ok" } else { "bad" })
    }
}

impl fmt::Display for Record {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            out,
            "{} > {} {}",
            self.source, self.destination, self.protocol
        )?;
        for (name, value) in &self.fields {
            write!(out, " {name}={value}")?;
        }
        self.verdict()
            .map_or(Ok(()), |verdict| write!(out, " icrc={verdict}"))
    }
}

impl Serialize for Record {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("source", &self.source)?;
        map.serialize_entry("destination", &self.destination)?;
        map.serialize_entry("protocol", self.protocol)?;
        for (name, value) in &self.fields {
            map.serialize_entry(name, value)?;
        }
        // Scripts can count on these in every object.
        for name in ["opcode", "qpn", "psn"] {
            if self.get(name).is_none() {
                map.serialize_entry(name, &())?;
            }
        }
        map.serialize_entry("icrc", &self.verdict())?;
        map.end()
    }
}
