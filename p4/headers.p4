// Headers as they are on the wire. The names that a sender touches are SwitchML's, so that its
// rdma_sender.p4 compiles here unchanged.

typedef bit<48> mac_addr_t;
typedef bit<32> ipv4_addr_t;
typedef bit<24> queue_pair_t;
typedef bit<32> rkey_t;

const bit<16> ETHERTYPE_IPV4 = 0x0800;
const bit<16> ETHERTYPE_ARP = 0x0806;
const bit<16> UDP_PORT_ROCEV2 = 4791;
const bit<16> DEFAULT_PARTITION = 0xffff;

enum bit<8> ip_protocol_t {
    ICMP = 1,
    UDP = 17
}

enum bit<8> ib_opcode_t {
    UC_RDMA_WRITE_FIRST = 0x26,
    UC_RDMA_WRITE_MIDDLE = 0x27,
    UC_RDMA_WRITE_LAST = 0x28,
    UC_RDMA_WRITE_LAST_IMMEDIATE = 0x29,
    UC_RDMA_WRITE_ONLY = 0x2a,
    UC_RDMA_WRITE_ONLY_IMMEDIATE = 0x2b
}

const int IPV4_BYTES = 20;
const int UDP_BYTES = 8;
const int BTH_BYTES = 12;
const int RETH_BYTES = 16;
const int IMMEDIATE_BYTES = 4;
const int ICRC_BYTES = 4;

// The UDP length of a write that has neither a RETH nor an immediate.
const int BARE_WRITE_BYTES = UDP_BYTES + BTH_BYTES + PAYLOAD_BYTES + ICRC_BYTES;

header ethernet_h {
    mac_addr_t dst_addr;
    mac_addr_t src_addr;
    bit<16> ether_type;
}

header arp_h {
    bit<16> hardware;
    bit<16> protocol;
    bit<16> address_lengths;
    bit<16> operation;
    mac_addr_t sender_mac;
    ipv4_addr_t sender_ip;
    mac_addr_t target_mac;
    ipv4_addr_t target_ip;
}

header ipv4_h {
    bit<4> version;
    bit<4> ihl;
    bit<8> diffserv;
    bit<16> total_len;
    bit<16> identification;
    bit<3> flags;
    bit<13> frag_offset;
    bit<8> ttl;
    ip_protocol_t protocol;
    bit<16> hdr_checksum;
    ipv4_addr_t src_addr;
    ipv4_addr_t dst_addr;
}

header icmp_h {
    bit<16> type_and_code;
    bit<16> checksum;
}

header udp_h {
    bit<16> src_port;
    bit<16> dst_port;
    bit<16> length;
    bit<16> checksum;
}

header ib_bth_h {
    ib_opcode_t opcode;
    bit<1> se;
    bit<1> migration_req;
    bit<2> pad_count;
    bit<4> transport_version;
    bit<16> partition_key;
    bit<1> f_res1;
    bit<1> b_res1;
    bit<6> reserved;
    queue_pair_t dst_qp;
    bit<1> ack_req;
    bit<7> reserved2;
    bit<24> psn;
}

header ib_reth_h {
    bit<64> addr;
    rkey_t r_key;
    bit<32> len;
}

header ib_immediate_h {
    bit<32> immediate;
}

// The same four bytes, as a worker fills them.
header message_tag_h {
    bit<16> msg_id;
    int<8> e0;
    int<8> e1;
}

header ib_icrc_h {
    bit<32> icrc;
}

// Half a payload. P4 has no arrays of fields or of controls, so a macro repeats them.
#define EACH_VALUE(X) \
    X(v00) X(v01) X(v02) X(v03) X(v04) X(v05) X(v06) X(v07) \
    X(v08) X(v09) X(v10) X(v11) X(v12) X(v13) X(v14) X(v15) \
    X(v16) X(v17) X(v18) X(v19) X(v20) X(v21) X(v22) X(v23) \
    X(v24) X(v25) X(v26) X(v27) X(v28) X(v29) X(v30) X(v31)

#define DECLARE_VALUE(v) bit<32> v;
header values_h {
    EACH_VALUE(DECLARE_VALUE)
}
