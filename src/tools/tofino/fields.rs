//! Cuts an answer into named fields. Unlike the parsers in `wire` it refuses nothing, because the
//! frames that a comparison must explain are the wrong ones.

use std::fmt;
use std::net::Ipv4Addr;

use crate::protocol::wire::roce::{self, Opcode};
use crate::protocol::wire::{icrc, switchml};

/// A header's fields and their sizes in bytes.
type Layout = &'static [(&'static str, usize)];

const ADDRESSES: Layout = &[("Ethernet destination", 6), ("Ethernet source", 6)];
const VLAN: Layout = &[("EtherType", 2), ("VLAN tag", 2)];
const IPV4_UDP: Layout = &[
    ("EtherType", 2),
    ("IP version and IHL", 1),
    ("IP TOS", 1),
    ("IP length", 2),
    ("IP ID", 2),
    ("IP flags and offset", 2),
    ("IP TTL", 1),
    ("IP protocol", 1),
    ("IP checksum", 2),
    ("IP source", 4),
    ("IP destination", 4),
    ("UDP source port", 2),
    ("UDP destination port", 2),
    ("UDP length", 2),
    ("UDP checksum", 2),
];
const BTH: Layout = &[
    ("BTH opcode", 1),
    ("BTH flags", 1),
    ("BTH P_Key", 2),
    ("BTH FECN and BECN", 1),
    ("BTH QPN", 3),
    ("BTH AckReq", 1),
    ("BTH PSN", 3),
];
const RETH: Layout = &[("RETH address", 8), ("RETH rkey", 4), ("RETH length", 4)];
const MESSAGE_ID: Layout = &[("message id", 2)];
const SWITCHML: Layout = &[
    ("type and size", 1),
    ("job number", 1),
    ("packet id", 4),
    ("set and slot", 2),
];
const EXPONENTS: Layout = &[("e0", 1), ("e1", 1)];

pub const ICRC: &str = "ICRC";
const VALUE: &str = "value";

/// The fields that follow from the others, and so differ whenever those do.
const DERIVED: [&str; 5] = [
    "IP length",
    "UDP length",
    "IP checksum",
    "UDP checksum",
    ICRC,
];

/// One field of a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field<'a> {
    pub name: &'static str,
    /// Which of the payload's values this is.
    pub index: Option<usize>,
    pub bytes: &'a [u8],
}

impl Field<'_> {
    pub fn is_derived(&self) -> bool {
        DERIVED.contains(&self.name)
    }

    /// A cooked or raw capture leaves MAC addresses out, and the reader gives zeros for them.
    pub fn is_recorded(&self) -> bool {
        !(ADDRESSES.contains(&(self.name, 6)) && self.bytes == [0; 6])
    }

    pub fn label(&self) -> String {
        match self.index {
            Some(index) => format!("{} {index}", self.name),
            None => self.name.into(),
        }
    }
}

impl fmt::Display for Field<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.bytes.is_empty() {
            return out.write_str("nothing");
        }
        out.write_str("0x")?;
        self.bytes
            .iter()
            .try_for_each(|byte| write!(out, "{byte:02x}"))
    }
}

/// A RoCE or SwitchML frame, without any padding or FCS after its IP packet.
pub struct Answer<'a> {
    headers: Vec<Field<'a>>,
    rest: &'a [u8],
    icrc: &'a [u8],
}

impl<'a> Answer<'a> {
    /// The fields of `frame`, if it is UDP with a port of either protocol.
    pub fn cut(frame: &'a [u8]) -> Option<Self> {
        let mut answer = Self {
            headers: Vec::new(),
            rest: frame,
            icrc: &[],
        };
        answer.take(ADDRESSES);
        if answer.rest.starts_with(&[0x81, 0x00]) {
            answer.take(VLAN);
        }
        let [0x08, 0x00, _, _, high, low, _, _, _, _, _, 17, ..] = *answer.rest else {
            return None;
        };
        let end = 2 + usize::from(u16::from_be_bytes([high, low]));
        answer.rest = answer.rest.get(..end).unwrap_or(answer.rest);
        answer.take(IPV4_UDP);

        if answer.number("UDP destination port")? == u32::from(roce::PORT) {
            answer.take_roce();
        } else if switchml::UDP_PORTS.contains(&(answer.number("UDP source port")? as u16)) {
            answer.take(SWITCHML);
            answer.take(EXPONENTS);
        } else {
            return None;
        }
        Some(answer)
    }

    fn take_roce(&mut self) {
        let opcode = self.rest.first().and_then(|&code| Opcode::from_code(code));
        self.take(BTH);
        if opcode.is_some_and(Opcode::is_first) {
            self.take(RETH);
        }
        if opcode.is_some_and(Opcode::has_immediate) {
            self.take(MESSAGE_ID);
            self.take(EXPONENTS);
        }
        (self.rest, self.icrc) = self
            .rest
            .split_at(self.rest.len().saturating_sub(icrc::LEN));
    }

    fn take(&mut self, layout: Layout) {
        for &(name, len) in layout {
            let bytes;
            (bytes, self.rest) = self.rest.split_at(len.min(self.rest.len()));
            self.headers.push(Field {
                name,
                index: None,
                bytes,
            });
        }
    }

    /// The value of the header field `name`, of up to four bytes, if the frame has it.
    pub fn number(&self, name: &str) -> Option<u32> {
        let is_it = |field: &&Field| field.name == name && !field.bytes.is_empty();
        let bytes = self.headers.iter().find(is_it)?.bytes.iter();
        Some(bytes.fold(0, |number, &byte| number << 8 | u32::from(byte)))
    }

    pub fn address(&self, name: &str) -> Option<Ipv4Addr> {
        self.number(name).map(Ipv4Addr::from_bits)
    }

    /// Every field in wire order, with the payload made up to `values` values by empty ones.
    pub fn fields(&self, values: usize) -> impl Iterator<Item = Field<'a>> {
        let padded = self.rest.chunks(4).chain(std::iter::repeat(&[][..]));
        let values = padded.take(values).enumerate().map(|(index, bytes)| Field {
            name: VALUE,
            index: Some(index),
            bytes,
        });
        let icrc = Field {
            name: ICRC,
            index: None,
            bytes: self.icrc,
        };
        self.headers.iter().copied().chain(values).chain([icrc])
    }

    /// How many values the payload has.
    pub fn values(&self) -> usize {
        self.rest.len().div_ceil(4)
    }
}
