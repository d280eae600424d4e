/* One rank of the benchmark for Open MPI, by the method of README.md.
 *
 * usage: mpi SECONDS MIN_ITERATIONS [COLLECTIVE BYTES ALGORITHM]...
 * Rank 0 prints one JSON object for each case. Algorithm 0 is Open MPI's own choice. */
#include <mpi.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { PERIOD = 4099, MAX_WARM_UP = 50, MAX_ITERATIONS = 10000 };
enum collective { ALLREDUCE, REDUCE, BROADCAST, ALLGATHER, REDUCE_SCATTER, ALL_TO_ALL, BARRIER };

/* Our name for each collective, and that of Open MPI's tuned component. */
static const char *const NAMES[][2] = {
    {"allreduce", "allreduce"}, {"reduce", "reduce"},
    {"broadcast", "bcast"},     {"allgather", "allgather"},
    {"reduce-scatter", "reduce_scatter_block"},
    {"all-to-all", "alltoall"}, {"barrier", "barrier"},
};

static int rank, ranks;
/* Two periods of each, so that one period can start anywhere. */
static float values[2 * PERIOD], sums[2 * PERIOD];

struct test {
    enum collective collective;
    MPI_Comm comm;
    size_t count; /* in one block */
    float *input, *output;
    size_t iteration;
    long wrong;
};

