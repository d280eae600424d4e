// Frames an answer as an RDMA write to one worker. The control, its tables, their actions and the
// actions' parameters are named as in SwitchML's sender, so either takes the same entries.

@noWarn("unused")
@noWarn("uninitialized-use")
control RDMASender(
    inout header_t hdr,
    inout egress_metadata_t eg_md,
    in egress_intrinsic_metadata_t eg_intr_md,
    in egress_intrinsic_metadata_from_parser_t eg_intr_md_from_prsr,
    inout egress_intrinsic_metadata_for_deparser_t eg_intr_dprs_md) {

    // Everything that is the same for all workers. Neither sender reads the last two parameters.
    action set_switch_mac_and_ip(
        mac_addr_t switch_mac, ipv4_addr_t switch_ip,
        bit<31> message_length, pool_index_t first_last_mask) {

        hdr.ethernet = {dst_addr = 0, src_addr = switch_mac, ether_type = ETHERTYPE_IPV4};
        hdr.ipv4 = {
            version = 4, ihl = 5, diffserv = 0x02, total_len = 0,
            identification = 1, flags = 0b010, frag_offset = 0,
            ttl = 64, protocol = ip_protocol_t.UDP, hdr_checksum = 0,
            src_addr = switch_ip, dst_addr = 0
        };
        hdr.udp = {src_port = 0, dst_port = UDP_PORT_ROCEV2, length = 0, checksum = 0};
        hdr.ib_bth = {
            opcode = ib_opcode_t.UC_RDMA_WRITE_MIDDLE,
            se = 0, migration_req = 1, pad_count = 0, transport_version = 0,
            partition_key = DEFAULT_PARTITION,
            f_res1 = 0, b_res1 = 0, reserved = 0, dst_qp = 0,
            ack_req = 0, reserved2 = 0, psn = 0
        };
        eg_md.update_ipv4_checksum = true;
    }

    table switch_mac_and_ip {
        actions = {
            @defaultonly set_switch_mac_and_ip;
        }
        size = 1;
    }

    DirectCounter<counter_t>(CounterType_t.PACKETS_AND_BYTES) rdma_send_counter;
    rkey_t worker_rkey;

    action fill_in_roce_fields(mac_addr_t dest_mac, ipv4_addr_t dest_ip) {
        hdr.ethernet.dst_addr = dest_mac;
        hdr.ipv4.dst_addr = dest_ip;
        hdr.udp.src_port = eg_md.switchml_md.worker_id | 0x8000;
        rdma_send_counter.count();
    }

    action fill_in_roce_write_fields(mac_addr_t dest_mac, ipv4_addr_t dest_ip, rkey_t rkey) {
        fill_in_roce_fields(dest_mac, dest_ip);
        worker_rkey = rkey;
    }

    table create_roce_packet {
        key = {
            eg_md.switchml_md.worker_id : exact;
        }
        actions = {
            fill_in_roce_fields;
            fill_in_roce_write_fields;
        }
        counters = rdma_send_counter;
        size = max_num_workers;
    }

    // Each entry is a queue pair, and starts at the PSN that its worker registered. The low 24
    // bits of a 32-bit count wrap as a PSN does.
    DirectRegister<bit<32>>() psn_register;

    DirectRegisterAction<bit<32>, bit<32>>(psn_register) take_psn = {
        void apply(inout bit<32> next, out bit<32> taken) {
            taken = next;
            next = next + 1;
        }
    };

    action add_qpn_and_psn(queue_pair_t qpn) {
        hdr.ib_bth.dst_qp = qpn;
        hdr.ib_bth.psn = take_psn.execute()[23:0];
    }

    table fill_in_qpn_and_psn {
        key = {
            eg_md.switchml_md.worker_id : exact;
            eg_md.switchml_md.pool_index : ternary;
        }
        actions = {
            add_qpn_and_psn;
        }
        registers = psn_register;
        size = max_num_queue_pairs;
    }

    action shape(ib_opcode_t opcode, bit<16> extension_bytes) {
        hdr.ib_bth.opcode = opcode;
        hdr.udp.length = BARE_WRITE_BYTES + extension_bytes;
        hdr.ipv4.total_len = IPV4_BYTES + BARE_WRITE_BYTES + extension_bytes;
    }

    action add_reth() {
        hdr.ib_reth = {eg_md.switchml_rdma_md.rdma_addr, worker_rkey, eg_md.switchml_md.tsi};
    }

    action add_immediate() {
        hdr.ib_immediate.setValid();
        hdr.ib_immediate.immediate[31:16] = eg_md.switchml_md.msg_id;
        hdr.ib_immediate.immediate[15:8] = (bit<8>) eg_md.switchml_md.e0;
        hdr.ib_immediate.immediate[7:0] = (bit<8>) eg_md.switchml_md.e1;
    }

    action set_first() {
        shape(ib_opcode_t.UC_RDMA_WRITE_FIRST, RETH_BYTES);
        add_reth();
    }

    action set_middle() {
        shape(ib_opcode_t.UC_RDMA_WRITE_MIDDLE, 0);
    }

    action set_last_immediate() {
        shape(ib_opcode_t.UC_RDMA_WRITE_LAST_IMMEDIATE, IMMEDIATE_BYTES);
        add_immediate();
    }

    action set_only_immediate() {
        shape(ib_opcode_t.UC_RDMA_WRITE_ONLY_IMMEDIATE, RETH_BYTES + IMMEDIATE_BYTES);
        add_reth();
        add_immediate();
    }

    table set_opcodes {
        key = {
            eg_md.switchml_md.first_packet : exact;
            eg_md.switchml_md.last_packet : exact;
        }
        actions = {
            set_first;
            set_middle;
            set_last_immediate;
            set_only_immediate;
        }
        const entries = {
            (true, false) : set_first();
            (false, false) : set_middle();
            (false, true) : set_last_immediate();
            (true, true) : set_only_immediate();
        }
        size = 4;
    }

    apply {
        switch_mac_and_ip.apply();
        create_roce_packet.apply();
        fill_in_qpn_and_psn.apply();
        set_opcodes.apply();
    }
}
