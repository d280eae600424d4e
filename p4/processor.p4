// The sums. A stateful ALU adds two values at once but gives only one back, so a contribution
// reads the back half of its sums, and an answer recirculates once for the front half.

struct sums_t {
    bit<32> front;
    bit<32> back;
}

// Value i and value i + 32 of every set. Both passes leave what they read in `front`.
control SumPair(inout bit<32> front, in bit<32> back, in bit<16> cursor, in ingress_metadata_t md) {
    Register<sums_t, bit<14>>(POOL_SIZE) sums;

    RegisterAction<sums_t, bit<14>, bit<32>>(sums) store = {
        void apply(inout sums_t sum, out bit<32> result) {
            sum.front = front;
            sum.back = back;
            result = sum.back;
        }
    };

    RegisterAction<sums_t, bit<14>, bit<32>>(sums) accumulate = {
        void apply(inout sums_t sum, out bit<32> result) {
            sum.front = sum.front + front;
            sum.back = sum.back + back;
            result = sum.back;
        }
    };

    RegisterAction<sums_t, bit<14>, bit<32>>(sums) load_back = {
        void apply(inout sums_t sum, out bit<32> result) {
            result = sum.back;
        }
    };

    RegisterAction<sums_t, bit<14>, bit<32>>(sums) load_front = {
        void apply(inout sums_t sum, out bit<32> result) {
            result = sum.front;
        }
    };

    action replace() { front = store.execute(cursor[13:0]); }
    action combine() { front = accumulate.execute(cursor[13:0]); }
    action read_back() { front = load_back.execute(cursor[13:0]); }
    action read_front() { front = load_front.execute(cursor[13:0]); }

#include "set_operation.p4"

    apply {
        operation.apply();
    }
}

#define DECLARE_PAIR(v) SumPair() v;
#define APPLY_PAIR(v) v.apply(hdr.front.v, hdr.back.v, hdr.answer.cursor, md);

control Processor(inout ingress_header_t hdr, in ingress_metadata_t md) {
    EACH_VALUE(DECLARE_PAIR)

    apply {
        EACH_VALUE(APPLY_PAIR)
    }
}
