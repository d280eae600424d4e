// What the stages tell each other.

// Leads an answer through recirculation and into egress, followed by a RETH, a message tag and
// the sums. It never leaves the chip.
header answer_h {
    bit<16> group;       // who gets it: the job, or the one worker that resent
    bit<16> cursor;      // IN_MESSAGE and the pool index: the slot, then the set in bit 0
    ib_opcode_t opcode;
}

struct ingress_header_t {
    answer_h answer;
    ethernet_h ethernet;
    arp_h arp;
    ipv4_h ipv4;
    icmp_h icmp;
    udp_h udp;
    ib_bth_h bth;
    ib_reth_h reth;
    message_tag_h tag;
    values_h front;
    values_h back;
}

// How far a packet has come.
enum bit<8> step_t {
    PLAIN = 0,         // not a worker's write
    RECEIVED = 1,      // a worker's write, so far with no slot
    CONTRIBUTION = 2,  // marked in its slot
    READ_OUT = 3       // an answer, back for the front half of its sums
}

struct ingress_metadata_t {
    step_t step;
    bool bad_ipv4_checksum;
    bit<8> late;         // not zero for a PSN behind the next expected one
    bit<8> peers;        // workers in the job, less one
    bit<8> missing;      // contributions that the set still lacks
    bit<32> worker_bit;
    bit<32> seen;        // the set's workers before this packet
    bit<32> resent;      // not zero if this worker was among them
}

// Everything below is the interface of a sender, in SwitchML's names.

typedef bit<32> counter_t;
typedef bit<16> pool_index_t;

enum bit<8> packet_size_t {
    IBV_MTU_256 = 1,
    IBV_MTU_1024 = 3
}

struct switchml_md_t {
    bit<16> worker_id;
    pool_index_t pool_index;
    packet_size_t packet_size;
    bool first_packet;
    bool last_packet;
    bit<32> tsi;  // the message's length
    bit<16> msg_id;
    int<8> e0;
    int<8> e1;
}

struct switchml_rdma_md_t {
    bit<64> rdma_addr;
}

struct egress_metadata_t {
    switchml_md_t switchml_md;
    switchml_rdma_md_t switchml_rdma_md;
    bool update_ipv4_checksum;
}

header absent_h {
    bit<8> nothing;
}

struct header_t {
    ethernet_h ethernet;
    ipv4_h ipv4;
    udp_h udp;
    ib_bth_h ib_bth;
    ib_reth_h ib_reth;
    ib_immediate_h ib_immediate;

    // Never valid here. SwitchML's sender takes the size of the first and invalidates the others.
    ib_icrc_h ib_icrc;
    absent_h switchml;
    absent_h exponents;
}
