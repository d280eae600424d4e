use super::*;

const STOCK: &str = include_str!("../../../pcaps/roce-faults/switch.toml");
const NATIVE: &str = include_str!("../../../pcaps/native-roce/switch.toml");

#[test]
fn a_mistake_is_named_with_its_line() {
    for (text, right, wrong, line, cause) in [
        (
            STOCK,
            "packet_size",
            "packet_sise",
            8,
            "unknown field `packet_sise`",
        ),
        (STOCK, "packet_size", "\"\\u001b[2J\"", 8, "`\\u{1b}[2J`"),
        (
            STOCK,
            "packet_size = 256",
            "",
            5,
            "`packet_size` is missing",
        ),
        (STOCK, "= 256", "= 300", 5, "not 300"),
        (
            STOCK,
            "= 256",
            "= 256\nwindow = 4",
            5,
            "`window` has no meaning",
        ),
        (
            STOCK,
            "switchml-roce",
            "roce",
            6,
            "expected one of `switchml-roce`",
        ),
        (STOCK, "00:00:02\"", "00:02\"", 19, "not a MAC address"),
        (
            STOCK,
            "198.18.0.2\"",
            "0.0.0.0\"",
            20,
            "not a host's IPv4 address",
        ),
        (STOCK, "1423932", "0x1000000", 18, "24 bits"),
        (STOCK, "1423932, ", "", 18, "1 `qpns` but 2 `psns`"),
        (STOCK, "393353683", "-1", 21, "expected u32"),
        (STOCK, "[switch]", "[switch]\ndscp = 64", 1, "below 64"),
        (
            NATIVE,
            "window = 4",
            "window = 4000000000",
            5,
            "the window is 1 to",
        ),
        (
            NATIVE,
            "window = 4",
            "window = 4\nranks_by_host = [2]",
            5,
            "a count from 1 for each",
        ),
        (NATIVE, "entries = 4", "entries = 0", 11, "needs an entry"),
    ] {
        let error = text
            .replacen(right, wrong, 1)
            .parse::<Config>()
            .expect_err(wrong);
        assert!(
            matches!(&error, Error::Line(at, why) if *at == line && why.contains(cause)),
            "{wrong}: {error}"
        );
    }
}

#[test]
fn two_jobs_cannot_share_a_key_or_queue_pairs() {
    for (text, cause) in [(NATIVE, "has this key"), (STOCK, "is in use")] {
        let twice = [text, &text[text.find("[[job]]").unwrap()..]].concat();
        let error = twice.parse::<Config>().err().unwrap().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn an_endless_file_is_refused() {
    assert!(matches!(Config::load("/dev/zero"), Err(Error::TooLong)));
}