static void require(bool condition, const char *what) {
    if (!condition) {
        fprintf(stderr, "mpi: %s\n", what);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

static const float *period(const float *from, const struct test *t, int giver, int block) {
    return from + (t->iteration + 31 * giver + 1009 * block) % PERIOD;
}

static size_t run_at(size_t at, size_t count) { return count - at < PERIOD ? count - at : PERIOD; }

static void fill(const struct test *t, float *blocks, int block) {
    for (size_t at = 0; at < t->count; at += PERIOD)
        memcpy(blocks + block * t->count + at, period(values, t, rank, block),
               run_at(at, t->count) * sizeof(float));
}

static void check(struct test *t, int block, const float *expected) {
    for (size_t at = 0; at < t->count; at += PERIOD)
        t->wrong += 0 != memcmp(t->output + block * t->count + at, expected,
                                run_at(at, t->count) * sizeof(float));
}

static void prepare(const struct test *t) {
    switch (t->collective) {
    case ALLREDUCE: case REDUCE: fill(t, t->output, 0); break;
    case BROADCAST: if (rank == 0) fill(t, t->output, 0); break;
    case ALLGATHER: fill(t, t->input, 0); break;
    case REDUCE_SCATTER: case ALL_TO_ALL:
        for (int block = 0; block < ranks; block++) fill(t, t->input, block);
        break;
    case BARRIER: break;
    }
}

static void call(const struct test *t) {
    const int n = (int)t->count;
    const MPI_Datatype f32 = MPI_FLOAT;
    float *in = t->input, *out = t->output;
    switch (t->collective) {
    case ALLREDUCE: MPI_Allreduce(MPI_IN_PLACE, out, n, f32, MPI_SUM, t->comm); break;
    case REDUCE:
        MPI_Reduce(rank ? out : MPI_IN_PLACE, rank ? NULL : out, n, f32, MPI_SUM, 0, t->comm);
        break;
    case BROADCAST: MPI_Bcast(out, n, f32, 0, t->comm); break;
    case ALLGATHER: MPI_Allgather(in, n, f32, out, n, f32, t->comm); break;
    case REDUCE_SCATTER: MPI_Reduce_scatter_block(in, out, n, f32, MPI_SUM, t->comm); break;
    case ALL_TO_ALL: MPI_Alltoall(in, n, f32, out, n, f32, t->comm); break;
    case BARRIER: MPI_Barrier(t->comm); break;
    }
}

static void verify(struct test *t) {
    switch (t->collective) {
    case ALLREDUCE: check(t, 0, period(sums, t, 0, 0)); break;
    case REDUCE: if (rank == 0) check(t, 0, period(sums, t, 0, 0)); break;
    case BROADCAST: check(t, 0, period(values, t, 0, 0)); break;
    case REDUCE_SCATTER: check(t, 0, period(sums, t, 0, rank)); break;
    case ALLGATHER: case ALL_TO_ALL:
        for (int giver = 0; giver < ranks; giver++)
            check(t, giver, period(values, t, giver, t->collective == ALL_TO_ALL ? rank : 0));
        break;
    case BARRIER: break;
    }
}

/* Runs n iterations. Gives the slowest rank's time for each call, and for a whole iteration. */
static double iterate(struct test *t, int n, double *times) {
    const double start = MPI_Wtime();
    for (int i = 0; i < n; i++, t->iteration++) {
        prepare(t);
        MPI_Barrier(MPI_COMM_WORLD);
        const double before = MPI_Wtime();
        call(t);
        times[i] = MPI_Wtime() - before;
        MPI_Barrier(MPI_COMM_WORLD);
        verify(t);
    }
    times[n] = (MPI_Wtime() - start) / n;
    MPI_Allreduce(MPI_IN_PLACE, times, n + 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return times[n];
}

static int clamp(double n, int least, int most) { return n < least ? least : n > most ? most : (int)n; }

static int by_value(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void set_variable(enum collective collective, const char *suffix, int value) {
    char name[96];
    int index, count;
    MPI_T_cvar_handle handle;
    snprintf(name, sizeof name, "coll_tuned_%s_algorithm%s", NAMES[collective][1], suffix);
    require(MPI_T_cvar_get_index(name, &index) == MPI_SUCCESS &&
                MPI_T_cvar_handle_alloc(index, NULL, &handle, &count) == MPI_SUCCESS &&
                MPI_T_cvar_write(handle, &value) == MPI_SUCCESS,
            "cannot choose an algorithm");
    MPI_T_cvar_handle_free(&handle);
}

/* A communicator keeps the algorithm that was chosen when it was made. */
static MPI_Comm with_algorithm(enum collective collective, int algorithm) {
    MPI_Comm comm;
    set_variable(collective, "", algorithm);
    /* Unsegmented, a chain or a tree cannot overlap its hops. */
    if (collective == BROADCAST || collective == REDUCE)
        set_variable(collective, "_segmentsize", 128 << 10);
    MPI_Comm_dup(MPI_COMM_WORLD, &comm);
    return comm;
}

static void measure(enum collective collective, size_t bytes, int algorithm, double budget, int least) {
    static double times[MAX_ITERATIONS + 1];
    const bool in_blocks = collective >= ALLGATHER;
    const size_t blocks = in_blocks ? ranks : 1;
    struct test t = {.collective = collective, .comm = with_algorithm(collective, algorithm)};
    t.count = bytes / sizeof(float) / blocks;
    if (bytes > 0 && t.count == 0) t.count = 1;
    t.input = calloc(in_blocks ? t.count * blocks + 1 : 1, sizeof(float));
    t.output = calloc(t.count * blocks + 1, sizeof(float));
    require(t.input && t.output, "out of memory");

    double cost = iterate(&t, 1, times);
    if (cost < budget) cost = iterate(&t, clamp(budget / 5 / cost, 1, MAX_WARM_UP), times);
    const int n = clamp(budget / cost, least, MAX_ITERATIONS);
    iterate(&t, n, times);
    qsort(times, n, sizeof *times, by_value);
    MPI_Allreduce(MPI_IN_PLACE, &t.wrong, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
    if (rank == 0)
        printf("{\"median_us\":%.3f,\"iterations\":%d,\"verified\":%s}\n",
               (times[(n - 1) / 2] + times[n / 2]) / 2 * 1e6, n, t.wrong ? "false" : "true");
    free(t.input);
    free(t.output);
    MPI_Comm_free(&t.comm);
}

int main(int argc, char **argv) {
    int threading;
    MPI_Init(&argc, &argv);
    MPI_T_init_thread(MPI_THREAD_SINGLE, &threading);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    require(argc >= 3 && argc % 3 == 0, "usage: SECONDS MIN_ITERATIONS [COLLECTIVE BYTES ALGORITHM]...");

    /* Small whole numbers, whose sum is the same in any order. */
    unsigned state = 1;
    for (int i = 0; i < PERIOD; i++) {
        state = state * 1664525 + 1013904223;
        values[i] = values[i + PERIOD] = state >> 24;
    }
    for (int i = 0; i < 2 * PERIOD; i++)
        for (int giver = 0; giver < ranks; giver++) sums[i] += values[(i + 31 * giver) % PERIOD];

    for (int at = 3; at < argc; at += 3) {
        enum collective collective = ALLREDUCE;
        while (strcmp(NAMES[collective][0], argv[at]) != 0)
            require(collective++ != BARRIER, "no such collective");
        measure(collective, strtoull(argv[at + 1], NULL, 10), atoi(argv[at + 2]), atof(argv[1]),
                atoi(argv[2]));
    }
    MPI_T_finalize();
    return MPI_Finalize();
}
