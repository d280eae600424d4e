// Marks a worker in its slot, tells a new contribution from a resend, and counts what is missing.

struct marks_t {
    bit<32> set0;
    bit<32> set1;
}

control BitmapChecker(in ingress_header_t hdr, inout ingress_metadata_t md) {
    Register<marks_t, bit<13>>(SLOTS) marks;

    RegisterAction<marks_t, bit<13>, bit<32>>(marks) move_to_set0 = {
        void apply(inout marks_t slot, out bit<32> seen) {
            seen = slot.set0;
            slot.set0 = slot.set0 | md.worker_bit;
            slot.set1 = slot.set1 & ~md.worker_bit;
        }
    };

    RegisterAction<marks_t, bit<13>, bit<32>>(marks) move_to_set1 = {
        void apply(inout marks_t slot, out bit<32> seen) {
            seen = slot.set1;
            slot.set0 = slot.set0 & ~md.worker_bit;
            slot.set1 = slot.set1 | md.worker_bit;
        }
    };

    action mark_set0() {
        md.step = step_t.CONTRIBUTION;
        md.seen = move_to_set0.execute(hdr.answer.cursor[13:1]);
        md.resent = md.seen & md.worker_bit;
    }

    action mark_set1() {
        md.step = step_t.CONTRIBUTION;
        md.seen = move_to_set1.execute(hdr.answer.cursor[13:1]);
        md.resent = md.seen & md.worker_bit;
    }

    // One entry for each pool index of the job, with the queue pair that owns it and the opcode
    // for its place in a message. So no packet reaches another queue pair's slots.
    table slots {
        key = {
            hdr.answer.cursor : exact @name("cursor");
            hdr.bth.dst_qp[8:0] : exact @name("queue_pair");
            hdr.answer.opcode : exact @name("opcode");
        }
        actions = {
            mark_set0;
            mark_set1;
            @defaultonly NoAction;
        }
        const default_action = NoAction;
        // A hash table cannot be filled to the brim.
        size = POOL_SIZE + POOL_SIZE / 4;
    }

    // The marks cannot say that a sum is complete, since workers leave them for the other set.
    Register<bit<8>, bit<14>>(POOL_SIZE) missing;

    RegisterAction<bit<8>, bit<14>, bit<8>>(missing) count_down = {
        void apply(inout bit<8> count, out bit<8> left) {
            if (count == 0) {
                count = md.peers;
            } else {
                count = count - 1;
            }
            left = count;
        }
    };

    RegisterAction<bit<8>, bit<14>, bit<8>>(missing) look = {
        void apply(inout bit<8> count, out bit<8> left) {
            left = count;
        }
    };

    action count_new() {
        md.missing = count_down.execute(hdr.answer.cursor[13:0]);
    }

    action count_resend() {
        md.missing = look.execute(hdr.answer.cursor[13:0]);
    }

    table count {
        key = {
            md.step : exact;
            md.resent : ternary;
        }
        actions = {
            count_new;
            count_resend;
            @defaultonly NoAction;
        }
        const entries = {
            (step_t.CONTRIBUTION, 0) : count_new();
            (step_t.CONTRIBUTION, _) : count_resend();
        }
        const default_action = NoAction;
        size = 2;
    }

    apply {
        if (md.step == step_t.RECEIVED) {
            slots.apply();
        }
        count.apply();
    }
}
