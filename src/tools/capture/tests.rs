//! Files are put together here by hand, from the formats' descriptions.

use super::*;

const MACS: [u8; 12] = [2, 0, 0, 0, 0, 1, 2, 0, 0, 0, 0, 2];
const IPV4: [u8; 5] = [0x45, 1, 2, 3, 4];
type Order = fn(u32) -> [u8; 4];
const ORDERS: [Order; 2] = [u32::to_le_bytes, u32::to_be_bytes];

fn words(order: Order, words: &[u32]) -> Vec<u8> {
    words.iter().copied().flat_map(order).collect()
}

/// Two 16-bit fields as the word that `order` writes them with.
fn pair(order: Order, first: u32, second: u32) -> u32 {
    match order(1)[0] {
        1 => first | second << 16,
        _ => first << 16 | second,
    }
}

/// A file of one record, from 7 s and 5 ticks, of which `missing` bytes were not captured.
fn pcap(order: Order, magic: u32, link: u32, record: &[u8], missing: u32) -> Vec<u8> {
    let len = record.len() as u32;
    let header = [magic, pair(order, 2, 4), 0, 0, 4, link];
    let record_header = words(order, &[7, 5, len, len + missing]);
    [&words(order, &header), &record_header, record].concat()
}

fn block(order: Order, kind: u32, fields: &[u32], data: &[u8]) -> Vec<u8> {
    let mut body = [&words(order, fields), data].concat();
    body.resize(body.len().next_multiple_of(4), 0);
    let len = order(body.len() as u32 + 12);
    [&order(kind), &len, &body[..], &len].concat()
}

fn pcapng(order: Order) -> Vec<u8> {
    let section = [0x1a2b_3c4d, pair(order, 1, 0), u32::MAX, u32::MAX];
    let in_nanoseconds = [pair(order, 101, 0), 0, pair(order, 9, 1)];
    [
        block(order, 0x0a0d_0d0a, &section, &[]),
        block(order, 1, &[pair(order, 1, 0), 0], &[]),
        block(order, 1, &in_nanoseconds, &[9, 0, 0, 0, 0, 0, 0, 0]),
        block(order, 6, &[0, 0, 5, 19, 60], &ethernet()),
        block(order, 0x7777, &[1, 2, 3], &[]),
        block(order, 6, &[1, 0, 5, 5, 5], &IPV4),
        block(order, 3, &[19], &ethernet()),
    ]
    .concat()
}

fn ethernet() -> Vec<u8> {
    [&MACS[..], &[8, 0], &IPV4].concat()
}

fn read(file: &[u8]) -> Result<Vec<(Duration, Vec<u8>, usize)>, Error> {
    let (mut reader, mut frames) = (Reader::new(file)?, Vec::new());
    while let Some(frame) = reader.next_frame()? {
        frames.push((frame.timestamp, frame.data.to_vec(), frame.original_len));
    }
    Ok(frames)
}

#[test]
fn pcap_of_either_order_and_resolution_is_read() {
    for order in ORDERS {
        for (magic, nanos) in [(0xa1b2_c3d4, 5000), (0xa1b2_3c4d, 5)] {
            let frames = read(&pcap(order, magic, 1, &ethernet(), 100)).unwrap();
            assert_eq!(frames, [(Duration::new(7, nanos), ethernet(), 119)]);
        }
    }
}

#[test]
fn pcapng_sections_keep_their_own_order_links_and_resolutions() {
    let raw = [&[0; 12][..], &[8, 0], &IPV4].concat();
    let section = [
        (Duration::from_micros(5), ethernet(), 60),
        (Duration::from_nanos(5), raw, 19),
        (Duration::from_nanos(5), ethernet(), 19),
    ];
    let frames = read(&ORDERS.map(pcapng).concat()).unwrap();
    assert_eq!(frames, [section.clone(), section].concat());
}

#[test]
fn every_link_type_becomes_ethernet() {
    let source = &MACS[6..];
    let tagged = [&[0x81, 0, 0, 42, 8, 0][..], &IPV4].concat();
    let v1 = [&[0, 0, 0, 1, 0, 6], source, &[0, 0], &tagged].concat();
    let v2 = [
        &[8, 0, 0, 0, 0, 0, 0, 3, 0, 1, 0, 6],
        source,
        &[0, 0],
        &IPV4,
    ]
    .concat();
    for (link, record, expected) in [
        (113, v1, [&[0; 6], source, &tagged].concat()),
        (276, v2, [&[0; 6], &ethernet()[6..]].concat()),
        (
            229,
            vec![0x60],
            [&[0; 12][..], &[0x86, 0xdd, 0x60]].concat(),
        ),
        (276, vec![8, 0], vec![]),
    ] {
        let frames = read(&pcap(ORDERS[0], 0xa1b2_c3d4, link, &record, 0)).unwrap();
        assert_eq!((&frames[0].1, frames[0].2), (&expected, expected.len()));
    }
}

#[test]
fn a_file_that_cannot_be_read_names_the_cause() {
    let whole = pcap(ORDERS[0], 0xa1b2_c3d4, 1, &ethernet(), 0);
    let wifi = pcap(ORDERS[0], 0xa1b2_c3d4, 105, &ethernet(), 0);
    for (file, cause) in [
        (&[][..], "empty"),
        (&[0x1f, 0x8b, 8, 0, 0], "gzip"),
        (b"mac = 1", "neither pcap nor pcapng"),
        (&whole[..10], "cut off"),
        (&whole[..whole.len() - 1], "cut off"),
        (&wifi, "link type 105"),
    ] {
        let message = read(file).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn damage_gives_frames_or_an_error_and_never_a_panic() {
    let mut rng = fastrand::Rng::with_seed(3);
    let cooked = pcap(ORDERS[1], 0xa1b2_3c4d, 276, &[7; 30], 0);
    let mut refused = 0;
    for mut file in std::iter::repeat_n([pcapng(ORDERS[0]), cooked], 300).flatten() {
        let at = rng.usize(..file.len());
        file[at] = rng.u8(..);
        refused += usize::from(read(&file).is_err());
    }
    assert!((100..500).contains(&refused), "{refused}");
}

#[test]
fn the_writer_gives_fixed_bytes() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut writer = crate::io::pcap::Writer::create(file.path()).unwrap();
    writer.write(Duration::new(7, 5999), &ethernet()).unwrap();
    writer.finish().unwrap();
    let mut expected = pcap(ORDERS[0], 0xa1b2_c3d4, 1, &ethernet(), 0);
    expected[16..20].copy_from_slice(&[0, 0, 4, 0]);
    assert_eq!(std::fs::read(file.path()).unwrap(), expected);
}
