// The largest exponents of a set. Like the sums they come out in two passes: e1, then e0.

struct exponents_t {
    int<8> e0;
    int<8> e1;
}

control Exponents(inout message_tag_h tag, in bit<16> cursor, in ingress_metadata_t md) {
    Register<exponents_t, bit<14>>(POOL_SIZE) maxima;

    RegisterAction<exponents_t, bit<14>, int<8>>(maxima) store = {
        void apply(inout exponents_t largest, out int<8> result) {
            largest.e0 = tag.e0;
            largest.e1 = tag.e1;
            result = largest.e1;
        }
    };

    RegisterAction<exponents_t, bit<14>, int<8>>(maxima) raise = {
        void apply(inout exponents_t largest, out int<8> result) {
            largest.e0 = max(largest.e0, tag.e0);
            largest.e1 = max(largest.e1, tag.e1);
            result = largest.e1;
        }
    };

    RegisterAction<exponents_t, bit<14>, int<8>>(maxima) load_e1 = {
        void apply(inout exponents_t largest, out int<8> result) {
            result = largest.e1;
        }
    };

    RegisterAction<exponents_t, bit<14>, int<8>>(maxima) load_e0 = {
        void apply(inout exponents_t largest, out int<8> result) {
            result = largest.e0;
        }
    };

    action replace() { tag.e1 = store.execute(cursor[13:0]); }
    action combine() { tag.e1 = raise.execute(cursor[13:0]); }
    action read_back() { tag.e1 = load_e1.execute(cursor[13:0]); }
    action read_front() { tag.e0 = load_e0.execute(cursor[13:0]); }

#include "set_operation.p4"

    apply {
        operation.apply();
    }
}
