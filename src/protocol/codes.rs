//! Enums that have a name for people and a code in a header. One that outgrows its field does not compile.

/// A name that is no [`DataType`] or no [`Op`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{name:?} is not one of {}", known.join(", "))]
pub struct UnknownName {
    name: String,
    known: &'static [&'static str],
}

/// Defines an enum whose variants each have a name, and a wire code that counts from 0.
macro_rules! named_codes {
    ($(#[$doc:meta])* $kind:ident in $bits:literal bits { $($(#[$about:meta])* $variant:ident = $name:literal $(| $alias:literal)*,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[repr(u8)]
        pub enum $kind {
            $($(#[$about])* $variant,)*
        }

        impl $kind {
            /// The width of its field in a header.
            pub(crate) const BITS: u32 = $bits;
            const NAMES: &[&str] = &[$($name),*];

            /// Every variant, in the order of their codes.
            pub const ALL: [Self; Self::NAMES.len()] = [$(Self::$variant),*];

            /// The variant with this code on the wire.
            #[inline]
            pub(crate) fn from_code(code: u8) -> Option<Self> {
                Self::ALL.get(usize::from(code)).copied()
            }

            /// Its name on the command line.
            pub fn name(self) -> &'static str {
                Self::NAMES[self as usize]
            }
        }

        const _: () = assert!($kind::ALL.len() <= 1 << $kind::BITS, "a code does not fit its field");

        impl std::fmt::Display for $kind {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.name())
            }
        }

        impl std::str::FromStr for $kind {
            type Err = $crate::protocol::codes::UnknownName;

            fn from_str(name: &str) -> Result<Self, Self::Err> {
                $($(if $crate::protocol::codes::is_spelling($alias, name) {
                    return Ok(Self::$variant);
                })*)*
                let known = Self::NAMES;
                let code = known.iter().position(|k| $crate::protocol::codes::is_spelling(k, name));
                code.map(|code| Self::ALL[code])
                    .ok_or_else(|| Self::Err::new(name, known))
            }
        }
    };
}
pub(crate) use named_codes;

impl UnknownName {
    pub(crate) fn new(name: &str, known: &'static [&'static str]) -> Self {
        Self {
            name: name.into(),
            known,
        }
    }
}

/// Whether `text` is `name`, in any case and with any hyphens or underscores.
pub(crate) fn is_spelling(name: &str, text: &str) -> bool {
    fn letters(text: &str) -> impl Iterator<Item = u8> {
        let letters = text.bytes().filter(|byte| !b"-_".contains(byte));
        letters.map(|byte| byte.to_ascii_lowercase())
    }
    letters(name).eq(letters(text))
}
