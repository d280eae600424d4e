// Ends a worker's packet, or turns it into an answer for the job or for that worker alone.

// Indexes of the `outcomes` counter.
const bit<8> ABSORBED = 0;
const bit<8> COMPLETED = 1;
const bit<8> RESEND_ANSWERED = 2;
const bit<8> RESEND_TOO_EARLY = 3;
const bit<8> LATE_COPY = 4;
const bit<8> NO_OPEN_MESSAGE = 5;
const bit<8> WRONG_SLOT = 6;
const bit<8> SENT = 7;

control NextStep(
    inout ingress_header_t hdr,
    in ingress_metadata_t md,
    inout ingress_intrinsic_metadata_for_deparser_t deparser,
    inout ingress_intrinsic_metadata_for_tm_t tm) {

    Counter<bit<64>, bit<8>>(8, CounterType_t.PACKETS) outcomes;

    action discard(bit<8> outcome) {
        deparser.drop_ctl = 1;
        outcomes.count(outcome);
    }

    // The receiver has already chosen the recirculation port and the worker's own group. Answers
    // share that one queue, so none is overtaken by the round that will overwrite its set.
    action answer_worker(bit<8> outcome) {
        hdr.ethernet.setInvalid();
        hdr.ipv4.setInvalid();
        hdr.udp.setInvalid();
        hdr.bth.setInvalid();
        hdr.reth.setValid();
        hdr.back.setInvalid();
        tm.bypass_egress = 1;
        outcomes.count(outcome);
    }

    action answer_job(bit<8> outcome) {
        answer_worker(outcome);
        hdr.answer.group = JOB_GROUP;
    }

    action send(bit<8> outcome) {
        tm.mcast_grp_a = hdr.answer.group;
        outcomes.count(outcome);
    }

    table choice {
        key = {
            md.step : exact;
            md.late : ternary;
            hdr.answer.cursor[15:15] : ternary @name("in_message");
            md.resent : ternary;
            md.missing : ternary;
        }
        actions = {
            discard;
            answer_worker;
            answer_job;
            send;
            @defaultonly NoAction;
        }
        const entries = {
            (step_t.RECEIVED, 0, 1, _, _) : discard(WRONG_SLOT);
            (step_t.RECEIVED, 0, 0, _, _) : discard(NO_OPEN_MESSAGE);
            (step_t.RECEIVED, _, _, _, _) : discard(LATE_COPY);
            (step_t.CONTRIBUTION, _, _, 0, 0) : answer_job(COMPLETED);
            (step_t.CONTRIBUTION, _, _, 0, _) : discard(ABSORBED);
            (step_t.CONTRIBUTION, _, _, _, 0) : answer_worker(RESEND_ANSWERED);
            (step_t.CONTRIBUTION, _, _, _, _) : discard(RESEND_TOO_EARLY);
            (step_t.READ_OUT, _, _, _, _) : send(SENT);
        }
        const default_action = NoAction;
        size = 8;
    }

    apply {
        choice.apply();
    }
}
