// Parsers and deparsers. Egress sees answers alone: all other traffic bypasses it.

// Each stage writes its own metadata before a later one reads it.
@noWarn("uninitialized-out-param")
parser IngressParser(
    packet_in pkt,
    out ingress_header_t hdr,
    out ingress_metadata_t md,
    out ingress_intrinsic_metadata_t intrinsic) {

    Checksum() ipv4_checksum;

    state start {
        pkt.extract(intrinsic);
        pkt.advance(PORT_METADATA_SIZE);
        transition select(intrinsic.ingress_port) {
            RECIRCULATION_PORT &&& PORT_IN_PIPE : recirculated;
            default : ethernet;
        }
    }

    // The back half of the sums stays unparsed, and the front half is inserted ahead of it.
    state recirculated {
        pkt.extract(hdr.answer);
        pkt.extract(hdr.reth);
        pkt.extract(hdr.tag);
        hdr.front.setValid();
        md.step = step_t.READ_OUT;
        transition accept;
    }

    state ethernet {
        pkt.extract(hdr.ethernet);
        md.step = step_t.PLAIN;
        transition select(hdr.ethernet.ether_type) {
            ETHERTYPE_ARP : arp;
            ETHERTYPE_IPV4 : ipv4;
            default : accept;
        }
    }

    state arp {
        pkt.extract(hdr.arp);
        transition accept;
    }

    state ipv4 {
        pkt.extract(hdr.ipv4);
        ipv4_checksum.add(hdr.ipv4);
        md.bad_ipv4_checksum = ipv4_checksum.verify();
        transition select(hdr.ipv4.ihl, hdr.ipv4.frag_offset, hdr.ipv4.protocol) {
            (5, 0, ip_protocol_t.UDP) : udp;
            (5, 0, ip_protocol_t.ICMP) : icmp;
            default : accept;
        }
    }

    state icmp {
        pkt.extract(hdr.icmp);
        transition accept;
    }

    // A payload is parsed only if the length fits the opcode, so other hosts' RoCE passes intact.
    state udp {
        pkt.extract(hdr.udp);
        transition select(hdr.udp.dst_port, hdr.udp.length) {
            (UDP_PORT_ROCEV2, BARE_WRITE_BYTES) : bth;
            (UDP_PORT_ROCEV2, BARE_WRITE_BYTES + IMMEDIATE_BYTES) : bth_before_tag;
            (UDP_PORT_ROCEV2, BARE_WRITE_BYTES + RETH_BYTES) : bth_before_reth;
            (UDP_PORT_ROCEV2, BARE_WRITE_BYTES + RETH_BYTES + IMMEDIATE_BYTES) : bth_before_both;
            default : accept;
        }
    }

    state bth {
        pkt.extract(hdr.bth);
        transition select(hdr.bth.opcode) {
            ib_opcode_t.UC_RDMA_WRITE_MIDDLE : payload;
            ib_opcode_t.UC_RDMA_WRITE_LAST : payload;
            default : accept;
        }
    }

    state bth_before_tag {
        pkt.extract(hdr.bth);
        transition select(hdr.bth.opcode) {
            ib_opcode_t.UC_RDMA_WRITE_LAST_IMMEDIATE : tag;
            default : accept;
        }
    }

    state bth_before_reth {
        pkt.extract(hdr.bth);
        transition select(hdr.bth.opcode) {
            ib_opcode_t.UC_RDMA_WRITE_FIRST : reth;
            ib_opcode_t.UC_RDMA_WRITE_ONLY : reth;
            default : accept;
        }
    }

    state bth_before_both {
        pkt.extract(hdr.bth);
        transition select(hdr.bth.opcode) {
            ib_opcode_t.UC_RDMA_WRITE_ONLY_IMMEDIATE : reth_before_tag;
            default : accept;
        }
    }

    state reth {
        pkt.extract(hdr.reth);
        transition payload;
    }

    state reth_before_tag {
        pkt.extract(hdr.reth);
        transition tag;
    }

    state tag {
        pkt.extract(hdr.tag);
        transition payload;
    }

    // The ICRC stays in the packet buffer, and ends the answer too: the chip cannot compute one.
    state payload {
        pkt.extract(hdr.front);
        pkt.extract(hdr.back);
        transition accept;
    }
}

control IngressDeparser(
    packet_out pkt,
    inout ingress_header_t hdr,
    in ingress_metadata_t md,
    in ingress_intrinsic_metadata_for_deparser_t deparser) {

    apply {
        pkt.emit(hdr);
    }
}

// Turns an answer's leading headers into the metadata that a sender reads.
parser EgressParser(
    packet_in pkt,
    out header_t hdr,
    out egress_metadata_t eg_md,
    out egress_intrinsic_metadata_t intrinsic) {

    answer_h answer;
    ib_reth_h reth;
    message_tag_h tag;

    state start {
        pkt.extract(intrinsic);
        // Every copy comes from a multicast node, whose replication id is the worker's rank.
        eg_md.switchml_md.worker_id = intrinsic.egress_rid;
        transition leading_headers;
    }

    state leading_headers {
        pkt.extract(answer);
        pkt.extract(reth);
        pkt.extract(tag);
        eg_md.switchml_md.pool_index = answer.cursor;
        eg_md.switchml_md.packet_size = packet_size_t.IBV_MTU_256;
        eg_md.switchml_rdma_md.rdma_addr = reth.addr;
        eg_md.switchml_md.tsi = reth.len;
        eg_md.switchml_md.msg_id = tag.msg_id;
        eg_md.switchml_md.e0 = tag.e0;
        eg_md.switchml_md.e1 = tag.e1;
        eg_md.update_ipv4_checksum = false;
        transition select(answer.opcode) {
            ib_opcode_t.UC_RDMA_WRITE_FIRST : first;
            ib_opcode_t.UC_RDMA_WRITE_LAST_IMMEDIATE : last;
            ib_opcode_t.UC_RDMA_WRITE_ONLY_IMMEDIATE : only;
            default : middle;
        }
    }

    state first {
        eg_md.switchml_md.first_packet = true;
        eg_md.switchml_md.last_packet = false;
        transition accept;
    }

    state middle {
        eg_md.switchml_md.first_packet = false;
        eg_md.switchml_md.last_packet = false;
        transition accept;
    }

    state last {
        eg_md.switchml_md.first_packet = false;
        eg_md.switchml_md.last_packet = true;
        transition accept;
    }

    state only {
        eg_md.switchml_md.first_packet = true;
        eg_md.switchml_md.last_packet = true;
        transition accept;
    }
}

control EgressDeparser(
    packet_out pkt,
    inout header_t hdr,
    in egress_metadata_t eg_md,
    in egress_intrinsic_metadata_for_deparser_t deparser) {

    Checksum() ipv4_checksum;

    apply {
        if (eg_md.update_ipv4_checksum) {
            hdr.ipv4.hdr_checksum = ipv4_checksum.update({
                hdr.ipv4.version, hdr.ipv4.ihl, hdr.ipv4.diffserv, hdr.ipv4.total_len,
                hdr.ipv4.identification, hdr.ipv4.flags, hdr.ipv4.frag_offset,
                hdr.ipv4.ttl, hdr.ipv4.protocol, hdr.ipv4.src_addr, hdr.ipv4.dst_addr
            });
        }
        pkt.emit(hdr.ethernet);
        pkt.emit(hdr.ipv4);
        pkt.emit(hdr.udp);
        pkt.emit(hdr.ib_bth);
        pkt.emit(hdr.ib_reth);
        pkt.emit(hdr.ib_immediate);
    }
}
