//! Quantities as people type them. Each parser serves as a clap `value_parser`.

use std::time::Duration;

/// Splits `1.5 MiB` into its number and its unit, the latter in lower case.
fn split(text: &str) -> Option<(f64, String)> {
    let text = text.trim();
    let number = text.trim_end_matches(|c: char| c.is_alphabetic() || "%/".contains(c));
    let value: f64 = number.trim_end().replace('_', "").parse().ok()?;
    let unit = text[number.len()..].to_lowercase();
    (value.is_finite() && value.is_sign_positive()).then_some((value, unit))
}

/// `value` as an integer, if it is one that an `f64` holds exactly, give or take rounding.
fn whole(value: f64) -> Option<u64> {
    let exact = (value - value.round()).abs() < 1e-3 && value < (1_u64 << 53) as f64;
    exact.then_some(value.round() as u64)
}

/// Parses a number of bytes: `4`, `16MiB`, `1.5GiB`. `K`, `M`, `G` and `T` alone are powers of
/// 1,024, as in nccl-tests; `KB`, `MB`, `GB` and `TB` are powers of 1,000.
pub fn parse_size(text: &str) -> Result<usize, String> {
    let invalid = || format!("{text:?} is not a size such as 4, 1KiB or 16MiB");
    let (value, unit) = split(text).ok_or_else(invalid)?;
    let scale = match unit.as_str() {
        "" | "b" => 1.0,
        _ => {
            let power = "kmgt".find(|c| unit.starts_with(c)).ok_or_else(invalid)?;
            let base: f64 = match &unit[1..] {
                "" | "i" | "ib" => 1024.0,
                "b" => 1000.0,
                _ => return Err(invalid()),
            };
            base.powi(power as i32 + 1)
        }
    };
    whole(value * scale)
        .and_then(|bytes| bytes.try_into().ok())
        .ok_or_else(|| format!("{text:?} is not a whole number of bytes below 8 PiB"))
}

/// Writes a number of bytes exactly, in the largest binary unit that divides it: `16 MiB`.
pub fn format_size(bytes: usize) -> String {
    let units = ["B", "KiB", "MiB", "GiB"];
    let power = match bytes {
        0 => 0,
        _ => (bytes.trailing_zeros() as usize / 10).min(units.len() - 1),
    };
    format!("{} {}", bytes >> (10 * power), units[power])
}

/// Parses a link's rate, as bits a second: `500mbit`, `2.5Gbit/s`.
///
/// `mbps` is refused, because it means bytes to `tc` and bits to everyone else.
pub fn parse_rate(text: &str) -> Result<u64, String> {
    let invalid = || format!("{text:?} is not a rate in bits, such as 500mbit or 10gbit");
    let (value, unit) = split(text).ok_or_else(invalid)?;
    let scale = match unit.strip_suffix("/s").unwrap_or(&unit) {
        "bit" => 1.0,
        "kbit" => 1e3,
        "mbit" => 1e6,
        "gbit" => 1e9,
        "tbit" => 1e12,
        _ => return Err(invalid()),
    };
    whole((value * scale).round())
        .filter(|&rate| rate > 0)
        .ok_or_else(invalid)
}

/// Parses a probability, as a fraction or a percentage: `0.05`, `5%`.
pub fn parse_probability(text: &str) -> Result<f64, String> {
    match split(text) {
        Some((value, unit)) if unit.is_empty() && value <= 1.0 => Ok(value),
        Some((value, unit)) if unit == "%" && value <= 100.0 => Ok(value / 100.0),
        _ => Err(format!(
            "{text:?} is not a probability from 0 to 1, such as 0.05 or 5%"
        )),
    }
}

/// Parses a length of time: `500us`, `20ms`, `1.5s`, `2m`, `1h`. A bare number is in seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let invalid = || format!("{text:?} is not a time such as 20ms, 1.5s or 2m");
    let (value, unit) = split(text).ok_or_else(invalid)?;
    let nanoseconds = match unit.as_str() {
        "ns" => 1.0,
        "us" | "\u{b5}s" | "\u{3bc}s" => 1e3,
        "ms" => 1e6,
        "" | "s" | "sec" => 1e9,
        "m" | "min" => 60e9,
        "h" => 3600e9,
        _ => return Err(invalid()),
    };
    whole((value * nanoseconds).round())
        .map(Duration::from_nanos)
        .ok_or_else(|| format!("{text:?} is too long: the most is 104 days"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes() {
        for (text, bytes) in [
            ("0", 0),
            ("4", 4),
            ("4B", 4),
            ("1KB", 1000),
            ("1.1kB", 1100),
            ("1k", 1024),
            (" 16 MiB ", 16 << 20),
            ("1.5gib", 3 << 29),
            ("1_000_003", 1_000_003),
        ] {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
            assert_eq!(parse_size(&format_size(bytes)), Ok(bytes));
        }
        for text in ["", "MiB", "-1", "0.5", "1Mbit", "1é", "inf", "1e30", "1,5K"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
        assert_eq!(format_size(16 << 20), "16 MiB");
        assert_eq!(format_size(1025), "1025 B");
    }

    #[test]
    fn rates() {
        assert_eq!(parse_rate("500mbit"), Ok(500_000_000));
        assert_eq!(parse_rate("2.5 Gbit/s"), Ok(2_500_000_000));
        for text in ["500", "500mbps", "0mbit", "-1gbit", "1MB/s"] {
            assert!(parse_rate(text).is_err(), "{text}");
        }
    }

    #[test]
    fn probabilities() {
        assert_eq!(parse_probability("0.05"), Ok(0.05));
        assert_eq!(parse_probability("5 %"), Ok(0.05));
        assert_eq!(parse_probability("1e-3"), Ok(0.001));
        for text in ["5", "101%", "-0.1", "NaN", "%"] {
            assert!(parse_probability(text).is_err(), "{text}");
        }
    }

    #[test]
    fn durations() {
        assert_eq!(parse_duration("500µs"), Ok(Duration::from_micros(500)));
        assert_eq!(parse_duration("0.3"), Ok(Duration::from_millis(300)));
        assert_eq!(parse_duration("2m"), Ok(Duration::from_secs(120)));
        for text in ["soon", "-1s", "1e30s", "5 weeks"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }
}
