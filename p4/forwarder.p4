// Plain forwarding by destination MAC. It does not learn: an unknown address is flooded.

control Forwarder(
    in ingress_header_t hdr,
    in ingress_intrinsic_metadata_t intrinsic,
    inout ingress_intrinsic_metadata_for_deparser_t deparser,
    inout ingress_intrinsic_metadata_for_tm_t tm) {

    DirectCounter<bit<64>>(CounterType_t.PACKETS) frames;

    action forward(PortId_t port) {
        tm.ucast_egress_port = port;
        frames.count();
    }

    // For the switch's own MAC: whatever reaches this stage with it, no other stage wanted.
    action refuse() {
        deparser.drop_ctl = 1;
        frames.count();
    }

    // A port's number within its pipe is the exclusion id that prunes it. Pruning applies only to
    // nodes with the packet's replication id.
    action flood() {
        tm.mcast_grp_a = FLOOD_GROUP;
        tm.rid = FLOOD_RID;
        tm.level2_exclusion_id = (bit<9>) intrinsic.ingress_port[6:0];
        frames.count();
    }

    table destinations {
        key = {
            hdr.ethernet.dst_addr : exact @name("mac");
        }
        actions = {
            forward;
            refuse;
            @defaultonly flood;
        }
        const default_action = flood;
        counters = frames;
        size = 1024;
    }

    apply {
        destinations.apply();
    }
}
