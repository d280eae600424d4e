//! Answers ARP (RFC 826) and ping (RFC 792) for the switch's address.

use etherparse::{
    ArpEthIpv4Packet, ArpOperation, ArpPacket, EtherType, Icmpv4Header, Icmpv4Slice, Icmpv4Type,
    IpNumber, Ipv4Header,
};

use super::Drop;
use crate::protocol::wire::{Ethernet, Host, Ipv4};

/// The reply to an ARP request for the switch.
pub(super) fn arp(switch: Host, ethernet: Ethernet, packet: &[u8]) -> Result<Vec<u8>, Drop> {
    let request = ArpPacket::from_slice(packet).map_err(|_| Drop::Truncated)?;
    let request = request.try_eth_ipv4().map_err(|_| Drop::NotForUs)?;
    if request.operation != ArpOperation::REQUEST || request.target_ipv4 != switch.ip.octets() {
        return Err(Drop::NotForUs);
    }
    let reply = ArpEthIpv4Packet {
        operation: ArpOperation::REPLY,
        sender_mac: switch.mac.0,
        sender_ipv4: switch.ip.octets(),
        target_mac: request.sender_mac,
        target_ipv4: request.sender_ipv4,
    };
    Ok(frame(
        switch,
        ethernet,
        EtherType::ARP,
        &[&reply.to_bytes()],
    ))
}

/// The reply to an echo request.
pub(super) fn ping(
    switch: Host,
    ethernet: Ethernet,
    ip: &Ipv4,
    packet: &[u8],
) -> Result<Vec<u8>, Drop> {
    let request = Icmpv4Slice::from_slice(packet).map_err(|_| Drop::Truncated)?;
    let (kind, data) = (request.icmp_type(), request.payload());
    let Icmpv4Type::EchoRequest(echo) = kind else {
        return Err(Drop::NotForUs);
    };
    if kind.calc_checksum(data) != request.checksum() {
        return Err(Drop::BadCrc);
    }
    let icmp = Icmpv4Header::with_checksum(Icmpv4Type::EchoReply(echo), data);
    let len = packet.len() as u16;
    let reply = Ipv4Header::new(len, 64, IpNumber::ICMP, switch.ip.octets(), ip.source);
    let mut reply = reply.expect("as long as the request");
    reply.dont_fragment = false;
    reply.header_checksum = reply.calc_header_checksum();
    let parts = [&reply.to_bytes()[..], &icmp.to_bytes(), data];
    Ok(frame(switch, ethernet, EtherType::IPV4, &parts))
}

fn frame(switch: Host, request: Ethernet, ether_type: EtherType, parts: &[&[u8]]) -> Vec<u8> {
    let ethernet = Ethernet {
        destination: request.source,
        source: switch.mac,
        vlan: request.vlan,
    };
    [&ethernet.to_bytes(ether_type.0)[..], &parts.concat()].concat()
}
