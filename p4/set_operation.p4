// What a packet does to its set, for the sums and the exponents alike. The control that includes
// this file defines the four actions.

table operation {
    key = {
        md.step : exact;
        md.seen : ternary;
        md.resent : ternary;
    }
    actions = {
        replace;
        combine;
        read_back;
        read_front;
        @defaultonly NoAction;
    }
    const entries = {
        (step_t.CONTRIBUTION, 0, _) : replace();
        (step_t.CONTRIBUTION, _, 0) : combine();
        (step_t.CONTRIBUTION, _, _) : read_back();
        (step_t.READ_OUT, _, _) : read_front();
    }
    const default_action = NoAction;
    size = 4;
}
